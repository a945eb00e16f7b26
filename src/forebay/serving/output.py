"""One sequence's output: its tokens, scores and text, and the events in which an API reads them.

Each token is detokenized once, when it arrives, and any number of readers then share its text. Room for the ids and
scores is set aside before a request starts. The size of the text cannot be known then, so the text is a cache: it is
charged as it grows, and is dropped when the account has no room for it or another request needs that room. Readers
then detokenize for themselves. So neither the engine nor another request ever waits for a reader's text.
"""

import time
from array import array
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import groupby
from typing import Any, Literal, Self

import msgspec

from forebay.backends.scores import Score, Scores
from forebay.engine.messages import Ids, SequenceUpdate
from forebay.inputs.tokenizer import Tokenizer
from forebay.inputs.tools import short_id
from forebay.memory.accounts import Account, Charge
from forebay.outputs.detokenizer import Detokenizer
from forebay.outputs.parser import BlockEvent, BlockKind, ContentBlock, ReplyParser
from forebay.outputs.stops import StopStrings
from forebay.runtime.errors import EngineFailure, InvalidRequest
from forebay.serving.request import CheckedRequest, Pooling

Finish = Literal["stop", "length", "time"]
Cutoff = Literal[Finish, "words"]
"""Why no more tokens will come, other than for a stop string. A stop word's tokens are all part of the text."""
STUCK = (
    "The constraint allows no token here, or takes more work for one than a step may spend. Simplify it, and check "
    "that the model's vocabulary has the characters that it needs: T5's has no braces for a JSON object."
)
MIN_TEXT_CHARGE = 4 << 10


class TokenEvent(msgspec.Struct, kw_only=True):
    """One more token of a sequence. Only the last event has `finish`, and only that event may lack a token."""

    output: "SequenceOutput"
    position: int
    """The number of tokens before this one."""
    token: int | None
    text: str
    """The text that has become certain with this token."""
    offset: int
    """Where the token starts in the output's text."""
    blocks: list[BlockEvent]
    """The same text, parsed into reasoning, content and tool calls."""
    finish: Finish | None

    @property
    def score(self) -> Score:
        return self.output.scores[self.position]


