"""What all the visits share. A visit returns if it was answered rightly, and otherwise raises a client's error."""

import random
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.memory.loads import WORDS
from benchmarks.soak.client import Rejected, SoakClient, check
from benchmarks.soak.files import LASTING, SPARE

Visit = Callable[[SoakClient], Awaitable[None]]
Json = dict[str, Any]
Body = Callable[[], tuple[str, Json]]
"""Makes a valid request, as its path and its body."""
ABSENT = "unknown model", "does not exist", "no LoRA adapter named", "must specify the START flag"
"""How the protocols say that a model or an adapter is not there, or that a sequence ended with its model."""


class Visitor:
    def __init__(self) -> None:
        self._chance = random.Random(type(self).__name__)
        self._first_answers = dict[Hashable, object]()

    def _check_same(self, question: Hashable, answer: object) -> None:
        """The load, the protocol and the time since the start must change no answer."""
        check(answer == self._first_answers.setdefault(question, answer), "another answer than before")

    def _model(self, name: str) -> str:
        return self._pick(LASTING, SPARE) + name

    def _text(self, most: int = 500) -> str:
        return "".join(self._chance.choices(WORDS, k=self._chance.randint(1, self._pick(min(most, 20), most))))

    def _known_text(self) -> str:
        """Returns one of a few texts, so that its answer can be compared with an earlier one."""
        return "".join(WORDS[: self._chance.randint(1, 4)]) * self._pick(1, 40)

    def _tokens(self) -> int:
        return self._chance.randint(1, self._pick(8, 48))

    def _pick(self, *options: Any) -> Any:
        return self._chance.choice(options)


@contextmanager
def may_be_absent(name: str) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if not (SPARE in name and any(words in str(error) for words in ABSENT)):
            raise
