"""Flan-T5 beside CTranslate2, at each width of weights that both have on a CPU.

One workload is a single request. In the other, 16 requests of different lengths arrive at even intervals, over the
time that CTranslate2 takes for the single one. CTranslate2 is tried at several settings for each, and keeps its best.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import random
import select
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import report, servers
from benchmarks.peers import DEFAULT_FOLDER, Peers
from benchmarks.report import Comparison, Target
from forebay.bench.client import BenchError, Endpoint, TimedStream
from forebay.bench.workloads import IDS
from forebay.memory.machine import usable_cores

MODEL = "google/flan-t5-base"
WIDTHS = {32: ("--dtype=float32", "float32"), 8: ("--quantize=int8", "int8")}
"""Forebay's flag and CTranslate2's compute type. On a CPU it has no 16-bit floats."""
ALONE = [(144, 64)]
"""The tokens in each request's input and output."""
TOGETHER = [(24 + 16 * index, 19 + 6 * (7 * index % 16)) for index in random.Random(0).sample(range(16), 16)]
"""Inputs of 24 to 264 tokens and outputs of 19 to 109, in no order. Their means are those of `ALONE`."""
WARM_UP = [(64, 4)] * 4
LIBRARIES = {
    "oneDNN": {"CT2_USE_MKL": "0"},
    "MKL": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "0"},
    "MKL with packed weights": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"},
}


@dataclass(frozen=True)
class Request:
    arrival: float
    prompt: list[int]
    output_tokens: int


@dataclass(frozen=True)
class PeerSetting:
    library: str
    replicas: int = 1
    gathers: bool = False
    """Whether a batch waits for requests that have yet to arrive."""

    def __str__(self) -> str:
        replicas = "1 replica" if self.replicas == 1 else f"{self.replicas} replicas"
        return f"CTranslate2, {self.library}, {replicas}" + (", waiting for a full batch" if self.gathers else "")


def new_requests(lengths: list[tuple[int, int]], spread_seconds: float = 0) -> list[Request]:
    """The ids are new each time, so that Forebay finds no input in its cache."""
    interval = spread_seconds / len(lengths)
    return [
        Request(index * interval, random.choices(IDS, k=inputs), outputs)
        for index, (inputs, outputs) in enumerate(lengths)
    ]


def rate(requests: list[Request], generated: int, seconds: float) -> float:
    """Returns the output tokens per second, from the first arrival to the last token."""
    asked = sum(request.output_tokens for request in requests)
    if generated != asked:
        raise BenchError(f"An engine gave {generated} tokens, and not {asked}.")
    return generated / seconds


def run_forebay(endpoint: Endpoint, requests: list[Request]) -> float:
    def send(request: Request) -> int:
        stream = TimedStream(request.prompt, request.output_tokens)
        time.sleep(max(0, start + request.arrival - time.perf_counter()))
        stream.run(endpoint)
        return stream.generated

    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as clients:
        generated = sum(clients.map(send, requests))
    return rate(requests, generated, time.perf_counter() - start)


def run_peer(worker: subprocess.Popen[str], requests: list[Request], min_rate: float = 0) -> float:
    """Returns 0 as soon as it is certain that the rate is below `min_rate`. The worker is of no further use then."""
    print(json.dumps(list(map(asdict, requests))), file=worker.stdin, flush=True)
    max_seconds = sum(request.output_tokens for request in requests) / min_rate if min_rate else None
    if not select.select([worker.stdout], [], [], max_seconds)[0]:
        return 0
    answer = worker.stdout.readline()
    if not answer:
        raise BenchError(f"CTranslate2's worker ended with status {worker.wait()}.")
    figures = json.loads(answer)
    return rate(requests, figures["output_tokens"], figures["seconds"])


@contextmanager
def ctranslate2(peers: Peers, model: str, compute_type: str, setting: PeerSetting) -> Iterator[subprocess.Popen[str]]:
    script = Path(__file__).with_name("ctranslate2_worker.py")
    command = [peers.ctranslate2_python(), script, peers.ctranslate2_model(model), f"--compute-type={compute_type}"]
    command += [f"--cores={usable_cores()}", f"--replicas={setting.replicas}", *["--gathers"] * setting.gathers]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | LIBRARIES[setting.library], **pipes) as worker:
        try:
            run_peer(worker, new_requests(WARM_UP))
            yield worker
        finally:
            worker.kill()


def best_setting(try_setting: Callable[[PeerSetting, float], float], batches: bool) -> tuple[PeerSetting, float]:
    """Chooses the library first, and with `batches` then the way of batching. Returns the winner's rate too."""
    rates: dict[PeerSetting, float] = {}

    def best_of(settings: Iterable[PeerSetting]) -> PeerSetting:
        for setting in settings:
            if setting not in rates:
                rates[setting] = try_setting(setting, max(rates.values(), default=0))
        return max(rates, key=rates.__getitem__)

    best = best_of(map(PeerSetting, LIBRARIES))
    if batches:
        ways = product(sorted({1, min(2, usable_cores()), usable_cores()}), (False, True))
        best = best_of(PeerSetting(best.library, replicas, gathers) for replicas, gathers in ways)
    return best, rates[best]


def compare_width(peers: Peers, model: str, bits: int, rounds: int) -> Iterator[Comparison]:
    flag, compute_type = WIDTHS[bits]
    start_peer = partial(ctranslate2, peers, model, compute_type)

    def try_setting(lengths: list[tuple[int, int]], spread_seconds: float, setting: PeerSetting, best: float) -> float:
        with start_peer(setting) as worker:
            found = run_peer(worker, new_requests(lengths, spread_seconds), min_rate=best)
        outcome = f"{found:.0f} tokens/s" if found else "slower"
        report.progress(f"{bits} bits, {len(lengths)} requests, {setting}: {outcome}")
        return found

    alone, alone_rate = best_setting(partial(try_setting, ALONE, 0), batches=False)
    spread_seconds = ALONE[0][1] / alone_rate
    together, _ = best_setting(partial(try_setting, TOGETHER, spread_seconds), batches=True)
    servers.fill_caches(model, flag)
    with servers.forebay(model, flag) as server:
        for figure, lengths, setting, target in (
            ("One request", ALONE, alone, Target("≥", 1)),
            ("16 that arrive at different times", TOGETHER, together, Target("≥", 1.5)),
        ):
            ours = []
            theirs = []
            with start_peer(setting) as worker:
                for _ in range(rounds):
                    requests = new_requests(lengths, spread_seconds)
                    ours.append(run_forebay(server.endpoint, requests))
                    theirs.append(run_peer(worker, requests))
                    report.progress(f"{bits} bits, {figure}:", {"Forebay": ours[-1], "CTranslate2": theirs[-1]})
            yield Comparison(f"{figure}, {bits}-bit weights, tokens/s", str(setting), ours, theirs, target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--bits", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="where to install the peer")
    parser.add_argument("--install-only", action="store_true", help="install and convert what is needed, and stop")
    arguments = parser.parse_args()
    peers = Peers(arguments.peers)
    peers.ctranslate2_model(arguments.model)
    report.print_setting({"Model": arguments.model, "CTranslate2": peers.ctranslate2_version()})
    if arguments.install_only:
        return 0
    comparisons = [
        each for bits in arguments.bits for each in compare_width(peers, arguments.model, bits, arguments.rounds)
    ]
    report.print_comparisons(comparisons)
    return int(not all(comparison.met for comparison in comparisons))


if __name__ == "__main__":
    raise SystemExit(main())
