"""Grammars, from their text to the engine's shelf. No stream waits for one to be vetted or compiled."""

import asyncio
from contextlib import ExitStack

from forebay.engine.messages import AddGrammar
from forebay.errors import InvalidRequest, TooLarge
from forebay.memory.ledger import Ledger
from forebay.memory.limits import KIB
from forebay.serving.link import Link
from forebay.serving.shelf import Item, Shelf
from forebay.serving.vetting import Vetting
from forebay.sizes import format_size
from forebay.text.grammars import Grammar, Verdict

MATCHER = 128 * KIB
"""What a real vocabulary adds to a matcher, which is vetted with one of single bytes."""


class Grammars:
    def __init__(self, ledger: Ledger, link: Link) -> None:
        self._shelf, self._vetting, self._link = Shelf(ledger["grammars"], link), Vetting(ledger["vetting"]), link
        self._compiling: dict[int, asyncio.Future[str]] = {}
        link.on_report.append(lambda report: self._settle(report.compiled))
        link.on_restart.append(lambda: self._settle(dict.fromkeys(self._compiling, "")))

    async def pin(self, grammar: Grammar, held: ExitStack) -> tuple[int, int]:
        """Returns its id, and the bytes that a sequence's matcher starts with."""
        item: Item[tuple[str, Verdict], tuple[int, int]] | None = self._shelf.get(grammar)
        if not item:
            verdict = await self._vetting.vet(grammar)
            size = MATCHER + verdict.compiling + 4 * grammar.length + 3 * len(verdict.definition)
            if size > self._shelf.capacity:
                raise TooLarge(
                    f"{grammar.field} takes {format_size(size)} once compiled, and this server gives grammars "
                    f"{format_size(self._shelf.capacity)}. Simplify it, or raise --memory.",
                    grammar.field,
                )
            item = Item(grammar, size, (grammar.field, verdict), self._compile)
        return await self._shelf.pin(item, held)

    def close(self) -> None:
        self._vetting.close()

    async def _compile(self, about: tuple[str, Verdict], id: int) -> tuple[int, int]:
        field, verdict = about
        done = self._compiling[id] = asyncio.get_running_loop().create_future()
        try:
            self._link.send([AddGrammar(id, verdict.definition)])
            if error := await done:
                cause = error.partition("\n")[0][:400]
                raise InvalidRequest(f"{field} cannot be enforced with this model's tokens: {cause}. Mend it.", field)
        finally:
            del self._compiling[id]
        return id, MATCHER + verdict.copy

    def _settle(self, errors: dict[int, str]) -> None:
        for id, error in errors.items():
            if (done := self._compiling.get(id)) and not done.done():
                done.set_result(error)
