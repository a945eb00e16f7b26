"""Finds the tokens that would complete a listed word, or repeat an n-gram."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forebay.engine.messages import Ids, Words


class WordList:
    """Stop words or bad words, which are runs of token ids."""

    def __init__(self, words: Words) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = set(map(len, self._endings))

    def endings(self, tokens: Ids, start: int = 0) -> list[int]:
        """The tokens that would complete a word if they came next. The word must begin at `start` or later."""
        stems = (tuple(tokens[len(tokens) - n :]) for n in self._lengths if n <= len(tokens) - start)
        return [token for stem in stems for token in self._endings.get(stem, ())]


def without_placeholders(tokens: Ids, placeholders: Sequence[int]) -> NDArray[np.integer]:
    return np.delete(np.array(tokens), np.array(placeholders, int))


def repeating_tokens(ids: NDArray[np.integer], size: int, source: NDArray[np.integer]) -> list[int]:
    """The tokens that, if they came after `ids`, would end a run of `size` tokens that is in the `source`."""
    runs = len(source) - size + 1
    if runs < 1 or len(ids) < size - 1:
        return []
    matches = np.ones(runs, bool)
    for offset, token in enumerate(ids[len(ids) - size + 1 :]):
        matches &= source[offset : offset + runs] == token
        if not matches.any():
            return []
    tokens: list[int] = np.unique(source[size - 1 :][matches]).tolist()
    return tokens
