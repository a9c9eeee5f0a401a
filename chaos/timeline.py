"""A history as one self-contained page: a lane for each user, with the faults across them."""

import statistics
from importlib.resources import files
from itertools import pairwise

import jinja2

from .checkers import Results
from .history import Attempt, History
from .pauses import pause_s

_SHORTEST_PAUSE_S = 0.02
_GAPS_IN_A_PAUSE = 5


def render(history: History, results: Results) -> str:
    template = files(__package__).joinpath("timeline.html").read_text("utf-8")
    start_s = history.ready_at or 0.0
    ends = [attempt.ended_at for attempt in history.attempts] + [sample.at for sample in history.samples]
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True)
        .from_string(template)
        .render(
            history=history,
            results=results,
            start_s=start_s,
            end_s=max(ends, default=start_s),
            num_lanes=max((attempt.lane for attempt in history.attempts), default=0) + 1,
            pauses=_pauses,
            pause_s=pause_s,
            recomputations=_recomputations(history),
        )
    )


def _recomputations(history: History) -> list[tuple[float, float, int]]:
    """The tokens that were computed again between two samples, wherever there were any."""
    return [
        (before.at, after.at, after.num_recomputed - before.num_recomputed)
        for before, after in pairwise(history.samples)
        if after.num_recomputed > before.num_recomputed
    ]


def _pauses(attempt: Attempt) -> list[tuple[float, float]]:
    """The silences that are long beside the stream's own ordinary gap."""
    gaps = list(pairwise(attempt.heard_at))
    ordinary_s = statistics.median_low([stop - start for start, stop in gaps] or [0.0])
    shortest_s = max(_SHORTEST_PAUSE_S, _GAPS_IN_A_PAUSE * ordinary_s)
    return [(start, stop) for start, stop in gaps if stop - start > shortest_s]
