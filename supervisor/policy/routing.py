"""Which replica gets a request: the least loaded, unless another already has its prefix or image. No I/O."""

from collections import OrderedDict

from .lifecycle import Replica

_REMEMBERED_PREFIXES = 4096


class Router:
    def __init__(self) -> None:
        self._replica_of: OrderedDict[int, Replica] = OrderedDict()

    def choose(self, candidates: list[Replica], affinity: int | None) -> Replica:
        if len(candidates) == 1 and affinity is None:
            return candidates[0]
        chosen = min(candidates, key=_load)
        if affinity is not None:
            known = self._replica_of.pop(affinity, None)
            # A prefix that everybody shares must not pile them all on one replica.
            if known is not None and known in candidates and _load(known) <= 2 * _load(chosen) + 1:
                chosen = known
            self._replica_of[affinity] = chosen
            if len(self._replica_of) > _REMEMBERED_PREFIXES:
                self._replica_of.popitem(last=False)
        return chosen


def _load(replica: Replica) -> int:
    return sum(replica.loads.values())
