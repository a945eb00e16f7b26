"""Ends a reply's reasoning at a number of tokens, by forcing the tokens that close it."""

from collections.abc import Sequence

import msgspec
from llguidance import LLTokenizer

MAX_LEADING_TOKENS = 2
"""This much whitespace may come before the opener."""
MAX_DELAY = 3
"""A grammar does not allow the closer inside a character, which has at most this many more bytes."""


class ReasoningLimit(msgspec.Struct, frozen=True):
    tokens: int
    opener: tuple[int, ...]
    """The tokens with which the output begins if it reasons. There are none if the prompt has begun the reasoning."""
    closer: tuple[int, ...]
    texts: tuple[bytes, bytes] | None = None
    """The opener and the closer, if they are plain text. A model may split that into other tokens than those above."""

    def is_near(self, generated: int) -> bool:
        """Whether this token or the next may be forced, so that `forced_token` must know every earlier one."""
        return -1 <= generated - len(self.opener) - self.tokens < MAX_LEADING_TOKENS + MAX_DELAY + len(self.closer)

    def forced_token(self, output: Sequence[int], vocabulary: LLTokenizer | None) -> int | None:
        """Return the closer's next token, if the output is still reasoning and has used its tokens."""
        ids = tuple(output)
        starts = (at for at in range(MAX_LEADING_TOKENS + 1) if ids[at : at + len(self.opener)] == self.opener)
        start = next(starts, None)
        if self.texts:
            assert vocabulary
            opener, closer = self.texts
            text = vocabulary.decode_bytes(list(ids))
            if closer in text:
                return None
            if start is None and text.lstrip().startswith(opener):
                start = 0
        if start is None or len(ids) - start - len(self.opener) < self.tokens or self._has_closer(ids):
            return None
        written = max(count for count in range(len(self.closer)) if ids[len(ids) - count :] == self.closer[:count])
        return self.closer[written]

    def _has_closer(self, ids: tuple[int, ...]) -> bool:
        starts = (at for at, token in enumerate(ids) if token == self.closer[0])
        return any(ids[at : at + len(self.closer)] == self.closer for at in starts)
