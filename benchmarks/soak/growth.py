"""What the server's processes hold between rounds, and whether it grows."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.report import number

ALL = "All, with those that are reloaded"


class Holdings(NamedTuple):
    mib: float
    """Resident, but for mapped files, which the system drops when it needs to."""
    threads: float
    descriptors: float


LEEWAY = Holdings(8, 2, 1)
"""For each process. Pools of threads come and go, and a heap's holes differ from one rest to the next."""
Reading = dict[str, Holdings]


def name_processes(front: psutil.Process) -> dict[str, psutil.Process]:
    """Those that must last. A command is `python … -m MODULE …`."""
    children = sorted(front.children(recursive=True), key=lambda child: child.pid)
    modules = (command[command.index("-m") + 1].rpartition(".")[2] for command in map(psutil.Process.cmdline, children))
    return {"front": front} | {f"{name} {child.pid}": child for name, child in zip(modules, children, strict=True)}


def read(lasting: dict[str, psutil.Process]) -> Reading:
    def holdings(process: psutil.Process) -> Holdings:
        with Path(f"/proc/{process.pid}/status").open() as status:
            kib = sum(int(line.split()[1]) for line in status if line.startswith(("RssAnon", "RssShmem")))
        return Holdings(kib / 1024, process.num_threads(), process.num_fds())

    every = map(holdings, [lasting["front"], *lasting["front"].children(recursive=True)])
    total = Holdings(*map(sum, zip(*every, strict=True)))
    return {name: holdings(process) for name, process in lasting.items()} | {ALL: total}


def judge(readings: Sequence[Reading]) -> list[list[str]]:
    """A row for each process: the medians of the first third of the readings and of the last."""
    rows, third = [], max(1, len(readings) // 3)
    for name in readings[0]:
        early, late = (
            Holdings(*map(median, zip(*(reading[name] for reading in part), strict=True)))
            for part in (readings[:third], readings[-third:])
        )
        changes = zip(Holdings._fields, early, late, LEEWAY, strict=True)
        grown = [what for what, before, after, leeway in changes if after - before > leeway * (3 if name == ALL else 1)]
        counts = (f"{before:g} → {after:g}" for before, after in zip(early[1:], late[1:], strict=True))
        result = f"**grew: {', '.join(grown).replace('mib', 'memory')}**" if grown else "met"
        rows.append([name, f"{number(early.mib)} → {number(late.mib)}", *counts, result])
    return rows
