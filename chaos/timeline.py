"""A history as one self-contained page: a lane for each user, with the faults across them."""

from importlib.resources import files
from itertools import pairwise

import jinja2

from .checkers import Results
from .history import Attempt, History

_PAUSE_S = 0.15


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
        )
    )


def _pauses(attempt: Attempt) -> list[tuple[float, float]]:
    return [(start, stop) for start, stop in pairwise(attempt.heard_at) if stop - start > _PAUSE_S]
