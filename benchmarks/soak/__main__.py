"""Every protocol at once, with clients that leave, bad input, bursts and reloads. It needs the test extra.

The exit status is 1 on any error of the server's but a refusal under overload, on a hang, or if a process grows.
"""

import argparse
import asyncio
import random
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks import report, servers
from benchmarks.soak import growth
from benchmarks.soak.client import Fault, Refused, SoakClient, check, open_channel, open_client
from benchmarks.soak.files import LOADED, SPARE, Files, write_files
from benchmarks.soak.model_visits import ModelVisits
from benchmarks.soak.repository_visits import RepositoryVisits
from benchmarks.soak.visitor import Visit
from benchmarks.soak.visits import Visits
from forebay.bench import local

CLIENTS = 16
LEAVING = 0.15
"""That share of visits has a client that waits for a moment at most."""
ROUND_SECONDS = 20
HANG_SECONDS = 60
WARM_UP = 0.25
OUTCOMES = RIGHT, LEFT, REFUSED, FAULTS = "Right", "Left", "Refused", "Faults"
CACHES = "kv", "adapters", "grammars", "stored", "connections"
"""The accounts that an idle server still uses. Asking takes a connection."""


class Soak:
    def __init__(self, server: local.LocalServer, files: Files) -> None:
        self._server = server
        self._models = models = ModelVisits()
        visits = Visits(files, models.bodies)
        self._requests = [*visits.requests, *models.requests, *RepositoryVisits().requests]
        self._pauses = {visits.adapter_change: 0.3, visits.model_reload: 1, models.model_on_demand: 7, visits.burst: 10}
        self._chance = random.Random(1)
        self._lasting = growth.name_processes(psutil.Process(server.pid))
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.faults = Counter[str]()
        self.readings = list[growth.Reading]()

    async def run(self, seconds: float) -> None:
        """In rounds. After each the server comes to rest, so that what it holds is what it has kept."""
        [address] = re.findall(r"Serving gRPC on (\S+)", self._server.log.read_text())
        async with open_channel(address) as lasting:
            async with open_client(self._server.port, lasting) as client:
                for name in LOADED:
                    await client.post(f"/v2/repository/models/{SPARE}{name}/load", {})
                await self._models.fill_caches(client)
            began = time.monotonic()
            while (elapsed := time.monotonic() - began) < seconds:
                async with (
                    open_channel(address) as brief,
                    open_client(self._server.port, self._chance.choice([lasting, brief])) as client,
                ):
                    await self._round(client, time.monotonic() + ROUND_SECONDS)
                async with open_client(self._server.port, lasting) as client:
                    await _rest(client)
                    kv_bytes = await _kv_bytes(client)
                if gone := [name for name, process in self._lasting.items() if not process.is_running()]:
                    raise Fault(f"{', '.join(gone)} ended")
                reading = growth.read(self._lasting, kv_bytes)
                self.readings += [reading] * (elapsed >= WARM_UP * seconds)
                shown = (
                    f"{name[:6]} {held.mib:.0f}/{held.threads}/{held.descriptors}" for name, held in reading.items()
                )
                report.progress(f"{time.monotonic() - began:.0f} s, MiB/threads/descriptors: {', '.join(shown)}")
            async with open_client(self._server.port, lasting) as client:
                [statistics] = (await client.http.get("/v2/models/negate/stats")).json()["model_stats"]
                check(statistics["inference_stats"]["cache_hit"]["count"], "the response cache had no hit")

    async def _round(self, client: SoakClient, end: float) -> None:
        async def send_requests() -> None:
            while time.monotonic() < end:
                patience = self._chance.expovariate(10) if self._chance.random() < LEAVING else None
                await self._attempt(self._chance.choice(self._requests), client, patience)

        async def now_and_then(visit: Visit, pause: float) -> None:
            while time.monotonic() + pause < end:
                await asyncio.sleep(pause)
                await self._attempt(visit, client, None)

        others = (now_and_then(visit, pause) for visit, pause in self._pauses.items())
        await asyncio.gather(*others, *(send_requests() for _ in range(CLIENTS)))

    async def _attempt(self, visit: Visit, client: SoakClient, patience: float | None) -> None:
        name = visit.__name__
        outcome = RIGHT
        try:
            async with asyncio.timeout(patience or HANG_SECONDS):
                await visit(client)
        except Refused:
            outcome = REFUSED
        except Exception as error:
            late = isinstance(error, TimeoutError)
            outcome = LEFT if late and patience else FAULTS
            if outcome == FAULTS:
                self.note(f"{name}: " + (f"no answer in {HANG_SECONDS} s" if late else repr(error)[:300]))
        self.counts[name][outcome] += 1

    def note(self, fault: str) -> None:
        if fault not in self.faults:
            report.progress(fault)
        self.faults[fault] += 1


