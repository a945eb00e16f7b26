"""The processes that try new grammars. One that is long, or too much for the quick process, goes to the patient one."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec

from forebay.engine.messages import LENGTH_BYTES, frame
from forebay.errors import InvalidRequest
from forebay.memory.ledger import Account
from forebay.memory.limits import KIB, QUICK_VETTING, VETTER
from forebay.sizes import format_size
from forebay.tether import tether
from forebay.text.grammars import Grammar, Verdict

QUICK_LENGTH, QUICK_SECONDS, PATIENT_SECONDS = 32 * KIB, 0.1, 3
"""The seconds are of CPU time, so load does not change a verdict."""
IDLE_SECONDS = 2


@dataclass
class _Trial:
    """Shared by the requests that bring one grammar at the same time. If the first leaves, the next takes over."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    verdict: Verdict | None = None


class Vetting:
    def __init__(self, account: Account) -> None:
        account.largest = account.limit
        self._quick = _Lane(account, QUICK_VETTING, QUICK_SECONDS)
        self._patient = _Lane(account, account.limit - 2 * VETTER - QUICK_VETTING, PATIENT_SECONDS)
        self._trials: WeakValueDictionary[Grammar, _Trial] = WeakValueDictionary()

    async def vet(self, grammar: Grammar) -> Verdict:
        trial = self._trials.setdefault(grammar, _Trial())
        async with trial.turn:
            verdict = trial.verdict = trial.verdict or await self._judge(grammar)
        if verdict.error:
            raise InvalidRequest(verdict.error, verdict.field)
        return verdict

    def close(self) -> None:
        self._quick.close()
        self._patient.close()

    async def _judge(self, grammar: Grammar) -> Verdict:
        verdict = await self._quick.judge(grammar) if grammar.length <= QUICK_LENGTH else None
        too_much = (
            f"{grammar.field} is nested too deeply, has too many properties, or takes over {PATIENT_SECONDS} s or "
            f"{format_size(self._patient.size)} to compile. Simplify it."
        )
        return verdict or await self._patient.judge(grammar) or Verdict(error=too_much, field=grammar.field)


class _Lane:
    """Its process starts when it is needed, and ends when it has been idle for a while."""

    def __init__(self, account: Account, size: int, seconds: float) -> None:
        self._account, self.size, self._arguments = account, size, [str(size), str(seconds)]
        self._turn, self._running = asyncio.Lock(), ExitStack()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def judge(self, grammar: Grammar) -> Verdict | None:
        """None if it was too much."""
        async with self._turn:
            if self._timer:
                self._timer.cancel()
            try:
                reader, writer = self._streams = self._streams or await self._start()
                writer.write(frame(grammar))
                answer = await reader.readexactly(int.from_bytes(await reader.readexactly(LENGTH_BYTES)))
            except (asyncio.IncompleteReadError, ConnectionError):
                self.close()
                return None
            except BaseException:
                self.close()
                raise
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)
            return msgspec.msgpack.decode(answer, type=Verdict)

    def close(self) -> None:
        self._streams = None
        self._running.close()

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        self._running.enter_context(await self._account.reserve(VETTER + self.size))
        ours, theirs = socket.socketpair()
        self._running.enter_context(ours)
        with theirs:
            command = [sys.executable, "-P", "-m", "forebay.serving.vetter", *self._arguments]
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._running.callback(process.wait)
        self._running.callback(process.kill)
        self._running.enter_context(tether(process.pid))
        reader, writer = await asyncio.open_connection(sock=ours.dup())
        self._running.enter_context(closing(writer))
        return reader, writer
