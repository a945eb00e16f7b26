"""Ends a reply's reasoning at a number of tokens, by forcing the token that closes it."""

from collections.abc import Sequence

import msgspec

MAX_LEADING_TOKENS = 2
"""This much whitespace may come before the opener."""
MAX_DELAY = 3
"""A grammar does not allow the closer inside a character, which has at most this many more bytes."""


class ReasoningLimit(msgspec.Struct, frozen=True):
    tokens: int
    opener: tuple[int, ...]
    """The tokens with which the output begins if it reasons. There are none if the prompt has begun the reasoning."""
    closer: int

    def is_near(self, generated: int) -> bool:
        """Whether `is_reached` may be true for this token or the next, and so must know every earlier token."""
        return -1 <= generated - len(self.opener) - self.tokens <= MAX_LEADING_TOKENS + MAX_DELAY

    def is_reached(self, output: Sequence[int]) -> bool:
        """Whether the output is still reasoning, and has used its tokens."""
        length = len(self.opener)
        for start in range(MAX_LEADING_TOKENS + 1):
            if tuple(output[start : start + length]) == self.opener:
                return len(output) - start - length >= self.tokens and self.closer not in output
        return False
