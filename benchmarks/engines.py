"""Forebay and its peers behind one interface, with the settings that each peer is tried at."""

import json
import math
import os
import shlex
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from benchmarks import servers
from benchmarks.peers import ENVIRONMENT, LlamaServer, Peers
from forebay.bench import client
from forebay.bench.local import LocalServer
from forebay.bench.workloads import WARM_UP, Workload
from forebay.memory.machine import usable_cores

FOREBAY = "Forebay"
OPENVINO = "OpenVINO GenAI"
SPARE_TOKENS = 256
"""Each slot has this much to spare, since a llama-server splits its batches when its KV cache is nearly full."""
NO_EARLY_END = {"logit_bias": dict.fromkeys(range(3), -100)}
"""Under `ignore_eos`, some llama-servers ban only one of a model's end tokens. These ids cover our models'."""

Figures = dict[str, Any]
Command = tuple[str, ...]


class Engine(Protocol):
    def run(self, workload: Workload, prompts: list[list[int]], slots: int, max_seconds: float) -> Figures | None:
        """Returns None if the time ran out. The engine is of no further use then."""
        ...


@dataclass(frozen=True)
class Choice:
    """Flags of which a peer takes one. The first is what it is likeliest to want."""

    flags: tuple[str, ...]
    for_all: bool = False
    """Whether to try them only on the longest prompt, and keep the winner for every workload."""


@dataclass(frozen=True)
class Contestant:
    name: str
    command: Callable[[int], Command]
    """Returns the command for a number of slots."""
    start: Callable[[Command], AbstractContextManager[Engine]]
    choices: tuple[Choice, ...] = ()

    def default(self, slots: int = 1) -> "Setting":
        return Setting(self, slots, tuple(choice.flags[0] for choice in self.choices))


@dataclass(frozen=True)
class Setting:
    contestant: Contestant
    slots: int
    """The most requests that run at once."""
    flags: tuple[str, ...]
    """One for each of the contestant's choices."""

    @property
    def command(self) -> Command:
        return *self.contestant.command(self.slots), *shlex.split(" ".join(self.flags))

    def __str__(self) -> str:
        if self.contestant.name == FOREBAY:
            return FOREBAY
        slots = "1 slot" if self.slots == 1 else f"{self.slots} slots"
        return f"{self.contestant.name}, {slots}, `{' '.join(filter(None, self.flags))}`"


class Engines:
    """The engines that are running, by their commands. An idle one uses no CPU time."""

    def __init__(self) -> None:
        self._running: dict[Command, tuple[Engine, ExitStack]] = {}

    def run(
        self, setting: Setting, workload: Workload, prompts: list[list[int]], max_seconds: float = math.inf
    ) -> Figures | None:
        """Starts the engine if it is not running. Returns None, and stops the engine, if the time runs out."""
        command = setting.command
        if command not in self._running:
            stack = ExitStack()
            self._running[command] = stack.enter_context(setting.contestant.start(command)), stack
        engine, stack = self._running[command]
        with stack:  # A failure stops the engine, and prints its log.
            del self._running[command]
            figures = engine.run(workload, prompts, setting.slots, max_seconds)
            if figures is None:
                return None
            asked = workload.requests * workload.output_tokens
            if figures["output_tokens"] != asked:
                raise client.BenchError(f"{setting} gave {figures['output_tokens']} tokens, and not {asked}.")
            self._running[command] = engine, stack.pop_all()
        return figures

    def clear_slots(self, setting: Setting) -> None:
        """Overwrites each slot with a tiny request. Where slots share one KV cache, an old prompt slows the others."""
        tiny = Workload(setting.slots, setting.slots, prompt_tokens=4, output_tokens=2)
        self.run(setting, tiny, tiny.prompts())

    def keep_only(self, settings: Iterable[Setting]) -> None:
        for command in self._running.keys() - {setting.command for setting in settings}:
            self._running.pop(command)[1].close()

    def close(self) -> None:
        self.keep_only([])


