"""Compares Forebay with OpenVINO GenAI, llama.cpp and any further llama-server, each at its best setting.

It installs what the chosen tables need, if that is missing. Run it on an otherwise idle machine. The exit status is 1
if a target is missed or an engine fails.
"""

import argparse
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal

from benchmarks import engines, publish, report, rounds, servers
from benchmarks.cases import Case, shortened
from benchmarks.engines import OPENVINO, Contestant, Engines, Figures, Setting
from benchmarks.peers import LONG_CONTEXT, LlamaServer, Peers, add_peer_arguments, sixteen_bits
from benchmarks.report import Comparison, Target
from benchmarks.workloads import MODEL
from forebay.bench.client import BenchError
from forebay.bench.workloads import WORKLOADS, Workload

CONTEXT_TOKENS = 16_384
MAX_START_SECONDS = 3
STARTS = 5


@dataclass(frozen=True)
class Table:
    """A comparison of throughput, for one model at one width."""

    title: str
    model: str
    weights: Literal["16", "8", "Q4_0", "Q4_K_M"]
    """At 16 or 8 bits, each engine has its own format. Otherwise they read one GGUF file, which OpenVINO does not."""
    cases: Sequence[Case]
    shorten: int = 1


def _four_workloads(*ratios: float) -> list[Case]:
    return [Case(name, WORKLOADS[name], Target("≥", ratio)) for name, ratio in zip(WORKLOADS, ratios, strict=True)]


AT_16_BITS = _four_workloads(1.6, 1.55, 1.35, 4.2)
AT_8_BITS = _four_workloads(1.4, 1.9, 1.7, 4)
ON_Q4_0 = _four_workloads(1.5, 1.5, 1.5, 1.5)
AT_LENGTH = [
    Case("prefill", Workload(1, 1, CONTEXT_TOKENS, output_tokens=1), Target("≥", 1.3), "prompts"),
    Case("decoding", Workload(1, 1, CONTEXT_TOKENS, output_tokens=128), Target("≥", 1.3), "decoding"),
]
TABLES = {
    "360M-16": Table("360M, 16-bit", "360M", "16", AT_16_BITS),
    "360M-8": Table("360M, 8-bit", "360M", "8", AT_8_BITS),
    "1.7B-16": Table("1.7B, 16-bit", "1.7B", "16", AT_16_BITS, shorten=4),
    "1.7B-8": Table("1.7B, 8-bit", "1.7B", "8", AT_8_BITS, shorten=4),
    "360M-Q4_0": Table("360M, Q4_0", "360M", "Q4_0", ON_Q4_0),
    "1.7B-Q4_0": Table("1.7B, Q4_0", "1.7B", "Q4_0", ON_Q4_0, shorten=4),
    "granite": Table("Granite, Q4_K_M", "granite", "Q4_K_M", _four_workloads(1, 1, 1, 1)),
    "context": Table(f"{CONTEXT_TOKENS:,} tokens", LONG_CONTEXT, "16", AT_LENGTH),
}


class Throughput:
    """Creating it installs what it needs, so that all installing is over before anything is timed."""

    def __init__(self, table: Table, arguments: argparse.Namespace, peers: Peers) -> None:
        self._title = table.title
        self._rounds = arguments.rounds
        self._shorten = table.shorten * arguments.shorten
        chosen = [case for case in table.cases if case.name in arguments.workloads or case.name not in WORKLOADS]
        self._cases = [case.shortened(self._shorten) for case in chosen]
        self._quantize = "int8" if table.weights == "8" else "none"
        workloads = [case.workload for case in self._cases]
        gguf = peers.gguf(table.model, {"16": sixteen_bits(), "8": "Q8_0"}.get(table.weights, table.weights))
        self._contestants: list[Contestant] = []
        self._versions: dict[str, str] = {}
        llama_servers: list[LlamaServer] = list(arguments.server)
        if table.weights in ("16", "8"):
            self._model = str(peers.checkpoint(table.model))
            exported = peers.openvino_model(table.model, "fp16" if table.weights == "16" else "int8")
            self._contestants.append(engines.openvino(peers, exported, workloads))
            self._versions[OPENVINO] = peers.openvino_version()
            if not arguments.without_llama_cpp:
                llama_servers.append(peers.llama_server())
        else:
            self._model = str(gguf)
            llama_servers = llama_servers or [peers.llama_server()]
        self._contestants += [engines.llama_server(server, gguf, workloads) for server in llama_servers]
        self._versions |= {server.name: server.version() for server in llama_servers}
        servers.fill_caches(self._model, f"--quantize={self._quantize}")

    def run(self) -> tuple[bool, Any]:
        """Prints the table. Returns whether every target was met, and every round's figures."""
        outcomes = rounds.compare(
            self._title, self._model, self._quantize, self._contestants, self._cases, self._rounds
        )
        rounds.print_outcomes(outcomes, self._versions, self._rounds, self._shorten)
        return all(each.comparison.met for each in outcomes), {each.case.name: each.figures for each in outcomes}


