"""One sequence's output: its tokens, scores and text, and the events in which an API reads them."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from forebay.backends.scores import Score, Scores
from forebay.engine.messages import Ids, SequenceUpdate
from forebay.inputs.tokenizer import Tokenizer
from forebay.inputs.tools import short_id
from forebay.outputs.parser import BlockEvent, BlockKind, ContentBlock, ReplyParser
from forebay.runtime.errors import EngineFailure, InvalidRequest
from forebay.serving.output_text import Cutoff, Finish, OutputText, TextAllowance, TextDecoder
from forebay.serving.request import CheckedRequest, Pooling

STUCK = (
    "The constraint allows no token here, or takes more work for one than a step may spend. Simplify it, and check "
    "that the model's vocabulary has the characters that it needs: T5's has no braces for a JSON object."
)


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
        self._text: OutputText | None = None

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
            self._text = OutputText(self._new_decoder())
        began_at = time.perf_counter()
        self.stop_string = self._text.add(token, cutoff, allowance)
        self.detokenizing_seconds += time.perf_counter() - began_at

    def _new_decoder(self) -> TextDecoder:
        return TextDecoder(self.request, self.request.prompts[self.prompt_index], self.tokenizer)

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

    def _decoder_at(self, position: int, text: OutputText) -> TextDecoder:
        """Return a decoder that has taken the tokens before `position`."""
        if text.checkpoint and position == text.checkpoint_position:
            return text.checkpoint.copy()
        decoder = self._new_decoder()
        for token in self.tokens[:position]:
            decoder.step(token, None)
        return decoder
