"""Grammars, from their text to the engine's cache. No stream waits for one to be checked or compiled."""

import asyncio
from contextlib import ExitStack

from forebay.config.sizes import format_size
from forebay.engine.messages import AddGrammar
from forebay.memory.ledger import Ledger
from forebay.memory.limits import KIB
from forebay.outputs.grammars import Grammar, Verdict
from forebay.runtime.errors import InvalidRequest, TooLarge
from forebay.serving.resources.cache import Resource, ResourceCache
from forebay.serving.resources.grammar_check import GrammarChecker
from forebay.serving.supervision.engine_client import EngineClient

MATCHER_BYTES = 128 * KIB
"""A real vocabulary adds this much to a matcher, which the check measures with a vocabulary of single bytes."""
HEADROOM_SHARE = 1 / 4
"""Large grammars leave this part of the cache to smaller ones."""
MAX_QUICK_COMPILE_SECONDS = 0.02
"""The engine compiles on two threads. Grammars that took longer than this to check use only one at a time."""


class Grammars:
    def __init__(self, ledger: Ledger, engine: EngineClient) -> None:
        self._engine = engine
        self._compiling: dict[int, asyncio.Future[str]] = {}
        self._slow_compile = asyncio.Lock()
        self._first_id = 0
        """Lower ids were made for an engine that has been replaced."""
        engine.on_report.append(lambda report: self._finish_compiles(report.compiled))
        engine.on_restart.append(self._on_restart)
        self._cache = ResourceCache(ledger["grammars"], engine, HEADROOM_SHARE)
        self._checker = GrammarChecker(ledger["vetting"])

    async def pin(self, grammar: Grammar, held: ExitStack) -> tuple[int, int]:
        """Have the engine hold the grammar. Return its id, and the bytes that a sequence's matcher starts with."""
        resource: Resource[tuple[str, Verdict], tuple[int, int]] | None = self._cache.get(grammar)
        if not resource:
            verdict = await self._checker.check(grammar)
            size = MATCHER_BYTES + verdict.compiling + 4 * grammar.length + 3 * len(verdict.definition)
            max_size = self._cache.capacity - self._cache.headroom
            if size > max_size:
                raise TooLarge(
                    f"{grammar.field} takes {format_size(size)} once compiled, and this server gives one grammar "
                    f"{format_size(max_size)}. Simplify it, or raise --memory.",
                    grammar.field,
                )
            resource = Resource(grammar, size, (grammar.field, verdict), self._compile)
        return await self._cache.pin(resource, held)

    def close(self) -> None:
        self._checker.close()

    async def _compile(self, metadata: tuple[str, Verdict], id: int) -> tuple[int, int]:
        field, verdict = metadata
        done: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if verdict.seconds > MAX_QUICK_COMPILE_SECONDS:
            await self._slow_compile.acquire()
            # The engine's thread stays busy until it reports, even if this request is cancelled.
            done.add_done_callback(lambda _: self._slow_compile.release())
        if id < self._first_id:
            done.set_result("")
        else:
            self._compiling[id] = done
            self._engine.send([AddGrammar(id, verdict.definition)])
        error = await asyncio.shield(done)
        if error:
            cause = error.partition("\n")[0][:400]
            raise InvalidRequest(f"{field} cannot be enforced with this model's tokens: {cause}. Mend it.", field)
        return id, MATCHER_BYTES + verdict.copy

    def _on_restart(self) -> None:
        self._first_id = self._engine.new_id()
        self._finish_compiles(dict.fromkeys(self._compiling, ""))

    def _finish_compiles(self, errors: dict[int, str]) -> None:
        """Wake the loads of these grammars. The error is empty for one that compiled."""
        for id, error in errors.items():
            if id in self._compiling:
                self._compiling.pop(id).set_result(error)
