"""Finds the tokens that would complete a listed word, or repeat an n-gram."""

from collections.abc import Sequence

import numpy as np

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


def repeating_tokens(tokens: Ids, size: int, placeholders: Sequence[int]) -> list[int]:
    """The tokens that would repeat a run of `size` tokens if they came next. Placeholders' positions do not count."""
    ids = np.delete(np.array(tokens), np.array(placeholders, int))
    if len(ids) < size:
        return []
    last_start = len(ids) - size + 1
    starts = np.arange(last_start)
    for offset, token in enumerate(ids[last_start:]):
        starts = starts[ids[starts + offset] == token]
    return sorted(set(ids[starts + size - 1].tolist()))
