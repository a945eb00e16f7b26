"""A request in flight: the engine's updates become text, stops and events as they arrive, however slow the reader."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

from forebay.backends.protocol import Score
from forebay.engine.messages import Submit, Update
from forebay.errors import EngineFailure
from forebay.serving.request import Sampling
from forebay.text.detokenizer import Detokenizer
from forebay.text.stops import StopStrings
from forebay.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    offset: int
    """Where it starts in the choice's text."""
    score: Score | None


@dataclass(slots=True)
class Event:
    """More of one choice. Its first event has the prompt's scores, from the second token on; its last has `finish`."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    finish: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None
    """The request's stop string or token id that ended it, if one did."""


class Choice:
    """One sequence's progress. Times are on the monotonic clock."""

    def __init__(self, index: int, request: Submit, sampling: Sampling, tokenizer: Tokenizer, arrived: float) -> None:
        self.index, self.request = index, request
        self.generated = self.cached = 0
        self.arrived_at = self.admitted_at = self.first_at = self.last_at = arrived
        self._sampling = sampling
        self._detokenizer = Detokenizer(tokenizer, request.prompt, sampling.skip_special_tokens)
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._prompt_scores: list[Score] = []
        self._length = 0

    def advance(self, update: Update) -> Event | None:
        self._prompt_scores += update.prompt_scores
        if update.finish == "error":
            raise EngineFailure("The model's logits are NaN or infinite for this input. Check its weights.")
        if not (update.tokens or update.finish):
            return None
        self.last_at = time.monotonic()
        if not self.generated:
            self.first_at, self.admitted_at, self.cached = self.last_at, update.admitted_at, update.cached_tokens
        event = Event(self.index, prompt_scores=self._prompt_scores, finish=update.finish)
        self._prompt_scores = []
        for place, token in enumerate(update.tokens):
            self.generated += 1
            event.tokens.append(Token(token, self._length, update.scores[place] if update.scores else None))
            stopping = update.finish == "stop" and place == len(update.tokens) - 1
            if stopping and token in self._sampling.stop_token_ids:
                event.stop_reason = token
            if not stopping or self._sampling.include_stop_str_in_output:
                self._add_text(event, self._detokenizer.push(token))
            if self._stops.matched is not None:
                return event
        if event.finish:
            self._add_text(event, self._detokenizer.flush())
            event.text += self._stops.flush()
        return event

    def _add_text(self, event: Event, text: str) -> None:
        self._length += len(text)
        event.text += self._stops.push(text, active=self.generated > self._sampling.min_tokens)
        if self._stops.matched is not None:
            event.finish, event.stop_reason = "stop", self._stops.matched


class Generation:
    """The events of all a request's choices, as they come. Leaving its `with` block cancels what is unfinished."""

    def __init__(self, choices: list[Choice], cancel: Callable[["Generation"], None]) -> None:
        self.choices, self._cancel = choices, cancel
        self._events: asyncio.Queue[Event | EngineFailure] = asyncio.Queue()
        self._unfinished = len(choices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._unfinished:
            raise StopAsyncIteration
        event = await self._events.get()
        if isinstance(event, EngineFailure):
            self._unfinished = 0
            raise event
        self._unfinished -= event.finish is not None
        return event

    def put(self, event: Event | EngineFailure) -> None:
        self._events.put_nowait(event)

    async def collect(self) -> list[Event]:
        """Each choice whole, as one event."""
        events: list[list[Event]] = [[] for _ in self.choices]
        async for event in self:
            events[event.index].append(event)
        return [
            Event(
                index,
                "".join(event.text for event in own),
                [token for event in own for token in event.tokens],
                own[0].prompt_scores,
                own[-1].finish,
                own[-1].stop_reason,
            )
            for index, own in enumerate(events)
        ]
