"""Forebay against the better of OpenVINO GenAI and llama.cpp, in alternating rounds. It installs them if need be.

Only one engine is alive at a time, in a fresh and warmed-up process. Run it on an otherwise idle machine.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import chart, report, servers
from benchmarks.peers import DEFAULT_FOLDER, ENVIRONMENT, Peers, install_for_language_models, sixteen_bits
from benchmarks.report import Comparison, Target
from benchmarks.workloads import MODELS
from forebay.bench import client
from forebay.bench.workloads import WARM_UP, WORKLOADS

Figures = dict[str, Any]
Results = dict[str, dict[str, list[Figures]]]
"""By workload, then by engine, then by round."""

FOREBAY, OPENVINO, LLAMA = "Forebay", "OpenVINO GenAI", "llama.cpp"
TARGETS = {
    "16": dict(zip(WORKLOADS, (1.5, 1.7, 1.2, 5), strict=True)),
    "8": dict(zip(WORKLOADS, (1.4, 1.7, 1.2, 5), strict=True)),
}
OUT_OF_REACH = 0.7
"""A peer below this share of the other's rate in the first round does not run that workload again."""
FURTHER = [
    ("worst gap, ms", lambda figures: figures["inter_token_ms"]["max"], LLAMA, Target("<", 0.1)),
    ("median first token, ms", lambda figures: figures["first_token_ms"]["p50"], LLAMA, Target("≤", 1)),
    ("peak memory, MiB", lambda figures: figures["peak_mib"], OPENVINO, Target("≤", 0.8)),
    ("start until healthy, s", lambda figures: figures["start_seconds"], LLAMA, Target("≤", 3)),
]
DETAILED = "135M", "16", "chat"
"""Where those are taken, so both peers run it in every round."""


def over_http(serving: AbstractContextManager[servers.Server], names: list[str]) -> Iterator[tuple[str, Figures]]:
    with serving as server:
        for name in names:
            figures = client.measure(server.endpoint, WORKLOADS[name])
            yield name, figures | {"peak_mib": server.peak_mib(), "start_seconds": server.start_seconds}


def in_openvino(peers: Peers, model: Path, names: list[str]) -> Iterable[tuple[str, Figures]]:
    workloads = {"warm-up": WARM_UP} | {name: WORKLOADS[name] for name in names}
    plan = json.dumps({name: (w.prompts(), w.clients, w.output_tokens) for name, w in workloads.items()})
    command = [peers.openvino_python, Path(__file__).with_name("openvino_worker.py"), model]
    return map(json.loads, subprocess.check_output(command, input=plan, text=True, env=ENVIRONMENT).splitlines()[1:])


def run(peers: Peers, size: str, bits: str, names: list[str], rounds: int) -> Results:
    def in_reach(name: str, engine: str) -> bool:
        first = {peer: each[0]["tokens_per_second"] for peer, each in results[name].items() if peer != FOREBAY}
        return (
            len(first) < 2
            or engine == FOREBAY
            or (size, bits, name) == DETAILED
            or first[engine] >= OUT_OF_REACH * max(first.values())
        )

    flags, exported, kind = ([], "fp16", sixteen_bits()) if bits == "16" else (["--quantize", "int8"], "int8", "Q8_0")
    engines = {
        OPENVINO: lambda names: in_openvino(peers, peers.openvino_model(size, exported), names),
        FOREBAY: lambda names: over_http(servers.forebay(MODELS[size], *flags), names),
        LLAMA: lambda names: over_http(servers.llama_cpp(peers, peers.gguf(size, kind)), names),
    }
    with servers.forebay(MODELS[size], *flags):  # To fill its caches.
        results: Results = {name: defaultdict(list) for name in names}
    for number in range(rounds):
        for engine in reversed(engines) if number % 2 else engines:
            for name, figures in (
                engines[engine](wanted) if (wanted := [n for n in names if in_reach(n, engine)]) else ()
            ):
                if figures["output_tokens"] != WORKLOADS[name].requests * WORKLOADS[name].output_tokens:
                    raise SystemExit(
                        f"{engine} gave {figures['output_tokens']} tokens in {name}, which is not what was asked."
                    )
                report.progress(
                    f"{size}, {bits} bits, round {number + 1}, {engine}:", {name: figures["tokens_per_second"]}
                )
                results[name][engine].append(figures)
    return results


def against_the_better(figure: str, engines: dict[str, list[Figures]], target: float) -> Comparison:
    rates = {name: [each["tokens_per_second"] for each in rounds] for name, rounds in engines.items()}
    ours = rates.pop(FOREBAY)
    peer = max((name for name in rates if len(rates[name]) == len(ours)), key=lambda name: median(rates[name]))
    return Comparison(figure, peer, ours, rates[peer], Target("≥", target))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in {"workloads": WORKLOADS, "sizes": MODELS, "bits": TARGETS}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="where to install them")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the ratios here; the README's is docs/speed.svg"
    )
    arguments = parser.parse_args()
    for file in filter(None, (arguments.json, arguments.chart)):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    install_for_language_models(peers := Peers(arguments.peers))
    setting = report.machine() | {OPENVINO: peers.openvino_version(), LLAMA: peers.llama_version()}
    report.print_setting(setting)
    # Always in this order: peak memory never falls, so chat's must be read before the larger workloads run.
    names, everything, rates, further = [name for name in WORKLOADS if name in arguments.workloads], {}, {}, []
    for size, bits in product(arguments.sizes, arguments.bits):
        results = everything[case := f"{size}, {bits}-bit"] = run(peers, size, bits, names, arguments.rounds)
        if arguments.json:  # As it goes, so that a later failure loses nothing.
            arguments.json.write_text(json.dumps({"setting": setting, "results": everything}, indent=2) + "\n")
        for name, engines in results.items():
            rates[name, case] = against_the_better(f"{case}, {name}: tokens/s", engines, TARGETS[bits][name])
            for title, pick, peer, target in FURTHER if (size, bits, name) == DETAILED else ():
                sides = (list(map(pick, engines[engine])) for engine in (FOREBAY, peer))
                further.append(Comparison(f"{case}, {name}: {title}", peer, *sides, target))
    report.print_comparisons(rows := [*rates.values(), *further])
    if arguments.chart:
        arguments.chart.write_text(chart.draw({key: median(row.ratios) for key, row in rates.items()}), "utf-8")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
