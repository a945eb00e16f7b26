"""Runs Forebay and its peers' best settings in full, in alternating rounds, and prints the table of a comparison."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median

from benchmarks import engines, report
from benchmarks.cases import Case
from benchmarks.engines import Contestant, Engines, Figures, Setting
from benchmarks.report import Comparison
from benchmarks.trials import MAX_TRIAL_LAG, Estimate, best_settings
from forebay.bench.limits import Limits
from forebay.bench.options import BenchedOptions
from forebay.cli.bench import open_loader

MAX_LAG = 1.05
"""A peer that takes this many times as long as the best in the first round is stopped, and not run again."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    comparison: Comparison
    limits: Limits
    figures: dict[str, list[Figures]]
    """Each setting's figures, round by round."""


def compare(
    title: str, model: str, quantize: str, peers: Sequence[Contestant], cases: Sequence[Case], rounds: int
) -> list[Outcome]:
    """Compares Forebay, serving `model`, with the best of the peers in each case."""
    ours = engines.forebay(model, f"--quantize={quantize}").default()
    measured = []
    with closing(Engines()) as running:
        estimates = best_settings(running, peers, cases)
        running.close()
        loader = open_loader(model, BenchedOptions(device="cpu", quantize=quantize))[0]
        probes = [Limits.measure(loader)]
        for case in cases:
            running.keep_only([ours, *(each.setting for each in estimates[case])])
            results = run_rounds(running, case, ours, estimates[case], rounds)
            rates = {setting: list(map(case.rate, figures)) for setting, figures in results.items()}
            best = max(rates.keys() - {ours}, key=lambda setting: median(rates[setting]))
            row = Comparison(f"{title}, {case.name}: tokens/s", str(best), rates[ours], rates[best], case.target)
            report.progress(" ".join(row.cells()))
            measured.append((case, row, {str(setting): own for setting, own in results.items()}))
            probes.append(Limits.measure(loader))
    return [Outcome(case, row, _highest(probes), figures) for case, row, figures in measured]


def _highest(probes: Sequence[Limits]) -> Limits:
    """Returns the best rates of all the probes. One probe alone may fall in a moment when a shared host is slow."""
    machine = probes[0].machine._replace(
        bytes_per_second=max(each.machine.bytes_per_second for each in probes),
        operations_per_second=max(each.machine.operations_per_second for each in probes),
    )
    return replace(probes[0], machine=machine)


def run_rounds(
    running: Engines, case: Case, ours: Setting, estimates: Sequence[Estimate], rounds: int
) -> dict[Setting, list[Figures]]:
    """The first round has every peer whose estimate is near the best time so far. Later ones keep the close peers."""

    def run_once(setting: Setting, max_seconds: float = math.inf) -> Figures | None:
        if case.counts == "decoding":
            max_seconds = math.inf  # Most of the time goes to a prompt that does not count.
        else:
            running.clear_slots(setting)
        figures = running.run(setting, case.workload, case.prompts(), max_seconds)
        if figures:
            report.progress(f"{case.name} on {setting}:", {"tokens/s": case.rate(figures)})
        else:
            report.progress(f"{case.name} on {setting}: stopped")
        return figures

    first: dict[Setting, Figures] = {}
    best = math.inf
    for estimate in estimates:
        figures = run_once(estimate.setting, MAX_LAG * best) if estimate.seconds <= MAX_TRIAL_LAG * best else None
        if figures:
            first[estimate.setting] = figures
            best = min(best, case.seconds(figures))
    results = {setting: [figures] for setting, figures in first.items() if case.seconds(figures) <= MAX_LAG * best}
    running.keep_only([ours, *results])
    results[ours] = [run_once(ours)]
    if case.counts == "decoding":  # The long prompts kept the first round's runs far apart in time.
        results = {setting: [run_once(setting)] for setting in results}
    order = list(results)
    for _ in range(rounds - 1):
        order.reverse()
        for setting in order:
            results[setting].append(run_once(setting))
    return results


def print_outcomes(outcomes: Sequence[Outcome], versions: dict[str, str], rounds: int, shorten: int) -> None:
    """Prints the comparisons with the machine's limit beside each of Forebay's figures, and then the setting."""
    rows = []
    for outcome in outcomes:
        figure, ours, *rest = outcome.comparison.cells()
        limit = outcome.case.limit(outcome.limits)
        rows.append([figure, ours, f"{report.number(limit)} ({median(outcome.comparison.ours) / limit:.0%})", *rest])
    figure, ours, *rest = report.COMPARISON_HEAD
    report.print_table([figure, ours, "Limit (share reached)", *rest], rows)
    bandwidth, arithmetic, instructions = outcomes[0].limits.machine
    rates = f"{bandwidth / 1e9:.1f} GB/s, and {arithmetic / 1e9:,.0f} Gop/s with {instructions}"
    setting = {"Limit": f"from {rates}", "Rounds": str(rounds)}
    if shorten > 1:
        setting["Token counts"] = f"divided by {shorten}"
    print()
    report.print_setting(setting | versions)