class TextAllowance:
    """The charges for the text that one request's sequences keep. It takes only room that no request waits for."""

    def __init__(self, account: Account, outputs: list["SequenceOutput"]) -> None:
        self._account = account
        self._outputs = outputs
        self._charges: list[Charge] = []
        self._reserved = 0
        self._used = 0

    def take(self, size: int) -> bool:
        """Count `size` more bytes, and return whether they are covered."""
        used = self._used + size
        needed = used * 9 // 8 - self._reserved  # Buffers grow by an eighth.
        if needed > 0:
            account = self._account
            step = max(needed, self._reserved // 4, MIN_TEXT_CHARGE)
            if account.waiting or account.used + step > account.largest:
                return False
            charge = account.try_reserve(step)
            if charge is None:
                return False
            self._charges.append(charge)
            self._reserved += step
        self._used = used
        return True

    def release(self) -> None:
        """Drop the text that has been kept, and give its room back."""
        if not self._charges:
            return
        for output in self._outputs:
            output.drop_text()
        while self._charges:
            self._charges.pop().release()
        self._reserved = 0
        self._used = 0


class SequenceOutput:
    """Choice i of prompt p has the index p * n + i. Times are on the monotonic clock."""

    def __init__(
        self, request: CheckedRequest, index: int, *, id: int, seed: int, generation_id: str, tokenizer: Tokenizer
    ) -> None:
        self.request = request
        self.sampling = request.sampling
        self.index = index
        self.id = id
        """The engine knows the sequence by this id."""
        self.seed = seed
        self.tokenizer = tokenizer
        self.prompt_index = index // self.sampling.n
        self.max_tokens = request.max_tokens[self.prompt_index]
        self.reply_format = request.prompts[self.prompt_index].reply_format
        self._generation_id = generation_id

        self.tokens = Ids()
        self.scores = Scores(self.sampling.logprobs)
        self.prompt_scores = Scores(self.sampling.prompt_logprobs)
        self.vector = b""
        self.cutoff: Cutoff | None = None
        self.stop_string: str | None = None
        self.beam_score: float | None = None
        """The score by which a beam search ranked this choice, once it has finished."""
        self.beam_logprob: float | None = None
        """The sum of logprobs from which that score comes, after any diversity penalty."""
        self._searched = 0
        self.event_count = 0
        self._text: _OutputText | None = None

        # These three describe the events that the generation has given so far.
        self.kinds: set[BlockKind] = set()
        self.last_block: ContentBlock | None = None
        self.reasoning_tokens = 0

        self.cached_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.detokenizing_seconds = 0.0
        self.begun = False
        """Whether a step has left the sequence in the middle of its prompt."""
        self.arrived_at = time.monotonic()
        self.admitted_at = self.arrived_at
        self.first_token_at = self.arrived_at
        self.last_token_at = self.arrived_at

    @property
    def prompt(self) -> Sequence[int]:
        return self.request.prompts[self.prompt_index].ids

    @property
    def progress(self) -> int:
        """How many tokens the engine has got through. A beam search is ahead of the tokens that it has given."""
        return max(len(self.tokens), self._searched)

    @property
    def finish(self) -> Finish | None:
        return "stop" if self.cutoff == "words" or self.stop_string is not None else self.cutoff

    @property
    def stop_reason(self) -> str | int | None:
        """The request's stop string or stop token id that finished the sequence, if one did."""
        if self.stop_string is None and self.cutoff == "stop" and self.tokens[-1] in self.sampling.stop_token_ids:
            return self.tokens[-1]
        return self.stop_string

    def padded_prompt(self) -> Ids:
        """Return the prompt, after a padding token for each position of the soft prompt."""
        ids = Ids([self.request.pad_id] * self.request.soft_prompt_length)
        ids.extend(self.prompt)
        return ids

    def advance(self, update: SequenceUpdate, allowance: TextAllowance | None) -> bool:
        """Take in one step's results, and return whether there is anything new to read."""
        self.prompt_scores.packed += update.prompt_scores
        if update.finish == "error":
            raise EngineFailure(
                "The model's logits are NaN or infinite for this input. Check its weights. "
                "If it runs in float16, which can overflow, serve it with --dtype bfloat16."
            )
        if update.finish == "stuck":
            raise InvalidRequest(STUCK, self.request.constraint.field if self.request.constraint else "tools")
        now = time.monotonic()
        if not self.progress and (update.tokens or update.finish or update.beam):
            self.first_token_at = now  # A beam search has first tokens long before it knows which to give.
            self.admitted_at = update.admitted_at
            self.cached_tokens = max(0, update.cached_tokens - self.request.soft_prompt_length)
        if update.beam:
            self._searched = max(self._searched, update.beam.length)
            self.beam_score = update.beam.score
            self.beam_logprob = update.beam.logprob
        if not (update.tokens or update.finish):
            return False
        self.last_token_at = now
        if isinstance(self.request.task, Pooling):
            self.vector = update.vector
            self.cutoff = update.finish
            return True
        self.drafted_tokens += update.drafted
        self.scores.packed += update.scores
        if len(update.tokens) > 1:
            if update.drafted:
                self.accepted_tokens += len(update.tokens) - 1
            for token in update.tokens[:-1]:
                self._add_event(token, None, allowance)
                if self.stop_string is not None:  # The step's later tokens are discarded.
                    self.scores.keep(len(self.tokens))
                    return True
        self._add_event(update.tokens[-1] if update.tokens else None, update.finish, allowance)
        return True

    def expire(self) -> None:
        """Finish the sequence as it stands, because its deadline has passed."""
        self._add_event(None, "time", None)

    def drop_text(self) -> None:
        if self._text:
            self._text.drop()

    def events(self) -> Iterator[TokenEvent]:
        """Give the events from the first. The iterator also gives those that arrive before it has caught up."""
        parser = ReplyParser(self.reply_format)
        for position, (text, offset) in enumerate(self._pieces()):
            finish = self.finish if position == self.event_count - 1 else None
            yield TokenEvent(
                output=self,
                position=position,
                token=self._token_at(position),
                text=text,
                offset=offset,
                blocks=parser.push(text, finish is not None),
                finish=finish,
            )

    def texts(self) -> Iterator[str]:
        """Give the whole text in parts, unparsed."""
        return (text for text, _ in self._pieces())

    def blocks(self) -> Iterator[tuple[ContentBlock, Iterator[str]]]:
        """Give each block with its text in parts.

        A token that adds no text gives an empty part, so that a writer that pauses after so many parts counts it.
        """

        def parts() -> Iterator[tuple[ContentBlock, str]]:
            block = None
            for event in self.events():
                if block and not event.blocks:
                    yield block, ""
                for change in event.blocks:
                    block = change.block
                    yield block, change.text

        for block, group in groupby(parts(), key=lambda part: part[0]):
            yield block, (text for _, text in group)

    def text_of(self, kind: BlockKind) -> Iterator[str]:
        """Give the text of all blocks of one kind, with an empty part for each part of the others."""
        return (text if block.kind == kind else "" for block, texts in self.blocks() for text in texts)

    def summarize(self, event: TokenEvent) -> None:
        """Bring `kinds`, `last_block` and `reasoning_tokens` up to this event."""
        for change in event.blocks:
            if change.stage == "begin":
                self.last_block = change.block
                self.kinds.add(change.block.kind)
            elif change.stage == "delta" and change.block.kind == "reasoning":
                self.reasoning_tokens = min(event.position + 1, len(self.tokens))

    def call_id(self, block: ContentBlock) -> str:
        """Return a tool call's id, which is the same however often the reply is read."""
        return short_id(f"{self._generation_id} {self.index} {block.call_index}")

    def tool_call(self, block: ContentBlock, arguments: object) -> dict[str, Any]:
        """Return a tool call in the form that a chat's message holds it."""
        function = {"name": block.name, "arguments": arguments}
        return {"id": self.call_id(block), "type": "function", "function": function}

    def _add_event(self, token: int | None, cutoff: Cutoff | None, allowance: TextAllowance | None) -> None:
        self.cutoff = cutoff
        if token is not None:
            self.tokens.append(token)
        self.event_count += 1
        if self._text is None:
            self._text = _OutputText(_TextDecoder(self))
        began_at = time.perf_counter()
        self.stop_string = self._text.add(token, cutoff, allowance)
        self.detokenizing_seconds += time.perf_counter() - began_at

    def _token_at(self, position: int) -> int | None:
        return self.tokens[position] if position < len(self.tokens) else None

    def _pieces(self) -> Iterator[tuple[str, int]]:
        """Give each event's text and offset."""
        text = self._text
        if text is None:
            return
        position = 0
        while position < len(text.offsets):
            yield text.utf8[text.bounds[position] : text.bounds[position + 1]].decode(), text.offsets[position]
            position += 1
        decoder = None
        while position < self.event_count:
            decoder = decoder or self._decoder_at(position, text)
            cutoff = self.cutoff if position == self.event_count - 1 else None
            yield decoder.step(self._token_at(position), cutoff)
            position += 1

    def _decoder_at(self, position: int, text: "_OutputText") -> "_TextDecoder":
        """Return a decoder that has taken the tokens before `position`."""
        if text.checkpoint and position == text.checkpoint_position:
            return text.checkpoint.copy()
        decoder = _TextDecoder(self)
        for token in self.tokens[:position]:
            decoder.step(token, None)
        return decoder


class _TextDecoder:
    """Detokenizes one sequence and looks for its stop strings. A copy goes on independently."""

    def __init__(self, output: SequenceOutput) -> None:
        sampling = output.sampling
        markers = tuple(output.reply_format.tokens.values()) if output.reply_format else ()
        self.has_stops = bool(sampling.stop)
        self.stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        preceding = () if output.request.decoder_prompt else output.prompt  # An encoder-decoder begins a new text.
        self._detokenizer = Detokenizer(output.tokenizer, preceding, sampling.skip_special_tokens, markers)
        self._tokenizer = output.tokenizer
        self._quirks = output.request.quirks
        self._tokens_past_minimum = -sampling.min_tokens
        self._length = 0

    def copy(self) -> Self:
        other = copy(self)
        other.stops = copy(self.stops)
        other._detokenizer = copy(self._detokenizer)
        return other

    def step(self, token: int | None, cutoff: Cutoff | None) -> tuple[str, int]:
        """Return the text that has become certain, and the token's offset in the whole text."""
        offset = self._length
        if token is not None and not (cutoff or self.has_stops):  # Most tokens take this shorter way.
            text = self._detokenizer.push(token)
            self._length += len(text)
            return text, offset
        text = ""
        if token is not None:
            self._tokens_past_minimum += 1
        if self._quirks.limits_first:
            may_stop = self._tokens_past_minimum >= 0 and not cutoff
        else:
            may_stop = self._tokens_past_minimum > 0
        if token is not None and (cutoff != "stop" or self._quirks.include_stop_token):
            if self._detokenizer.skips(token):
                text += self.stops.push_hidden(self._tokenizer.piece(token), may_stop)
            text += self._push(self._detokenizer.push(token), may_stop)
        if cutoff and self.stops.matched is None:
            text += self._push(self._detokenizer.flush(), may_stop)
            text += self.stops.flush()
        return text, offset

    def _push(self, text: str, may_stop: bool) -> str:
        self._length += len(text)
        return self.stops.push(text, may_stop)


class _OutputText:
    """The text and offset of a sequence's events, kept compactly for as long as they can be charged."""

    INDEX_BYTES = 8

    def __init__(self, decoder: _TextDecoder) -> None:
        self._decoder = decoder
        self.utf8 = bytearray()
        self.bounds = array("I", [0])
        self.offsets = array("I")
        self.checkpoint: _TextDecoder | None = None
        """This is the decoder as it was when keeping stopped, so a reader that had caught up need not start again."""
        self.checkpoint_position = 0

    def add(self, token: int | None, cutoff: Cutoff | None, allowance: TextAllowance | None) -> str | None:
        """Take the next event's token, and return the stop string that it completes, if any."""
        if self.checkpoint is None:
            text, offset = self._decoder.step(token, cutoff)
            data = text.encode()
            self.utf8 += data
            self.bounds.append(len(self.utf8))
            self.offsets.append(offset)
            # The first event that cannot be charged is still kept. The sequence's charge in the queue covers it.
            if not (allowance and allowance.take(len(data) + self.INDEX_BYTES)):
                self._stop_keeping()
        elif self._decoder.has_stops:
            self._decoder.step(token, cutoff)
        return self._decoder.stops.matched

    def drop(self) -> None:
        """Free what has been kept, and keep no more."""
        if self.checkpoint is None:
            self._stop_keeping()
        del self.utf8[:], self.bounds[:], self.offsets[:]

    def _stop_keeping(self) -> None:
        self.checkpoint = self._decoder.copy()
        self.checkpoint_position = len(self.offsets)
