"""Four streams are decoding when a long prompt arrives, and then a short request. Neither may have to wait for it.

It reports the worst of three rounds. The exit status is 1 if a target is missed.
"""

import argparse
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

import psutil

from benchmarks import report, servers
from benchmarks.report import Target
from benchmarks.workloads import MODEL
from forebay.bench.client import Endpoint, TimedStream
from forebay.bench.workloads import IDS

ROUNDS = 3
STREAMS = 4
LONG_PROMPT = 4096
SHORT_PROMPT = 64
STREAM_TOKENS = 4096
"""Far more than a stream gets through before it is dropped."""
ORDINARY_STEPS = 64
"""Each stream decodes this many tokens before the long prompt arrives."""
SHORT_DELAY_SECONDS = 1.0
ROWS = [
    ("step_ms", "Ordinary decode step, ms", None),
    ("pause_ms", "Worst pause, ms", None),
    ("pause_steps", "Worst pause, in ordinary steps", Target("≤", 10)),
    ("long_seconds", "Long request's first token, s", None),
    ("short_seconds", "Short request's first token, s", None),
    # A request that queued behind the long prompt would score 1 or more.
    ("short_share", "Short request's wait, as a share of what was left of the long one's", Target("≤", 0.5)),
    ("stolen_ms", "CPU time that the hypervisor withheld meanwhile, ms", None),
]


def play(endpoint: Endpoint) -> tuple[list[TimedStream], TimedStream, TimedStream]:
    streams = [TimedStream(random.choices(IDS, k=SHORT_PROMPT), STREAM_TOKENS) for _ in range(STREAMS)]
    long = TimedStream(random.choices(IDS, k=LONG_PROMPT), 1)
    short = TimedStream(random.choices(IDS, k=SHORT_PROMPT), 8)
    drop = threading.Event()
    with ThreadPoolExecutor(STREAMS + 1) as clients:
        try:
            decoding = [clients.submit(stream.run, endpoint, drop.is_set) for stream in streams]
            while min(len(s.arrivals) for s in streams) < ORDINARY_STEPS and not any(d.done() for d in decoding):
                time.sleep(0.05)
            prefilling = clients.submit(long.run, endpoint)
            time.sleep(SHORT_DELAY_SECONDS)
            short.run(endpoint)
            prefilling.result()
        finally:
            drop.set()
    for future in decoding:
        future.result()
    return streams, long, short


def figures(streams: list[TimedStream], long: TimedStream, short: TimedStream) -> dict[str, float]:
    prefilled_at = long.arrivals[0]
    if any(stream.arrivals[-1] <= prefilled_at for stream in streams):
        raise SystemExit("A stream ended before the long prompt's first token, so the round shows nothing.")
    if prefilled_at <= short.sent_at:
        raise SystemExit("The long prompt was done before the short request was sent, so the round shows nothing.")
    gaps = [(end, end - start) for stream in streams for start, end in pairwise(stream.arrivals)]
    step = median(gap for end, gap in gaps if end <= long.sent_at)
    pause = max(gap for end, gap in gaps if end > long.sent_at)
    return {
        "step_ms": 1000 * step,
        "pause_ms": 1000 * pause,
        "pause_steps": pause / step,
        "long_seconds": long.first_token_seconds,
        "short_seconds": short.first_token_seconds,
        "short_share": short.first_token_seconds / (prefilled_at - short.sent_at),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-model-len", help=f"T5 needs this, since its default is below {LONG_PROMPT}")
    arguments = parser.parse_args()
    model = arguments.model
    flags = ["--max-model-len", arguments.max_model_len] if arguments.max_model_len else []
    report.print_setting({"Model": model})
    rounds = []
    for count in range(1, ROUNDS + 1):
        with servers.forebay(model, *flags) as server:
            stolen = psutil.cpu_times().steal
            rounds.append(figures(*play(server.endpoint)) | {"stolen_ms": 1000 * (psutil.cpu_times().steal - stolen)})
        report.progress(f"Round {count} of {ROUNDS}:", rounds[-1])

    rows = []
    met = True
    for key, title, target in ROWS:
        values = [results[key] for results in rounds]
        worst = max(values)
        each = ", ".join(map(report.number, values))
        rows.append([title, each, report.number(worst), *(target.cells(worst) if target else ["", ""])])
        met &= target is None or target.met(worst)
    report.print_table(["Figure", "Rounds", "Worst", "Target", "Result"], rows)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
