"""Says whether a token would stop a beam.

The server process finds a sampled sequence's stop strings afterwards. A beam that stops changes which others go on, so
the engine must find them itself. It matches bytes, and the server process still cuts the text.
"""

from llguidance import LLTokenizer

from forebay.engine.messages import Finish, Generate, Ids
from forebay.engine.words import WordList


class BeamStops:
    def __init__(self, task: Generate, strings: tuple[bytes, ...], vocabulary: LLTokenizer | None) -> None:
        """Only stop strings need the `vocabulary`."""
        self._task = task
        self._words = WordList(task.stop_words)
        self._strings = strings
        self._longest = max(map(len, strings), default=0)
        self._vocabulary = vocabulary

    def reason(self, output: Ids, tail: bytes, token: int) -> Finish | None:
        """Why the token would stop a beam with this output, whose text ends in `tail`."""
        task = self._task
        if token in task.stop_ids and not task.is_cut_at(len(output)):
            return "stop"
        if len(output) < task.min_tokens:
            return None
        text = tail + self._bytes(token)
        completes_string = any(stop in text[max(0, len(tail) + 1 - len(stop)) :] for stop in self._strings)
        return "words" if completes_string or token in self._words.endings(output) else None

    def tail(self, tail: bytes, token: int) -> bytes:
        """The end of a text, once the token has been added to it."""
        return (tail + self._bytes(token))[-self._longest :]

    def _bytes(self, token: int) -> bytes:
        if not self._strings:
            return b""
        assert self._vocabulary
        return b"" if self._vocabulary.is_special_token(token) else self._vocabulary.decode_bytes([token])
