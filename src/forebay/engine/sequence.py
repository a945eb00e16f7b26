"""A sequence inside the engine: its known tokens, and how many of them have been computed."""

import hashlib
import math
from bisect import bisect_left
from dataclasses import replace
from itertools import zip_longest
from typing import TypeVar

from llguidance import LLTokenizer
from msgspec.structs import astuple

from forebay.backends.protocol import Chunk, ChunkOutput, EncoderChunk, PoolingParams, SampleRow
from forebay.engine.encoding import Encoding
from forebay.engine.grammar import GrammarMatcher, allows
from forebay.engine.messages import Finish, Generate, Ids, Pool, PromptEmbedsRef, SequenceUpdate, Submit
from forebay.engine.prompt_images import PromptImages
from forebay.engine.resources import PromptEmbedsBuffer
from forebay.engine.state import State
from forebay.engine.words import WordList, repeating_tokens, without_placeholders

AnyChunk = TypeVar("AnyChunk", Chunk, EncoderChunk)
_NO_GENERATION = Generate(max_tokens=0)


class Sequence:
    def __init__(
        self,
        request: Submit,
        arrival: int,
        embeds: PromptEmbedsBuffer | None,
        matcher: GrammarMatcher | None,
        images: PromptImages,
        vocabulary: LLTokenizer | None = None,
    ) -> None:
        task = request.task if isinstance(request.task, Generate) else _NO_GENERATION
        self.request = request
        self.task = task
        """The settings for generation. A `Pool` task generates nothing, and the model's head gives its vector."""
        self.arrival = arrival
        self.matcher = matcher
        self.images = images
        self._vocabulary = vocabulary
        self.group = request.id if request.group is None else request.group

        self.tokens = Ids(request.prompt)
        """Between the planning and the recording of a step, draft tokens may follow the known ones."""
        self.tokens.extend(task.output or ())
        self.computed = 0
        self.input = request.encoder.tokens if request.encoder else request.prompt
        """The tokens that the client sent. An encoder-decoder's go to its encoder, and are not among the `tokens`."""
        self.cached = len(self.input) if request.encoder else 0
        """The input's tokens that the sequence has not had to compute. An encoder's count as all or none."""
        self.pending_row: int | None = None
        """While the last token is a placeholder, the index of the chunk in the running step that samples it."""

        self.tables: list[list[int]] = []
        """While the sequence runs, a page table for each cache group. Only the cache manager changes them."""
        self.first_held: list[int] = []
        """For each table, the index of its first page that has not left the group's window."""
        self.encoding: Encoding | None = None
        """While a sequence of an encoder-decoder runs, its input's pages and the encoder's progress."""
        self.tower_work = 0.0
        """The vision tower's remaining work for the prompt's next images, where a token's is 1."""
        self.branch_page = 0
        """How many of its first pages the sequence had in common with others when it was first admitted."""
        self.draft_states: list[State] = []
        """The states of a draft model that has recurrent layers. They are idle, so the pool may evict them."""

        self.overdue = False
        """Whether the sequence has waited or been preempted so often that it outranks all priorities."""
        self.preemptions = 0
        self.overtaken = 0
        """How many sequences were admitted ahead of this one because it did not fit."""
        self.last_step = -1
        """The number of the last plan that included the sequence."""
        self.admitted_at = 0.0

        self._stuck = False
        self._pooling = PoolingParams(*astuple(request.task)) if isinstance(request.task, Pool) else None
        self._stop_words = WordList(task.stop_words) if task.stop_words else None
        self._bad_words = WordList(task.bad_words) if task.bad_words else None
        self._unscored = range(task.scored_from, 0 if task.prompt_logprobs is None else len(request.prompt) - 1)
        self._lora = request.adapter.id if request.adapter else None
        self._embeds = embeds
        self._embedded_positions = _embedded_positions(request.embeddings)
        self.encoder_key = _encoder_key(request)
        """A hash of all that decides who may share the encoder's output. It is empty if there is no encoder."""
        self._root_key = self.encoder_key + _root_key(request, None)
        self._keys: list[bytes] = []

    @property
    def rank(self) -> tuple[bool, int, int]:
        """A lower rank is admitted sooner and preempted later."""
        return not self.overdue, 0 if self.overdue else self.request.priority, self.arrival

    @property
    def beams(self) -> list["Sequence"]:
        """The sequences that hold pages and are computed for this one. Only a beam search has others than itself."""
        return [self]

    @property
    def gap(self) -> int:
        """The number of known tokens that have yet to be computed."""
        return len(self.tokens) - self.computed

    @property
    def encoder_gap(self) -> int:
        """The number of the encoder's tiles that must come before a running sequence's next chunk."""
        return self.encoding.gap if self.encoding else 0

    @property
    def backlog(self) -> int:
        """A running sequence's work before it can sample, roughly in tokens. An encoder's or a tower's counts too."""
        if self.has_images_ahead:
            return self.gap + int(self.tower_work)
        return self.gap + (self.encoding.tokens_for(self.encoding.gap) if self.encoding else 0)

    @property
    def encoder_length(self) -> int:
        return self.encoding.length if self.encoding else 0

    @property
    def has_images_ahead(self) -> bool:
        """Whether some of the tokens that have yet to be computed stand for an image."""
        return self.computed < self.images.end

    @property
    def min_chunk(self) -> int:
        """The fewest tokens that the next chunk can have, which is 1 unless it begins with a bidirectional image."""
        return self.images.cut_after(self.computed + 1) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.task.max_tokens - self.generated

    @property
    def scoring(self) -> bool:
        """Whether some prompt tokens have yet to be scored."""
        return bool(self._unscored)

    @property
    def can_overlap(self) -> bool:
        """Whether the next chunk can be planned without knowing the token before it."""
        limit = self.task.reasoning_limit
        if limit and limit.is_near(self.generated):
            return False
        return not (self._bad_words or self.matcher or self.task.bans_ngrams)

    @property
    def skippable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits are needed."""
        return self.images.cut_before(self._unscored.start if self._unscored else len(self.tokens) - 1)

    def key(self, index: int, page_tokens: int) -> bytes:
        """The hash of all tokens, images and prompt embeddings up to the end of a page, which must be known."""
        while len(self._keys) <= index:
            start = len(self._keys) * page_tokens
            previous = self._keys[-1] if self._keys else self._root_key
            self._keys.append(hashlib.sha256(previous + self._contents(start, start + page_tokens)).digest())
        return self._keys[index]

    def skip_to(self, position: int) -> None:
        """Count the tokens before `position` as computed, since their KV is in the cache."""
        if not (self.preemptions or self.request.encoder):
            self.cached += position - self.computed
        self.computed = position

    def chunk(self, count: int) -> Chunk:
        """The chunk that computes the next `count` tokens."""
        start = self.computed
        end = start + count
        samples = [self._sample_row()] if end == len(self.tokens) and self.task.max_tokens else []
        self._stuck = bool(self.matcher and samples and not samples[0].allowed)
        chunk = Chunk(
            self.tokens,
            start,
            end,
            self.tables,
            samples,
            follows=self.pending_row,
            lora=self._lora,
            encoder_table=self.encoding.table if self.encoding else (),
            encoder_length=self.encoder_length,
        )
        if self._pooling:
            chunk = replace(chunk, pooling=self._pooling)
        if self._unscored:
            scored = range(max(start, self._unscored.start), min(end, self._unscored.stop))
            chunk = replace(chunk, scored=scored, scored_top=self.task.prompt_logprobs or 0)
        if self.request.embeddings and start < len(self.request.prompt):
            chunk = self._with_embeddings(chunk, self.request.embeddings, start, end)
        return self.images.attach(chunk) if self.images.spans else chunk

    def encoder_chunk(self, tiles: int, page_tokens: int) -> EncoderChunk:
        """The chunk that computes the encoder's next tiles, for all sequences that have this input."""
        encoding = self.encoding
        assert encoding and self.request.encoder
        self.cached = 0
        chunk = EncoderChunk(self.input, encoding.table, encoding.computed, encoding.computed + tiles, lora=self._lora)
        ref = self.request.encoder.embeddings
        if ref:  # Only the first pass reads them, and its tiles are numbered as the pages are.
            chunk = self._with_embeddings(chunk, ref, chunk.start * page_tokens, chunk.end * page_tokens)
        return chunk

    def position_for_client(self, position: int) -> int:
        """Turn a count of `tokens` into one of the input and the output, which differs in an encoder-decoder."""
        if not self.request.encoder:
            return position
        return len(self.input) + max(0, position - len(self.request.prompt))

    def append_draft(self, token: int, before: SampleRow) -> SampleRow | None:
        """Append a draft of the token that `before` samples, and return the row that samples the token after it.

        If no token could follow the draft token, this appends nothing and returns None.
        """
        if self.remaining < 2 or token in self.task.stop_ids:
            return None
        matcher = self.matcher
        if matcher and (self._stuck or matcher.final_length is not None):
            return None
        if matcher and not (matcher.quick and allows(before.allowed, token)):
            return None
        self.tokens.append(token)
        row = self._sample_row()
        if matcher and not row.allowed:
            self.tokens.pop()
            return None
        return row

    def advance_early(self, chunk: Chunk, row: int) -> None:
        """Move on as if a chunk with no draft tokens were done. That leaves no gap if it is sure to be the last."""
        self.computed = chunk.end
        if chunk.samples and self.remaining > 1:
            self.tokens.append(0)
            self.pending_row = row

    def resolve(self, chunk: Chunk, output: ChunkOutput) -> SequenceUpdate | None:
        """Record a chunk after `advance_early`. Its sampled token replaces the placeholder."""
        if self.pending_row is not None:
            self.tokens.pop()
        self.pending_row = None
        computed = self.computed
        update = self.record(chunk, output)
        self.computed = computed
        return update

    def record(self, chunk: Chunk, output: ChunkOutput) -> SequenceUpdate | None:
        """Take in a chunk's output. Returns None if there is nothing to tell the client.

        A sample counts only if every draft token before it was right. It is then the very sample that a later step
        would have made.
        """
        self._unscored = self._unscored[len(chunk.scored) :]
        known = len(self.tokens) - max(len(chunk.samples) - 1, 0)
        draft_tokens = self.tokens[known:]
        del self.tokens[known:]
        finish: Finish | None = None
        if not output.finite or output.sampled[:1] == [None]:
            finish = "error"
        elif self._stuck:
            finish = "stuck"
        elif chunk.end == known and not self.remaining:
            finish = "length"
        scores = b""
        for sampled, draft_token in zip_longest(output.sampled, draft_tokens):
            if finish or sampled is None:  # NaN logits after a draft token are left for the next step to report.
                break
            token, score = sampled
            finish = self._append(token)
            scores += score
            if token != draft_token:
                break
        new_tokens = self.tokens[known:].tolist()
        computable = len(self.tokens) - 1 if new_tokens else len(self.tokens)  # The newest token has no KV yet.
        self.computed = min(chunk.end, computable)
        if self.matcher:
            self.matcher.keep(computable - len(self.request.prompt))
        if not (new_tokens or output.scores or finish):
            return None
        return SequenceUpdate(
            id=self.request.id,
            tokens=new_tokens,
            scores=scores,
            prompt_scores=bytes(output.scores),
            finish=finish,
            cached_tokens=self.cached,
            admitted_at=self.admitted_at,
            drafted=len(draft_tokens),
            vector=output.vector,
        )

    def _contents(self, start: int, end: int) -> bytes:
        """A page's tokens, and the digests of what replaces placeholders from there on. Earlier pages stay shared."""
        contents = self.tokens[start:end].tobytes()
        if self.request.embeddings and self._embedded_positions and start <= self._embedded_positions[0] < end:
            contents += self.request.embeddings.digest
        return contents + self.images.digests(start, end) if start < self.images.end else contents

    def _with_embeddings(self, chunk: AnyChunk, ref: PromptEmbedsRef, start: int, end: int) -> AnyChunk:
        """The chunk with those of the rows that stand at positions from `start` up to `end`."""
        positions = _embedded_positions(ref)
        first = bisect_left(positions, start)
        last = bisect_left(positions, end)
        if first == last:
            return chunk
        assert self._embeds
        embeddings = self._embeds.read(ref.first_row + first, ref.first_row + last)
        return replace(chunk, embedded_positions=positions[first:last], embeddings=embeddings)

    def _sample_row(self) -> SampleRow:
        """How to sample the token that follows `tokens`."""
        task = self.task
        favour = 0.0
        if task.length_penalty:
            start, factor = task.length_penalty
            if self.generated > start:
                favour = math.expm1(min((self.generated - start) * math.log(factor), 100))
        banned = task.banned_ids
        if not self.generated:
            banned += task.banned_first_ids
        if self.generated < task.min_tokens:
            banned += task.stop_ids
        if self.generated < task.delayed_until:
            banned += task.delayed_ids
        if task.bans_ngrams:
            banned += tuple(self._repeating_tokens())
        if self._bad_words:
            banned += tuple(self._bad_words.endings(self.tokens))
        allowed = b""
        forced = task.forced_at(self.generated)
        if self.matcher:
            allowed = self.matcher.allowed(self.tokens, len(self.request.prompt), task.stop_ids, banned)
            banned = ()
        limit = task.reasoning_limit
        if limit and limit.is_near(self.generated):
            closing = limit.forced_token(self.tokens[len(self.request.prompt) :], self._vocabulary)
            if closing is not None:
                forced = closing if not self.matcher or (allowed and allows(allowed, closing)) else None
        if forced is not None:
            allowed = (1 << forced).to_bytes(len(allowed) or 4 * (forced // 32 + 1), "little")
            banned = ()
        return SampleRow(
            task.params,
            len(self.request.prompt),
            banned=banned,
            top=task.logprobs,
            final=task.final_scores,
            favoured=task.stop_ids if favour else (),
            favour=favour,
            embedded_positions=self._embedded_positions,
            allowed=allowed,
            returns_logits=task.post_processed and self.gap > 0,
        )

    def _repeating_tokens(self) -> list[int]:
        """The tokens that would repeat an n-gram of the sequence or of its input. Embedded positions do not count."""
        task = self.task
        ids = without_placeholders(self.tokens, self._embedded_positions)
        tokens = repeating_tokens(ids, task.no_repeat_ngram_size, ids) if task.no_repeat_ngram_size else []
        if task.input_no_repeat_ngram_size:
            embeddings = (self.request.encoder or self.request).embeddings
            input_ids = without_placeholders(self.input, _embedded_positions(embeddings))
            tokens += repeating_tokens(ids, task.input_no_repeat_ngram_size, input_ids)
        return tokens

    def _append(self, token: int) -> Finish | None:
        """Append a sampled token. Returns the reason if it finishes the sequence."""
        completes_word = self._stop_words and token in self._stop_words.endings(self.tokens, len(self.request.prompt))
        completes_grammar = self.matcher and self.matcher.final_length == self.generated
        is_stop = token in self.task.stop_ids and not self.task.is_cut_at(self.generated)
        self.tokens.append(token)
        if completes_grammar or is_stop:
            return "stop"
        if completes_word and self.generated > self.task.min_tokens:
            return "words"
        return None if self.remaining else "length"


def _embedded_positions(embeddings: PromptEmbedsRef | None) -> Ids | range:
    return (embeddings.places or range(embeddings.length)) if embeddings else range(0)


def _encoder_key(request: Submit) -> bytes:
    if not request.encoder:
        return b""
    return hashlib.sha256(_root_key(request, request.encoder.embeddings) + request.encoder.tokens.tobytes()).digest()


def _root_key(request: Submit, embeddings: PromptEmbedsRef | None) -> bytes:
    """The start of the chain of page keys: a hash of everything but the tokens that decides who may share KV."""
    digest = embeddings.digest if embeddings else b""
    if request.adapter:
        digest += request.adapter.digest
    return hashlib.sha256(f"{request.cache_scope.hex()}:{digest.hex()}:{request.cache_salt}".encode()).digest()
