"""One rank's kept pages of one pool: an index, and whatever a subclass does to keep their bytes."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from itertools import chain

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64

from ..device.memory import mappable_memory, use_huge_pages
from ..kernels.kv_pool import KVPool

_ROW = np.dtype(
    [
        ("serial", "i8"),  # 0 in an empty slot
        ("page", "i8"),
        ("num_tokens", "i8"),
        ("digest", "V32"),
        ("checksum", "u8"),
        ("last_used", "i8"),
    ]
)
_SCRIBBLED_BYTE = 0x41  # makes ordinary, finite numbers in every dtype, so only a checksum can tell


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """The claim that a page's first `num_tokens` have the keys and values of the prefix with this digest."""

    slot: int  # its row of the index
    serial: int  # never repeats, so it tells whether all ranks have kept the same computation
    page: int
    num_tokens: int
    digest: bytes


class Verdict(IntEnum):
    """In this order, the least among the ranks holds for all."""

    DAMAGED = 0
    MISSING = 1  # the rank died before it had kept the page
    INTACT = 2


class Store(ABC):
    is_in_place = False  # if so, the engine computes in the kept memory

    def __init__(self, pools: list[KVPool], num_slots: int) -> None:
        """`pools` share their page numbers, as a model's and its draft model's do."""
        self.num_slots = num_slots
        self.page_size = pools[0].page_size
        self.page_bytes = sum(pool.storage[0].nbytes for pool in pools)
        self._pools = pools
        # An engine that has fallen back to another attention back end must not read these pages as its own.
        self._layout = repr(
            [(pool.keys[0].stride(), pool.storage.dtype) for pool in pools if pool.keys]
        ).encode()
        self._index_memory = host_rows(num_slots, _ROW.itemsize)
        self.index = self._index_memory.numpy().view(_ROW)[:, 0]

    @property
    def regions(self) -> list[Tensor]:
        """The memory that outlives the engine, once `KeptMemory` has mapped its file there."""
        return [self._index_memory, *self._page_regions]

    def prepare(self, rows: list[int]) -> None:
        """Before these rows of the kept memory are first written."""
        for region in self._page_regions:
            use_huge_pages(region, rows)

    @abstractmethod
    def save(self, entries: list[Entry]) -> None:
        """The step that computed these pages has been launched, and their tokens are not written again."""

    def drop(self, slot: int) -> None:
        """This must come before the slot's page is written again."""
        self.index["serial"][slot] = 0

    def load(self, entries: list[Entry]) -> list[Verdict]:
        """Check an earlier engine's pages, and make those that are intact ready for use."""
        share = -(-len(entries) // torch.get_num_threads())
        shares = [entries[start : start + share] for start in range(0, len(entries), share)]
        if len(shares) == 1:
            return self._check_all(entries)
        with ThreadPoolExecutor(len(shares), "checksum") as threads:
            return list(chain.from_iterable(threads.map(self._check_all, shares)))

    def scribble(self, slot: int, page: int) -> None:
        """For fault injection."""
        data = self._kept_bytes(slot, page)[0]
        data[: len(data) // 2] = _SCRIBBLED_BYTE

    def _check_all(self, entries: list[Entry]) -> list[Verdict]:
        return [self._check(entry) for entry in entries]

    def _check(self, entry: Entry) -> Verdict:
        row = self.index[entry.slot]
        if row["serial"] != entry.serial:
            return Verdict.MISSING
        return Verdict.INTACT if row["checksum"] == self._checksum(entry) else Verdict.DAMAGED

    def _checksum(self, entry: Entry) -> int:
        checksum = xxh3_64(self._layout + entry.digest, seed=entry.num_tokens)
        for part in self._kept_bytes(entry.slot, entry.page):
            checksum.update(part.data)
        return checksum.intdigest()

    def _enter(self, entry: Entry, checksum: int) -> None:
        # The serial comes last, so a kill between these lines leaves an empty slot and not a damaged one.
        row = self.index[entry.slot]
        row["serial"] = 0
        row["page"], row["num_tokens"], row["checksum"] = entry.page, entry.num_tokens, checksum
        row["digest"] = entry.digest
        row["serial"] = entry.serial

    @property
    @abstractmethod
    def _page_regions(self) -> list[Tensor]: ...

    @abstractmethod
    def _kept_bytes(self, slot: int, page: int) -> list[NDArray[np.uint8]]:
        """One array for each pool."""


def host_rows(num_rows: int, row_bytes: int) -> Tensor:
    return mappable_memory(num_rows, row_bytes, torch.uint8, torch.device("cpu"))
