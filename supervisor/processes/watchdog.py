"""Tells a hung engine from a slow one.

A step's deadline scales with its planned work, by the time that steps of about its size took. Its clock does
not count time in which the engine was waiting for a core, so overload does not cause a hang fault.
"""

import contextlib
import math
from typing import NamedTuple

import psutil

_MARGIN = 8
_FIRST_FLOPS_A_SECOND = 1e10  # a pessimistic guess, until a step has been timed
_IDLE_REPORT_S = 1.0


class Activity(NamedTuple):
    cpu_s: float
    wants_cpu: bool
    is_stopped: bool


def sample_activity(pids: list[int]) -> Activity:
    cpu_s, states = 0.0, set()
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            cpu_s += sum(process.cpu_times()[:2])
            states.add(process.status())
            if psutil.LINUX:
                states.update(psutil.Process(thread.id).status() for thread in process.threads())
    return Activity(cpu_s, psutil.STATUS_RUNNING in states, psutil.STATUS_STOPPED in states)


def private_bytes(pid: int) -> int:
    """Resident memory, less mapped files and shared memory. It is 0 for a process that has ended."""
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


class Timing(NamedTuple):
    flops: float
    seconds: float


class StepTimes:
    """Estimates a step's time as a fixed cost plus a rate, from the timed steps nearest to it in size.

    One rate would not do: a decode step's time is mostly fixed, so it makes a prefill seem far too slow.
    """

    def __init__(self) -> None:
        self._timings: dict[int, Timing] = {}  # the latest for each power of two of FLOPs

    def estimate_s(self, flops: float) -> float:
        smaller = max((each for each in self._timings.values() if each.flops <= flops), default=None)
        larger = min((each for each in self._timings.values() if each.flops > flops), default=None)
        if smaller and larger:
            rate = (larger.seconds - smaller.seconds) / (larger.flops - smaller.flops)
            return smaller.seconds + rate * (flops - smaller.flops)
        if smaller:
            # Not along the last slope: that is flat while memory is the limit, and rises once arithmetic is.
            return smaller.seconds * flops / smaller.flops
        return larger.seconds if larger else flops / _FIRST_FLOPS_A_SECOND

    def record(self, flops: float, seconds: float) -> None:
        if self._timings:
            # A step seems quick if it failed early or was reported late, so one at most halves the estimate.
            seconds = max(seconds, self.estimate_s(flops) / 2)
        self._timings[math.floor(math.log2(flops))] = Timing(flops, seconds)


class Watchdog:
    """One serves all of a replica's engines, so that the step times survive a restart."""

    def __init__(self, floor_s: float) -> None:
        self.tick_s = min(0.25, floor_s / 4)
        self.allowance_s = floor_s
        self._floor_s = floor_s
        self._times = StepTimes()
        self._step_flops = 0.0
        self._began_at = 0.0
        self._charged_s = 0.0
        self._last: tuple[float, Activity] | None = None

    def expect_start(self, allowance_s: float, now: float) -> None:
        self._begin(self._floor_s + allowance_s, 0, now)

    def expect_step(self, flops: float | None, now: float) -> None:
        """The last step is done, and one of this size begins; None means that the engine is idle."""
        if self._step_flops:
            self._times.record(self._step_flops, now - self._began_at)
        if flops is None:
            self._begin(self._floor_s + _IDLE_REPORT_S, 0, now)
        else:
            self._begin(max(self._floor_s, _MARGIN * self._times.estimate_s(flops)), flops, now)

    def is_check_due(self, now: float) -> bool:
        return now - self._began_at >= self.tick_s

    def is_hung(self, activity: Activity, now: float) -> bool:
        (then, before), self._last = self._last or (now - self.tick_s, activity), (now, activity)
        # If this process was held up itself, it knows nothing of the time between.
        elapsed_s = min(now - then, 2 * self.tick_s)
        is_starvable = activity.wants_cpu and not activity.is_stopped
        self._charged_s += min(elapsed_s, activity.cpu_s - before.cpu_s) if is_starvable else elapsed_s
        if self._charged_s <= (self._floor_s if activity.is_stopped else self.allowance_s):
            return False
        if is_starvable and self._step_flops:
            # It was computing, so the estimate may be wrong: be more patient with such a step next time.
            self._times.record(self._step_flops, 2 * self._times.estimate_s(self._step_flops))
        return True

    def _begin(self, allowance_s: float, flops: float, now: float) -> None:
        self.allowance_s, self._step_flops, self._began_at = allowance_s, flops, now
        self._charged_s, self._last = 0.0, None