async def _metrics(client: SoakClient) -> list[Sample]:
    families = text_string_to_metric_families((await client.http.get("/metrics")).text)
    return [sample for family in families for sample in family.samples]


async def _kv_bytes(client: SoakClient) -> dict[str, float]:
    used = (sample for sample in await _metrics(client) if sample.name.endswith("memory_used_bytes"))
    return {sample.labels["model_name"]: sample.value for sample in used if sample.labels["account"] == "kv"}


async def _rest(client: SoakClient) -> None:
    """Until nothing is charged, running, open or being unloaded."""
    watched = "memory_used_bytes", "memory_waiting", "pinned_bytes", "_running", "requests_waiting", "_in_flight"
    busy = ["no answer"]
    try:
        async with asyncio.timeout(HANG_SECONDS):
            while busy:
                await asyncio.sleep(1)
                used = [sample for sample in await _metrics(client) if sample.value]
                busy = [
                    f"{sample.name} {sample.labels}"
                    for sample in used
                    if (sample.name.endswith(watched) and sample.labels.get("account") not in CACHES)
                    or (sample.name.endswith("repository_bytes") and sample.labels["account"] in ("inputs", "tensors"))
                ]
                index = await client.post("/v2/repository/index", {})
                busy += [f"{row['name']} is unloading" for row in index if row.get("state") == "UNLOADING"]
                if (await client.http.get("/v2/models/total/limits")).json()["load"]["sequences"]:
                    busy.append("abandoned sequences")
    except TimeoutError:
        raise Fault(f"the server did not come to rest: {', '.join(busy)}") from None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="the first quarter is the warm-up")
    if not (minutes := parser.parse_args().minutes) >= 6:
        parser.error("--minutes must be at least 6, so that each third after the warm-up has three readings.")
    report.print_setting({"Models": "thin and random", "Minutes": f"{minutes:g}"})
    with tempfile.TemporaryDirectory() as scratch:
        files = write_files(Path(scratch))
        with local.serve([*servers.FOREBAY, servers.ON_CPU, *files.flags]) as server:
            soak = Soak(server, files)
            try:
                asyncio.run(soak.run(60 * minutes))
            except Exception as error:
                soak.note(f"It could not go on: {error!r}")
            if (start := (log := server.log.read_text(errors="replace")).find("Traceback")) >= 0:
                soak.note("a traceback in the log")
                print(log[max(0, start - 500) : start + 5000], file=sys.stderr)

    rows = []
    for name, counts in sorted(soak.counts.items()):
        result = "**failed**" if counts[FAULTS] else "met" if counts[RIGHT] or name == "burst" else "**never answered**"
        rows.append([name.replace("_", " "), *(f"{counts[outcome]:,}" for outcome in OUTCOMES), result])
    report.print_table(["Visit", *OUTCOMES, "Result"], rows)
    processes = growth.judge(soak.readings) if soak.readings else []
    report.print_table(["Process", "Memory, MiB", "Threads", "Descriptors", "Result"], processes)
    if soak.faults:
        report.print_table(["Fault", "Times"], [[fault, str(times)] for fault, times in soak.faults.most_common(20)])
    return int(bool(soak.faults) or any(row[-1] != "met" for row in rows + processes))


if __name__ == "__main__":
    raise SystemExit(main())
