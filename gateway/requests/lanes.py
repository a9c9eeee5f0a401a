"""Keeps cheap checks from waiting behind costly ones.

A task's size does not tell its cost, so the cost is found out as it runs. There are three lanes, each with
its own share of the guard workers. A task starts in the first. It moves to the next when it begins an image,
a schema or the check of a reply, or when it has used up its lane's processor time. If that lane is full, the
task gives up its worker and starts again when its turn comes there.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum


class Cost(IntEnum):
    PLAIN = 0
    MODERATE = 1
    HIGH = 2


CPU_LIMIT_S = {Cost.PLAIN: 0.2, Cost.MODERATE: 0.5, Cost.HIGH: math.inf}

# Which waiting task goes next; each list is in order of arrival. The first lane takes the smallest and the
# second the newest, so that a burst of tasks that turn out to be costly cannot delay a later, cheap one.
_NEXT: dict[Cost, Callable[[list["LaneEntry"]], "LaneEntry"]] = {
    Cost.PLAIN: lambda waiting: min(waiting, key=lambda entry: entry.num_bytes),
    Cost.MODERATE: lambda waiting: waiting[-1],
    Cost.HIGH: lambda waiting: waiting[0],
}


@dataclass(eq=False)
class LaneEntry:
    """One task's place in a lane, or in the lane's queue."""

    cost: Cost
    num_bytes: int
    has_turn: asyncio.Event = field(default_factory=asyncio.Event)


class Lanes:
    def __init__(self, width: int) -> None:
        self._width = width
        self._running: dict[Cost, list[LaneEntry]] = {cost: [] for cost in Cost}
        self._waiting: dict[Cost, list[LaneEntry]] = {cost: [] for cost in Cost}  # admission bounds these

    def join(self, entry: LaneEntry) -> None:
        self._waiting[entry.cost].append(entry)
        self._fill(entry.cost)

    def leave(self, entry: LaneEntry) -> None:
        (self._running if entry.has_turn.is_set() else self._waiting)[entry.cost].remove(entry)
        entry.has_turn.clear()
        self._fill(entry.cost)

    def demote(self, entry: LaneEntry, cost: Cost) -> bool:
        """Moves it to a costlier lane, unless it is there already. Returns whether it may keep running."""
        if cost > entry.cost:
            self.leave(entry)
            entry.cost = cost
            self.join(entry)
        return entry.has_turn.is_set()

    def _fill(self, cost: Cost) -> None:
        running, waiting = self._running[cost], self._waiting[cost]
        while waiting and len(running) < self._width:
            entry = _NEXT[cost](waiting)
            waiting.remove(entry)
            running.append(entry)
            entry.has_turn.set()
