"""The engine's threads and heap on a CPU.

OpenMP threads wait for each other hundreds of times a step. If another program holds the core of just
one of them, each wait lasts a time slice and the step takes ten times as long. One thread fewer is far
quicker, so the count follows the cores that others leave free.
"""

import ctypes
import os
import platform
import time
from typing import NamedTuple

import psutil
import torch

from ...contract.resources import usable_cores

_WINDOW_S = 0.4  # long enough, given that the kernel counts CPU time in hundredths of a second
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class CpuUsage(NamedTuple):
    at_s: float
    others_s: float  # CPU time that other processes have used on this process's cores
    num_cores: int


def take_cores(slot: int, num_slots: int, *, pins: bool) -> int:
    """How many threads this process may have, as one of `num_slots` that share the machine."""
    num_threads = max(1, usable_cores() // num_slots)
    cores = _own_cores()
    if pins and 1 < num_slots <= len(cores) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores[slot * len(cores) // num_slots : (slot + 1) * len(cores) // num_slots])
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdigit() else num_threads


def keep_freed_memory() -> None:
    """Left to itself, glibc unmaps a step's tensors, and the next step pays a fault for each page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def return_freed_memory() -> None:
    """After work that will not recur, such as loading and checking the weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Threads:
    def __init__(self) -> None:
        self._most = 0
        self._count_before_sparing: int | None = None
        self._since: CpuUsage | None = None

    def spare_core(self, *, is_spared: bool) -> None:
        """For a standby's start, which would be over before `adapt` had noticed it."""
        count = self._count_before_sparing or torch.get_num_threads()
        self._most = self._most or count
        self._count_before_sparing = count if is_spared else None
        self._since = None
        torch.set_num_threads(max(1, count - is_spared))

    def adapt(self, *, is_busy: bool) -> None:
        """Call before each step. Other programs' CPU use counts only while the engine is busy."""
        # Not in the constructor, which a standby runs while it keeps to one thread.
        self._most = self._most or torch.get_num_threads()
        before = self._since
        if not is_busy or self._most == 1 or self._count_before_sparing:
            self._since = None
        elif before is None:
            self._since = _measure_usage()
        elif time.monotonic() - before.at_s >= _WINDOW_S:
            now = self._since = _measure_usage()
            num_free = now.num_cores - (now.others_s - before.others_s) / (now.at_s - before.at_s)
            count = min(self._most, max(1, round(num_free)))
            if count != torch.get_num_threads():
                torch.set_num_threads(count)


def _measure_usage() -> CpuUsage:
    cores, times = _own_cores(), psutil.cpu_times(percpu=True)
    # A niced program counts too: it gives way only within its own control group.
    busy_s = sum(each.user + each.nice + each.system for core, each in enumerate(times) if core in cores)
    return CpuUsage(time.monotonic(), busy_s - time.process_time(), len(cores))


def _own_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
