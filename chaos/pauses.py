"""What a crash costs a stream, as the drills measure it.

The first three checkers count tokens, pages and processes, so a slow machine cannot make them fail.
"""

import statistics
from collections.abc import Iterator
from itertools import pairwise

from ..contract.faults import FaultKind
from .history import Drill, History


def a_crash_recomputes_at_most_a_page(history: History) -> Iterator[str]:
    for drill in _clean_drills(history):
        if (
            drill.page_tokens
            and drill.kind != FaultKind.SCRIBBLE
            and drill.num_recomputed > drill.page_tokens
        ):
            yield f"{_name(drill)} cost {drill.num_recomputed} tokens; a page has {drill.page_tokens}"


def only_scribbled_pages_are_damaged(history: History) -> Iterator[str]:
    """And each scribble is found, if the prompt is long enough to have a kept page."""
    for drill in _clean_drills(history):
        usage = history.attempts[drill.attempt].usage
        if drill.kind != FaultKind.SCRIBBLE and drill.num_damaged_pages:
            yield f"{_name(drill)} left {drill.num_damaged_pages} damaged pages"
        has_kept_page = usage is not None and 0 < drill.page_tokens < usage[0]
        if drill.kind == FaultKind.SCRIBBLE and has_kept_page and not drill.num_damaged_pages:
            yield f"after {_name(drill)}, no page was found damaged"


def the_standby_takes_over(history: History) -> Iterator[str]:
    for drill in _clean_drills(history):
        if drill.standby_pids and drill.next_pids != drill.standby_pids:
            yield f"after {_name(drill)} the engine was {drill.next_pids} and not {drill.standby_pids}"


def pauses_are_short(history: History) -> Iterator[str]:
    """Only against a limit that the run was given, since any figure depends on the machine."""
    for drill in _plain_crashes(history) if history.max_pause_s else ():
        if (seconds := pause_s(history, drill)) > history.max_pause_s:
            yield f"{_name(drill)} made a pause of {seconds:.3f} s; the limit is {history.max_pause_s:g}"


def pause_s(history: History, drill: Drill) -> float:
    heard_at = history.attempts[drill.attempt].heard_at
    return max((later - earlier for earlier, later in pairwise(heard_at)), default=0.0)


def summary(history: History) -> str | None:
    if not (drills := _plain_crashes(history)):
        return None
    pause_ms = 1000 * statistics.median(pause_s(history, drill) for drill in drills)
    num_recomputed = max(drill.num_recomputed for drill in drills)
    return f"a crash under a long prompt costs {pause_ms:.0f} ms and at most {num_recomputed} tokens"


def _clean_drills(history: History) -> list[Drill]:
    """A drill shows nothing if its fault was armed on another replica, or a second one came."""
    return [drill for drill in history.drills if drill.num_faults == 1]


def _plain_crashes(history: History) -> list[Drill]:
    return [drill for drill in _clean_drills(history) if drill.kind != FaultKind.SCRIBBLE]


def _name(drill: Drill) -> str:
    return f"the {drill.kind} at {drill.at} s"
