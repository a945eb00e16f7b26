"""Calls of `Backend` methods as msgpack. Arguments are decoded by the protocol's own type hints."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from types import GenericAlias
from typing import Any, get_type_hints

import msgspec

from forebay.backends.protocol import Backend, Chunk


class Call(msgspec.Struct, frozen=True, tag=True):
    backend: int
    """0 is the model, and 1 its draft."""
    method: str
    arguments: bytes
    confirm: bool
    """Whether the follower answers with `Done`."""


class Done(msgspec.Struct, frozen=True, tag=True):
    pass


def encode_arguments(*arguments: object) -> bytes:
    return msgspec.msgpack.encode(arguments, enc_hook=lambda each: list(each) if type(each) is range else each.tolist())


def decode_arguments(call: Call) -> tuple[Any, ...]:
    return _decoder(call.method).decode(call.arguments)


def without_history(chunk: Chunk) -> Chunk:
    """Keep only the tokens that a back end reads: the chunk's own, and the next, which it may score."""
    return replace(chunk, tokens=chunk.tokens[chunk.start : chunk.end + 1])


def with_positions(chunk: Chunk) -> Chunk:
    """Let the tokens that `without_history` kept be indexed by their positions again."""
    return replace(chunk, tokens=_TokensFrom(chunk.start, chunk.tokens))


class _TokensFrom(Sequence[int]):
    def __init__(self, start: int, tokens: Sequence[int]) -> None:
        self._start = start
        self._tokens = tokens

    def __len__(self) -> int:
        return self._start + len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return [self[position] for position in positions]
        if positions < self._start:
            raise LookupError("A follower has no tokens from before its chunk")
        return self._tokens[positions - self._start]


@cache
def _decoder(method: str) -> msgspec.msgpack.Decoder[tuple[Any, ...]]:
    hints = get_type_hints(getattr(Backend, method))
    del hints["return"]
    return msgspec.msgpack.Decoder(GenericAlias(tuple, tuple(hints.values())), dec_hook=_decode_range)


def _decode_range(kind: type, positions: list[int]) -> range:
    if kind is not range:
        raise NotImplementedError(f"A call cannot carry a {kind}")
    return range(positions[0], positions[-1] + 1) if positions else range(0)
