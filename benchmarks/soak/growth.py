"""What the server's processes hold between rounds, and whether it grows."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.soak.files import ENGINES

OTHERS = "reloaded ones"
"""Together. Their memory is not judged: a new engine's pool fills anew, and each has a twin that lasts."""


class Holdings(NamedTuple):
    mib: float
    """Resident, but for mapped files, which the system drops when it needs to, and for a KV pool's pages."""
    threads: float
    descriptors: float


LEEWAY = Holdings(4, 1, 0)
"""A pool may start a thread late, and a heap's holes differ from one rest to the next."""
OWN_MIB = {"server": 16, OTHERS: math.inf}
"""Reloading a tokenizer leaves holes in the server process, which stop growing at about 25 MiB."""
SHARE = 0.02
"""Or this share of its memory."""
Reading = dict[str, Holdings]


def name_processes(server: psutil.Process) -> dict[str, psutil.Process]:
    """Returns those that must last. An engine has its model's name."""
    children = sorted(server.children(recursive=True), key=lambda child: (child.create_time(), child.pid))
    engines = [child for child in children if "forebay.engine" in child.cmdline()]
    workers = {f"worker {child.pid}": child for child in children if child not in engines}
    return {"server": server} | dict(zip(ENGINES, engines, strict=True)) | workers


def read(lasting: dict[str, psutil.Process], kv_bytes: dict[str, float]) -> Reading:
    """`kv_bytes` has the pages that each model has touched. They follow what it is lent, so they are no leak."""

    def holdings(process: psutil.Process, kv: float = 0) -> Holdings:
        with Path(f"/proc/{process.pid}/status").open() as status:
            kib = sum(int(line.split()[1]) for line in status if line.startswith(("RssAnon", "RssShmem")))
        return Holdings((kib - kv / 1024) / 1024, process.num_threads(), process.num_fds())

    others = [child for child in lasting["server"].children(recursive=True) if child not in lasting.values()]
    total = Holdings(*map(sum, zip(Holdings(0, 0, 0), *map(holdings, others), strict=True)))
    return {name: holdings(process, kv_bytes.get(name, 0)) for name, process in lasting.items()} | {OTHERS: total}


def judge(readings: Sequence[Reading]) -> list[list[str]]:
    """A row for each process, with the ranges of the first third of the readings and of the last.

    A leak moves both ends of a range. A heap that has not yet been trimmed moves one.
    """
    rows = []
    third = max(1, len(readings) // 3)
    for name in readings[0]:
        mib = max(OWN_MIB.get(name, LEEWAY.mib), SHARE * readings[0][name].mib)
        cells = []
        grown = []
        leeway = LEEWAY._replace(mib=mib)
        for place, what in enumerate(("memory", "threads", "descriptors")):
            values = [reading[name][place] for reading in readings]
            early = values[:third]
            late = values[-third:]
            cells.append(f"{_span(early)} → {_span(late)}")
            grown += [what] * (min(min(late) - min(early), max(late) - max(early)) > leeway[place])
        rows.append([name, *cells, f"**grew: {', '.join(grown)}**" if grown else "met"])
    return rows


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end(values):,.0f}" for end in (min, max)))