@dataclass(frozen=True)
class HttpEngine:
    server: LocalServer
    extra: dict[str, Any]

    def run(self, workload: Workload, prompts: list[list[int]], slots: int, max_seconds: float) -> Figures | None:
        timed_out = threading.Event()

        def stop() -> None:
            timed_out.set()
            os.kill(self.server.pid, signal.SIGKILL)

        timer = threading.Timer(min(max_seconds, threading.TIMEOUT_MAX), stop)
        timer.start()
        try:
            figures = client.measure_prompts(self.server.endpoint, workload, prompts, [self.extra])
        except client.BenchError:
            if not timed_out.is_set():
                raise
        finally:
            timer.cancel()
            timer.join()
        return None if timed_out.is_set() else figures | {"peak_mib": self.server.peak_mib()}


@dataclass(frozen=True)
class OpenVinoEngine:
    worker: subprocess.Popen[str]

    def run(self, workload: Workload, prompts: list[list[int]], slots: int, max_seconds: float) -> Figures | None:
        plan = {"prompts": prompts, "slots": min(slots, workload.clients), "output_tokens": workload.output_tokens}
        print(json.dumps(plan | {"max_seconds": max_seconds}), file=self.worker.stdin, flush=True)
        answer = self.worker.stdout.readline()
        if not answer:
            raise client.BenchError(f"OpenVINO's worker ended with status {self.worker.wait()}.")
        return json.loads(answer)


def forebay(model: str, *flags: str) -> Contestant:
    @contextmanager
    def start(command: Command) -> Iterator[Engine]:
        with servers.forebay(*command) as server:
            yield HttpEngine(server, {})

    return Contestant(FOREBAY, lambda _: (model, *flags), start)


def llama_server(server: LlamaServer, gguf: Path, workloads: Sequence[Workload]) -> Contestant:
    """Its context is sized for the workloads. It is tried with and without the flags that `server` brings."""
    fixed = [str(server.program), "-m", str(gguf), "-t", str(usable_cores())]
    if server.has_flag("--cache-ram"):
        fixed += ["--cache-ram", "0"]  # Saving the KV of finished random prompts would only cost it time.

    def command(slots: int) -> Command:
        lengths = (_prompt_tokens(each) + each.output_tokens for each in workloads if each.clients >= slots)
        per_slot = (math.ceil(max(lengths) / SPARE_TOKENS) + 1) * SPARE_TOKENS
        return *fixed, "-np", str(slots), "-c", str(slots * per_slot)

    @contextmanager
    def start(command: Command) -> Iterator[Engine]:
        with servers.serve(list(command), port=free_port()) as running:
            yield HttpEngine(running, NO_EARLY_END)

    choices = [Choice(("-fa on", "-fa off")), _batch_sizes("-ub", workloads)]
    if server.flags:
        choices.append(Choice((server.flags, "")))
    return Contestant(server.name, command, start, tuple(choices))


def openvino(peers: Peers, model: Path, workloads: Sequence[Workload]) -> Contestant:
    """The worker is told its slots with each workload, so one process serves for any number."""

    @contextmanager
    def start(command: Command) -> Iterator[Engine]:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=ENVIRONMENT, **pipes) as worker:
            try:
                engine = OpenVinoEngine(worker)
                engine.run(WARM_UP, WARM_UP.prompts(), WARM_UP.clients, math.inf)
                yield engine
            finally:
                worker.kill()

    command = str(peers.openvino_tool("python")), str(Path(__file__).with_name("openvino_worker.py")), str(model)
    return Contestant(OPENVINO, lambda _: command, start, (_batch_sizes("--batch-tokens", workloads),))


def _batch_sizes(flag: str, workloads: Sequence[Workload]) -> Choice:
    """Lists another size than 512 only if it would cut the longest prompt differently."""
    longest = max(map(_prompt_tokens, workloads))
    sizes = [512, *(size for size in (256, 2048) if longest > min(size, 512))]
    return Choice(tuple(f"{flag} {size}" for size in sizes), for_all=True)


def _prompt_tokens(workload: Workload) -> int:
    return workload.shared_tokens + workload.prompt_tokens


def free_port() -> int:
    """Not every llama-server can choose its own port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
