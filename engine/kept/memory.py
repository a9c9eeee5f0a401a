"""One rank's file of kept pages. Whatever rank 0 does with its own, it has the other ranks do with theirs."""

import fcntl
import os

import msgspec

from ..device.memory import aligned, map_file_over
from ..device.ranks import Ranks
from ..kernels.kv_pool import NULL_PAGE, KVPool
from .host_copy import HostCopyStore
from .in_place import InPlaceStore
from .store import Entry, Store, Verdict


class _Attach(msgspec.Struct, array_like=True, tag=True):
    pass


class _Prepare(msgspec.Struct, array_like=True, tag=True):
    store: int
    pages: list[int]


class _Save(msgspec.Struct, array_like=True, tag=True):
    store: int
    entries: list[Entry]


class _Load(msgspec.Struct, array_like=True, tag=True):
    store: int
    entries: list[Entry]


_Order = _Attach | _Prepare | _Save | _Load


class KeptMemory:
    def __init__(
        self, path: str, groups: list[list[KVPool]], copy_bytes: int | None, ranks: Ranks | None = None
    ) -> None:
        """Each group of pools that share their page numbers gets a store. Nothing is shared before `attach`.

        With `copy_bytes`, the stores are copies of so many bytes in all.
        """
        self._path, self._ranks = path, ranks
        self._pools = [pool for group in groups for pool in group]
        self._is_attached = False
        self.stores = [self._new_store(group, copy_bytes) for group in groups]

    def attach(self) -> None:
        if not self._is_attached:
            self._lead(_Attach())

    def prepare(self, store: int, pages: list[int]) -> None:
        self._lead(_Prepare(store, pages))

    def save(self, store: int, entries: list[Entry]) -> None:
        self._lead(_Save(store, entries))

    def load(self, store: int, entries: list[Entry]) -> list[Verdict]:
        """A page is intact only if it is so on every rank."""
        return self._lead(_Load(store, entries))

    def follow(self, message: bytes) -> None:
        """On the other ranks, for each message from rank 0."""
        self._carry_out(msgspec.msgpack.decode(message, type=_Order))

    def _new_store(self, pools: list[KVPool], copy_bytes: int | None) -> Store:
        if copy_bytes is None:
            return InPlaceStore(pools)
        num_pages, cache_bytes = pools[0].num_pages, sum(pool.storage.nbytes for pool in self._pools)
        num_slots = min(num_pages, num_pages * copy_bytes // cache_bytes)
        return HostCopyStore(pools, self._ranks.minimum(num_slots) if self._ranks else num_slots)

    def _lead(self, order: _Order) -> list[Verdict]:
        if self._ranks is None:
            return self._carry_out(order)
        with self._ranks.together(msgspec.msgpack.encode(order)):
            return self._carry_out(order)

    def _carry_out(self, order: _Order) -> list[Verdict]:
        match order:
            case _Attach():
                self._map_file()
            case _Prepare(store, pages):
                self.stores[store].prepare(pages)
            case _Save(store, entries):
                self.stores[store].save(entries)
            case _Load(store, entries):
                verdicts = self.stores[store].load(entries)
                return list(map(Verdict, self._ranks.minima(verdicts))) if self._ranks else verdicts
        return []

    def _map_file(self) -> None:
        regions = [region for store in self.stores for region in store.regions if region.nbytes]
        offsets, size = [], 0
        for region in regions:
            offsets.append(aligned(size, region.nbytes))
            size = offsets[-1] + region.nbytes
        with open(self._path, "r+b") as file:
            # The mappings hold this lock until the process ends, so two engines never write at once.
            fcntl.flock(file, fcntl.LOCK_EX)
            os.ftruncate(file.fileno(), size)
            for region, offset in zip(regions, offsets, strict=True):
                map_file_over(region, file.fileno(), offset)
        for pool in self._pools:
            pool.clear([NULL_PAGE])
        self._is_attached = True
