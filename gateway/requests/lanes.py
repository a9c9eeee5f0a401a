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

# Who goes next, of the tasks that wait in order of arrival. In the first two lanes a burst of tasks that
# will prove costly must not hold up a later one, so the smallest goes first there, or the newest.
_NEXT: dict[Cost, Callable[[list["LaneEntry"]], "LaneEntry"]] = {
    Cost.PLAIN: lambda waiting: min(waiting, key=lambda place: place.num_bytes),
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

    def join(self, place: LaneEntry) -> None:
        self._waiting[place.cost].append(place)
        self._fill(place.cost)

    def leave(self, place: LaneEntry) -> None:
        (self._running if place.has_turn.is_set() else self._waiting)[place.cost].remove(place)
        place.has_turn.clear()
        self._fill(place.cost)

    def demote(self, place: LaneEntry, cost: Cost) -> bool:
        """Move it on, unless it is that far already. Returns whether it may keep running."""
        if cost > place.cost:
            self.leave(place)
            place.cost = cost
            self.join(place)
        return place.has_turn.is_set()

    def _fill(self, cost: Cost) -> None:
        running, waiting = self._running[cost], self._waiting[cost]
        while waiting and len(running) < self._width:
            place = _NEXT[cost](waiting)
            waiting.remove(place)
            running.append(place)
            place.has_turn.set()
