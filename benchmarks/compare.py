"""Forebay against OpenVINO GenAI and llama.cpp, in alternating rounds. The exit status is 1 if a target is missed.

Only one engine is alive at a time, in a fresh and warmed-up process. Run it on an otherwise idle machine.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

from benchmarks import client, report, servers
from benchmarks.peers import DEFAULT_FOLDER, ENVIRONMENT, Peers
from benchmarks.report import Comparison, Target
from benchmarks.workloads import MODEL, WORKLOADS, Workload

Figures = dict[str, float]
Round = dict[str, dict[str, Figures]]
"""By engine, then by stage: a workload's name, or START."""

FOREBAY, OPENVINO, LLAMA = "Forebay", "OpenVINO GenAI", "llama.cpp"
START = "start-up"
ROWS = [
    ("single", "tokens_per_second", "output tokens/s", OPENVINO, Target("≥", 1.25)),
    ("chat", "tokens_per_second", "output tokens/s", OPENVINO, Target("≥", 1.2)),
    ("long", "tokens_per_second", "output tokens/s", OPENVINO, Target("≥", 1.0)),
    ("shared", "tokens_per_second", "output tokens/s", OPENVINO, Target("≥", 3.5)),
    ("chat", "worst_gap_ms", "worst gap, ms", LLAMA, Target("<", 0.1)),
    ("chat", "first_token_ms", "median first token, ms", LLAMA, Target("≤", 1)),
    ("chat", "peak_mib", "peak memory, MiB", OPENVINO, Target("≤", 0.8)),
    (START, "seconds", "until healthy, s", LLAMA, Target("≤", 3)),
]


def over_http(
    serving: AbstractContextManager[servers.Server], workloads: dict[str, Workload]
) -> Iterator[tuple[str, Figures]]:
    with serving as server:
        yield START, {"seconds": server.start_seconds}
        for name, workload in workloads.items():
            yield name, client.measure(server.port, workload) | {"peak_mib": server.peak_mib()}


def in_openvino(peers: Peers, workloads: dict[str, Workload]) -> Iterator[tuple[str, Figures]]:
    plan = json.dumps({name: asdict(workload) for name, workload in workloads.items()})
    command = [peers.openvino_python, "-m", "benchmarks.openvino_worker", peers.openvino_model, plan]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=ENVIRONMENT, stdout=subprocess.PIPE) as worker:
        for line in worker.stdout or ():
            name, figures = json.loads(line)
            yield name, figures
    if worker.returncode:
        raise SystemExit(f"OpenVINO's process ended with status {worker.returncode}.")


def run_round(label: str, peers: Peers, workloads: dict[str, Workload]) -> Round:
    # These are generators, so an engine starts only when the one before it has ended.
    engines = {
        FOREBAY: over_http(servers.forebay(), workloads),
        OPENVINO: in_openvino(peers, workloads),
        LLAMA: over_http(servers.llama_cpp(peers), {"chat": workloads["chat"]} if "chat" in workloads else {}),
    }
    results: Round = {engine: {} for engine in engines}
    for engine, stages in engines.items():
        for stage, figures in stages:
            report.progress(f"{label}, {engine}, {stage}:", figures)
            results[engine][stage] = figures
    return results


def comparisons(rounds: list[Round]) -> Iterator[Comparison]:
    for stage, key, title, peer, target in ROWS:
        if stage in rounds[0][FOREBAY]:
            ours, theirs = ([results[engine][stage][key] for results in rounds] for engine in (FOREBAY, peer))
            yield Comparison(f"{stage}: {title}", peer, ours, theirs, target)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="made by benchmarks.peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # Always in this order: peak memory never falls, so chat's must be read before the larger workloads run.
    workloads = {name: workload for name, workload in WORKLOADS.items() if name in arguments.workloads}
    peers = Peers(arguments.peers)
    peers.require(peers.openvino_python, peers.openvino_model, peers.llama_server, peers.gguf)
    setting = report.machine() | {OPENVINO: peers.openvino_version(), LLAMA: peers.llama_version(), "Model": MODEL}
    report.print_setting(setting)

    report.progress("Starting both servers once unmeasured, to warm Forebay's kernel cache and the file cache.")
    for serving in (servers.forebay(), servers.llama_cpp(peers)):
        with serving:
            pass

    rounds: list[Round] = []
    for count in range(1, arguments.rounds + 1):
        rounds.append(run_round(f"Round {count} of {arguments.rounds}", peers, workloads))
        if arguments.json:  # After every round, so that a later failure loses nothing.
            arguments.json.write_text(json.dumps({"setting": setting, "rounds": rounds}, indent=2) + "\n")
    rows = list(comparisons(rounds))
    report.print_comparisons(rows)
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
