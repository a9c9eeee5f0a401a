"""Which replica gets a request: the least loaded, unless another already has its prefix or image."""

from cachetools import LRUCache

from .lifecycle import Replica

_REMEMBERED_PREFIXES = 4096


class Router:
    def __init__(self) -> None:
        self._replica_by_affinity: LRUCache[int, Replica] = LRUCache(_REMEMBERED_PREFIXES)

    def choose(self, candidates: list[Replica], affinity: int | None) -> Replica:
        if len(candidates) == 1 and affinity is None:
            return candidates[0]
        chosen = min(candidates, key=_load)
        if affinity is not None:
            known = self._replica_by_affinity.get(affinity)
            # The bound on load keeps a prefix that all requests share from piling them on one replica.
            if known is not None and known in candidates and _load(known) <= 2 * _load(chosen) + 1:
                chosen = known
            self._replica_by_affinity[affinity] = chosen
        return chosen


def _load(replica: Replica) -> int:
    return sum(replica.requests.values())