class Latency:
    """Pauses, first tokens and memory on `chat`. Every engine runs all 16 requests at once, in a new process."""

    def __init__(self, arguments: argparse.Namespace, peers: Peers) -> None:
        self._rounds = arguments.rounds
        self._workload = shortened(WORKLOADS["chat"], arguments.shorten)
        llama = engines.llama_server(peers.llama_server(), peers.gguf("135M", sixteen_bits()), [self._workload])
        openvino = engines.openvino(peers, peers.openvino_model("135M", "fp16"), [self._workload])
        self._settings = [each.default(self._workload.clients) for each in (engines.forebay(MODEL), llama, openvino)]
        servers.fill_caches(MODEL)

    def run(self) -> tuple[bool, Any]:
        results: dict[Setting, list[Figures]] = {setting: [] for setting in self._settings}
        for _ in range(self._rounds):
            for setting in self._settings:
                with closing(Engines()) as running:
                    results[setting].append(running.run(setting, self._workload, self._workload.prompts()))
        ours, llama, openvino = self._settings
        rows = [
            Comparison(f"135M, chat: {name}", str(peer), [*map(pick, results[ours])], [*map(pick, results[peer])], aim)
            for name, pick, peer, aim in [
                ("worst gap, ms", lambda figures: figures["inter_token_ms"]["max"], llama, Target("<", 0.1)),
                ("median first token, ms", lambda figures: figures["first_token_ms"]["p50"], llama, Target("≤", 1)),
                ("peak memory, MiB", lambda figures: figures["peak_mib"], openvino, Target("≤", 0.8)),
            ]
        ]
        report.print_comparisons(rows)
        return all(row.met for row in rows), {str(setting): figures for setting, figures in results.items()}


class Start:
    def __init__(self) -> None:
        servers.fill_caches(MODEL)

    def run(self) -> tuple[bool, Any]:
        seconds = []
        for _ in range(STARTS):
            with servers.forebay() as server:
                seconds.append(server.start_seconds)
        missed = report.print_figures(
            [
                (
                    f"135M: warm start until healthy, s: median of {STARTS}",
                    median(seconds),
                    Target("<", MAX_START_SECONDS),
                ),
                ("The slowest of those", max(seconds), None),
            ]
        )
        return not missed, seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = [*TABLES, "latency", "start"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables, help="these run in the order given")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add_peer_arguments(parser)
    parser.add_argument("--without-llama-cpp", action="store_true", help="leave it out of the 16- and 8-bit tables")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    arguments = parser.parse_args()
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    peers = Peers(arguments.peers)

    def prepare(name: str) -> Throughput | Latency | Start:
        if name in TABLES:
            return Throughput(TABLES[name], arguments, peers)
        return Latency(arguments, peers) if name == "latency" else Start()

    tables = {name: prepare(name) for name in arguments.tables}
    if arguments.install_only:
        return 0
    met = {}
    figures = {}
    for name, table in tables.items():
        began = time.perf_counter()
        try:
            with publish.part(f"compare.{name}"):
                met[name], figures[name] = table.run()
        except BenchError as error:  # The other tables still run.
            met[name] = False
            report.progress(f"{name} failed: {error}")
        report.progress(f"{name} took", {"minutes": (time.perf_counter() - began) / 60})
        if arguments.json:  # The file is written as the run goes, so that a later failure loses nothing.
            arguments.json.write_text(json.dumps({"cpu": report.cpu_name(), "results": figures}, indent=2) + "\n")
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
