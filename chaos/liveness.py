"""The liveness checkers: poison requests are quarantined soon, and other requests keep moving.

They count restarts and samples, never seconds, so a slow machine cannot make them fail.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise

from .history import Attempt, Blow, History

_RESTARTS_BEYOND_HALVING = 3
_EXTRA_RESTARTS = 9  # quarantine needs more faults if the request has output, or after unexplained ones
_MOST_IDLE_SAMPLES = 40


def poison_is_convicted_soon(history: History) -> Iterator[str]:
    most = _restarts_to_isolate(history) + _EXTRA_RESTARTS
    for operation in _poisonings(history):
        if operation.num_restarts > most:
            cost = f"cost {operation.num_restarts} restarts"
            yield f"{operation.name}, at {operation.at} s, {cost}; the limit is {most}"


def harmless_callers_make_progress(history: History) -> Iterator[str]:
    harmless = [(name, attempt) for name, attempt in history.named_attempts() if attempt.purpose == "load"]
    yield from _kept_waiting_by_poison(history, harmless)
    yield from _kept_waiting_for_nothing(history, harmless)


def _kept_waiting_by_poison(history: History, harmless: list[tuple[str, Attempt]]) -> Iterator[str]:
    """A stream may wait while the poison request is being isolated, but no longer."""
    most = _restarts_to_isolate(history)
    for operation in _poisonings(history):
        for name, attempt in harmless:
            if (
                attempt.manner == "whole"
                or attempt.ended_at < operation.at
                or attempt.began_at > operation.ended_at
            ):
                continue
            for start, stop in _silences(attempt):
                count = _restarts_between(history, max(start, operation.at), min(stop, operation.ended_at))
                if count > most:
                    yield f"{name} heard nothing through {count} restarts; the limit is {most}"


def _kept_waiting_for_nothing(history: History, harmless: list[tuple[str, Attempt]]) -> Iterator[str]:
    """The engines are ready and no process has work to do, and yet a caller receives nothing."""
    hangs = [
        operation for operation in history.blows if "hang" in operation.causes
    ]  # a hung engine can look idle
    samples = [
        (
            sample.at,
            sample.is_idle
            and not any(operation.at <= sample.at <= operation.ended_at for operation in hangs),
        )
        for sample in history.samples
    ]
    for is_idle, stretch in groupby(samples, key=lambda sample: sample[1]):
        times = [at for at, _ in stretch]
        for name, attempt in harmless if is_idle and len(times) > _MOST_IDLE_SAMPLES else ():
            for start, stop in _silences(attempt):
                if (count := sum(start < at < stop for at in times)) > _MOST_IDLE_SAMPLES:
                    yield f"{name} heard nothing through {count} samples in which the server was idle"


def _restarts_to_isolate(history: History) -> int:
    """Twice what bisecting the suspects takes, since they take turns with new requests."""
    num_users = 1 + max(
        (attempt.lane for attempt in history.attempts if attempt.purpose == "load"), default=0
    )
    return 2 * (math.ceil(math.log2(num_users + 1)) + _RESTARTS_BEYOND_HALVING)


def _poisonings(history: History) -> list[Blow]:
    times = [attempt.began_at for attempt in history.attempts if attempt.purpose == "poison"]
    return [
        operation
        for operation in history.blows
        if any(operation.at <= at < operation.ended_at for at in times)
    ]


def _silences(attempt: Attempt) -> Iterator[tuple[float, float]]:
    return pairwise([attempt.began_at, *attempt.heard_at, attempt.ended_at])


def _restarts_between(history: History, start: float, stop: float) -> int:
    """A lower bound. The first sample is left out, since it may have been read before `start`."""
    inside = [sample for sample in history.samples if start < sample.at < stop][1:]
    counts = [sample.num_restarts for sample in inside if sample.num_restarts]  # 0 if /status gave no answer
    return counts[-1] - counts[0] if counts else 0
