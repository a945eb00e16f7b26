"""`forebay bench`: run workloads against a URL, or against a server started for the purpose, and print a report."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from forebay import __version__
from forebay.backends.choice import choose
from forebay.backends.loading import Loader
from forebay.bench import client, describe, local
from forebay.bench.client import BenchError, Endpoint
from forebay.bench.limits import Limits
from forebay.bench.options import BenchedOptions, BenchOptions
from forebay.bench.report import Run, as_markdown
from forebay.bench.workloads import IDS, WARM_UP, WORKLOADS, Workload
from forebay.cli.planner import declare
from forebay.cli.process import raise_on_signals
from forebay.config.options import changed, flag
from forebay.config.sizes import format_size
from forebay.memory.machine import usable_cores
from forebay.models.hub import locate

log = logging.getLogger(__name__)
SERVER_VARIABLES = "FOREBAY_CACHE_DIR", "FOREBAY_CPU_ISA", "FOREBAY_PROFILE_START_STOP", "FOREBAY_PROFILE_FILE"
"""A local server inherits only these of our variables. Its options come from this command's."""


def run(target: str, given: BenchOptions, options: BenchedOptions) -> None:
    raise_on_signals()  # A signal must still stop the local server.
    report: dict[str, Any] = {"forebay": __version__, "target": target, "setup": {"Forebay": __version__}}
    report |= {"machine": None, "workloads": {}, "scaling": []}
    try:
        if target.startswith(("http://", "https://")):
            _bench_url(target, given, options, report)
        else:
            _bench_model(target, given, options, report)
    finally:  # What has run is reported even if a later workload fails.
        if report["workloads"]:
            print(as_markdown(report))
            if given.json:
                given.json.write_text(json.dumps(report, indent=2) + "\n")


def open_loader(name: str, options: BenchedOptions) -> tuple[Loader, range]:
    """Returns the back end as a server would set it up, and the token ids that prompts may use."""
    # This fetches the weights, since their files decide how many bytes a step reads.
    locate(name, options.revision, mmproj=options.wanted_mmproj)
    model, draft, config = declare(name, options)
    vocab = model.model.shape.vocab
    return choose(model, draft, config), IDS if vocab >= IDS.stop else range(vocab)


def _bench_url(url: str, given: BenchOptions, options: BenchedOptions, report: dict[str, Any]) -> None:
    unused = changed(options) + (["min_threads"] if given.min_threads else [])
    if unused:
        raise BenchError(f"{flag(unused[0])} sets up a model, and {url} is a server already. Leave it out.")
    report["setup"]["Model"] = "a server at a URL"
    for name, _, result in _measure(Endpoint(url, api_key=given.api_key), given, IDS):
        report["workloads"][name] = result | {"peak_mib": None}


def _bench_model(name: str, given: BenchOptions, options: BenchedOptions, report: dict[str, Any]) -> None:
    if given.api_key not in (None, os.environ.get("FOREBAY_API_KEY")) or given.served_model_name:
        raise BenchError("--api-key and --served-model-name are for a URL. Leave them out.")
    most, *fewer = thread_counts(options.threads or usable_cores(), given.min_threads)
    loader, _ = open_loader(name, options)
    if loader.footprint.gpu and given.min_threads:
        raise BenchError("--min-threads is for a CPU, and this model would run on a GPU. Add --device cpu.")
    weights = f"one token reads {format_size(loader.step_work.read)} of weights"
    report["setup"] |= {
        "Model": f"{describe.model_name(name)}; {weights}",
        "Options": describe.changed_options(options),
    }
    report["setup"] |= describe.machine()
    _bench_server(name, given, replace(options, threads=most), report)
    for threads in fewer:
        report["scaling"].append({"machine": None, "workloads": {}})
        _bench_server(name, given, replace(options, threads=threads), report["scaling"][-1])


def thread_counts(most: int, fewest: int | None) -> list[int]:
    """Returns `most`, half of that and so on, ending at `fewest`."""
    if fewest and fewest > most:
        raise BenchError(f"--min-threads is {fewest}, but the server has only {most}. Lower it, or raise --threads.")
    counts = [most]
    while fewest and counts[-1] > fewest:
        counts.append(max(counts[-1] // 2, fewest))
    return counts


def _bench_server(name: str, given: BenchOptions, options: BenchedOptions, results: Run) -> None:
    """Measure this machine's limits, and then a new server. `results` is filled in as the workloads end."""
    loader, token_ids = open_loader(name, options)
    limits = Limits.measure(loader, options.tensor_parallel_size)
    gpu = loader.footprint.gpu
    results["machine"] = {"threads": options.threads, "gpu": gpu.name if gpu else None} | limits.machine._asdict()
    log.info("Starting a server for %s. Threads: %d.", name, options.threads)
    with local.serve([*local.SERVE, name, *_repeated_flags(options)], _environment(options)) as server:
        for title, workload, result in _measure(server.endpoint, given, token_ids):
            results["workloads"][title] = result | {"peak_mib": server.peak_mib()} | limits.shares(workload, result)


def _measure(
    endpoint: Endpoint, given: BenchOptions, token_ids: range
) -> Iterator[tuple[str, Workload, dict[str, Any]]]:
    endpoint = replace(endpoint, model=given.served_model_name or endpoint.first_model())
    client.measure(endpoint, WARM_UP, token_ids)
    for name, workload in _workloads(given).items():
        log.info("Running %s", name)
        asked = {"workload": asdict(workload), "asked_tokens": workload.requests * workload.output_tokens}
        yield name, workload, asked | client.measure(endpoint, workload, token_ids)


def _workloads(given: BenchOptions) -> dict[str, Workload]:
    chosen: dict[str, Workload] = {name: WORKLOADS[name] for name in given.workload}
    if not given.rate:
        return chosen or WORKLOADS
    at_rate = Workload(given.requests, given.requests, given.prompt_tokens, given.output_tokens, rate=given.rate)
    return chosen | {"rate": at_rate}


def _repeated_flags(options: BenchedOptions) -> list[str]:
    """Options with several values go as flags, since a variable would be split at spaces."""
    lists = {name: value for name, value in asdict(options).items() if isinstance(value, tuple)}
    return [f"{flag(name)}={each}" for name, value in lists.items() for each in value]


def _environment(options: BenchedOptions) -> dict[str, str]:
    kept = {
        name: value for name, value in os.environ.items() if name in SERVER_VARIABLES or not name.startswith("FOREBAY_")
    }
    values = {name: value for name, value in asdict(options).items() if not isinstance(value, tuple)}
    return kept | {f"FOREBAY_{name.upper()}": str(value) for name, value in values.items() if value is not None}
