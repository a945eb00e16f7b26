"""Ensembles under a flood, and the cost of a request, against Triton. Neither server is given any setting."""

import argparse
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchmarks import report
from benchmarks.paired import in_turn
from benchmarks.peers import DEFAULT_FOLDER, Peers, install_for_pipelines
from benchmarks.pipelines import loads, sequences, servers
from benchmarks.pipelines.loads import Burst, burst, photos
from benchmarks.publish import part
from benchmarks.report import Comparison, Target

RATE_ROUNDS = 7
FLOOD_ROUNDS = 3
REQUESTS = 400
ABANDONED = 10_000
SMALL_BUDGET = 640
RATES = {
    f"{title}, {protocol}, {clients} at once: requests/s": (model, protocol, clients)
    for title, model in (("No-op", "nothing"), ("1 ms", "millisecond"))
    for protocol, clients in product(("grpc", "http"), (1, 16))
} | {"Ensemble of two no-ops, grpc, 16 at once: requests/s": ("twice", "grpc", 16)}
MIN_RATIOS = {("nothing", "grpc"): 0.7}
"""Our rate as a share of Triton's. Any other model and protocol has to be level."""


def rates(peers: Peers) -> list[Comparison]:
    """Both servers stay up and take turns on each figure, since a shared machine's speed changes within seconds."""
    found = defaultdict(list)
    with servers.forebay() as ours, servers.triton(peers) as theirs:
        sides = {"Forebay": ours, "Triton": theirs}
        for number in range(RATE_ROUNDS):
            for figure, name in product(RATES, in_turn(sides, number)):
                found[figure, name].append(loads.perf_analyzer(peers, sides[name], *RATES[figure]))
            for name in sides:
                report.progress(f"Round {number + 1}, {name}:", dict(enumerate(found[f, name][-1] for f in RATES)))
    targets = {figure: Target("≥", MIN_RATIOS.get(how[:2], 1)) for figure, how in RATES.items()}
    return [Comparison(f, "Triton", found[f, "Forebay"], found[f, "Triton"], target) for f, target in targets.items()]


def floods(peers: Peers) -> dict[str, list[Burst]]:
    """Each flood gets a new server, since memory that an earlier one took would hide its growth."""
    sides = {"Forebay": servers.forebay, "Triton": partial(servers.triton, peers)}
    bursts = defaultdict(list)
    for number in range(FLOOD_ROUNDS):
        for name in in_turn(sides, number):
            with sides[name]() as server:
                bursts[name].append(burst(server, "flood", photos(REQUESTS)))
            report.progress(f"Flood {number + 1}, {name}:", {"requests/s": bursts[name][-1].rate})
    return bursts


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
    with part("pipelines.rates"):
        report.print_comparisons(comparisons := rates(peers))
    missed = 0
    if not arguments.rates_only:
        with part("pipelines.floods"):
            bursts = floods(peers)
            ours, theirs = ([each.rate for each in bursts[name]] for name in ("Forebay", "Triton"))
            comparisons.append(Comparison("Flood: requests/s", "Triton", ours, theirs, Target("≥", 0.97)))
            report.print_comparisons(comparisons[-1:])
            missed = report.print_figures(variants(bursts))
    return int(missed or not all(each.met for each in comparisons))


if __name__ == "__main__":
    raise SystemExit(main())
