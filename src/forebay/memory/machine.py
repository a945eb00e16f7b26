"""The cores and memory that this process may use: its affinity, and the tightest limit of any cgroup above it."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(max(1, quota // period))  # Rounding up would get every thread throttled at once.
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    limits = [n for group in _groups(root, "memory") for n in _numbers(group, "memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def free_memory(root: Path = Path("/")) -> int:
    """What can be had without swapping. Cached files count as free, since the system gives them up."""
    free = [usable_memory(root), *(kib << 10 for kib in _entries(root / "proc/meminfo", "MemAvailable:"))]
    for group in _groups(root, "memory"):
        match _numbers(group, "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"):
            case [limit, used]:
                stat = group / "memory.stat"
                files = _entries(stat, "total_active_file", "total_inactive_file")  # Version 1 counts children apart.
                free.append(limit - used + sum(files or _entries(stat, "active_file", "inactive_file")))
    return max(0, min(free))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup and its ancestors, in version 1 or 2. In a container, only the topmost may exist."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / path for path in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in whichever files exist. "max" and -1 mean no limit, and are left out."""
    files = (group / name for name in names)
    return [int(word) for file in files if file.exists() for word in file.read_text().split() if word.isdigit()]


def _entries(file: Path, *names: str) -> list[int]:
    lines = map(str.split, file.read_text().splitlines() if file.exists() else ())
    return [int(words[1]) for words in lines if words[0] in names]
