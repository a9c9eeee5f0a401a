"""The cores and memory that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cores(root: Path = _CGROUP_ROOT) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Physical cores only: hyperthreads share a core's arithmetic units.
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for group in _groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(math.floor(quota[0] / quota[1]))
    return max(1, min(limits))


def usable_memory_bytes(root: Path = _CGROUP_ROOT) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version's layout."""
    yield from (root, root / controller)
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / controllers / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
