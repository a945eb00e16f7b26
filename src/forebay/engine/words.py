"""Stop words and bad words, which are runs of token ids."""

from collections.abc import Sequence

from forebay.engine.messages import Words


class WordList:
    def __init__(self, words: Words) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = set(map(len, self._endings))

    def endings(self, tokens: Sequence[int], start: int = 0) -> list[int]:
        """The tokens that would complete a word if they came next. It must begin at `start` or later."""
        stems = (tuple(tokens[len(tokens) - n :]) for n in self._lengths if n <= len(tokens) - start)
        return [token for stem in stems for token in self._endings.get(stem, ())]
