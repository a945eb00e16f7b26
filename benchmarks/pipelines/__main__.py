"""Ensembles under a flood, and the cost of a request, against Triton. Neither server is given any setting."""

import argparse
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchmarks import report
from benchmarks.peers import DEFAULT_FOLDER, Peers, install_for_pipelines
from benchmarks.pipelines import loads, sequences, servers
from benchmarks.pipelines.loads import Burst, burst, photos
from benchmarks.report import Comparison, Target

ROUNDS = 3
REQUESTS = 400
ABANDONED = 10_000
SMALL_BUDGET = 640
RATES = {
    f"{title}, {protocol}, {clients} at once: requests/s": (model, protocol, clients)
    for title, model in (("No-op", "nothing"), ("1 ms", "millisecond"))
    for protocol, clients in product(("grpc", "http"), (1, 16))
} | {"Ensemble of two no-ops, grpc, 16 at once: requests/s": ("twice", "grpc", 16)}
FLOOD = "Flood: requests/s"
MIN_RATIOS = {FLOOD: 0.97} | {
    figure: 0.7 for figure, (model, protocol, _) in RATES.items() if (model, protocol) == ("nothing", "grpc")
}
"""Our rate as a share of Triton's. Any other figure has to be level."""


def compare(peers: Peers, flood: bool) -> tuple[list[Comparison], dict[str, list[Burst]]]:
    sides = {"Forebay": servers.forebay, "Triton": partial(servers.triton, peers)}
    figures = defaultdict(lambda: defaultdict(list))
    bursts = defaultdict(list)
    for number in range(ROUNDS):
        for name in reversed(sides) if number % 2 else sides:
            with sides[name]() as server:
                found = {figure: loads.perf_analyzer(peers, server, *how) for figure, how in RATES.items()}
                if flood:
                    bursts[name].append(burst(server, "flood", photos(REQUESTS)))
                    found[FLOOD] = bursts[name][-1].rate
            report.progress(f"Round {number + 1}, {name}:", dict(enumerate(found.values())))
            for figure, value in found.items():
                figures[figure][name].append(value)
    comparisons = [
        Comparison(figure, "Triton", found["Forebay"], found["Triton"], Target("≥", MIN_RATIOS.get(figure, 1)))
        for figure, found in figures.items()
    ]
    return comparisons, bursts


def variants(bursts: dict[str, list[Burst]]) -> list[tuple[str, float, Target | None]]:
    growth, theirs = (median(each.growth for each in bursts[name]) for name in ("Forebay", "Triton"))
    equal = int(median(each.peak_mib for each in bursts["Triton"]))
    jpeg = fmean(photo.mib for photo in photos(10))
    with servers.forebay() as server:
        further = (burst(server, "flood", photos(2 * REQUESTS)).growth - growth) / REQUESTS / jpeg
    with servers.forebay() as server:
        burst(server, "batched", photos(REQUESTS))
        fullness = loads.batch_fullness(server)
    with servers.forebay(f"--memory={SMALL_BUDGET}MiB") as server:
        jump = burst(server, "batched", photos(REQUESTS // 2, loads.SMALL) + photos(REQUESTS // 2)).peak_mib
    with servers.forebay(f"--memory={equal}MiB") as server:
        held, peak = loads.fill_queue(server, photos(15 * REQUESTS))
    return [
        (f"Triton's growth for {REQUESTS} requests, MiB", theirs, None),
        (f"Forebay's growth for {REQUESTS} requests, MiB", growth, Target("≤", 150)),
        (f"Each of {REQUESTS} more, in JPEGs of {jpeg * 1024:.0f} KiB", further, Target("≤", 2)),
        ("How full the batches of 16 are", fullness, Target("≥", 0.9)),
        (f"Peak through a 50-fold jump in size, in a budget of {SMALL_BUDGET} MiB", jump, Target("≤", SMALL_BUDGET)),
        (f"Requests held in the {equal:,} MiB that Triton took for {REQUESTS}", held, Target("≥", 10 * REQUESTS)),
        ("Peak meanwhile, MiB", peak, Target("≤", equal)),
        *sequences.figures(REQUESTS, ABANDONED),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=DEFAULT_FOLDER, help="the peers' folder (default: %(default)s)")
    parser.add_argument("--rates-only", action="store_true", help="leave out the floods")
    arguments = parser.parse_args()
    install_for_pipelines(peers := Peers(arguments.peers))
    comparisons, bursts = compare(peers, flood=not arguments.rates_only)
    report.print_comparisons(comparisons)
    missed = report.print_figures(variants(bursts)) if bursts else 0
    return int(missed or not all(each.met for each in comparisons))


if __name__ == "__main__":
    raise SystemExit(main())
