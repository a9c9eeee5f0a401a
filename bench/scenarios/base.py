"""A scenario is a list of trials, and a trial is one row of a table: a server and what to measure on it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ..figures import Figures, Ratio
from ..options import SELFRIGHT, Options
from ..prompts import Prompts
from ..servers import Launch, Server

Measure = Callable[[Server, Prompts], Awaitable[Figures]]  # one round


class Trial(NamedTuple):
    group: str
    variant: str
    launch: Launch
    measure: Measure


class LocalTrial(NamedTuple):
    """A measurement that needs no server."""

    group: str
    variant: str
    measure: Callable[[], Figures]


class Scenario(NamedTuple):
    name: str
    about: str
    headline: str  # the figure that is plotted
    trials: Callable[[Options], Sequence[Trial | LocalTrial]]
    ratios: Sequence[Ratio] = ()


def if_selfright(options: Options, *trials: Trial) -> Sequence[Trial]:
    return trials if SELFRIGHT in options.servers else ()
