"""Decides, on rank 0, which of a pool's pages are kept and in which slots, and checks an earlier engine's."""

import time

import numpy as np

from ..scheduling.pages import OnChecked, PageKeeper
from .memory import KeptMemory
from .store import Entry, Verdict

_IN_USE = np.iinfo(np.int64).max  # as `last_used`
_BYTES_PREPARED_AHEAD = 14 * 2**20  # several huge pages, so that threads can share the work
_BYTES_BETWEEN_REPORTS = 128 * 2**20  # work on a long context must not look like a hang


class Keeper(PageKeeper):
    _on_checked: OnChecked  # from `inherit` on

    def __init__(self, memory: KeptMemory, store: int) -> None:
        self._memory, self._number = memory, store
        self._store = memory.stores[store]
        self._index = self._store.index
        self.keeps_parts = self._store.is_in_place
        self._pages_between_reports = max(1, _BYTES_BETWEEN_REPORTS // self._store.page_bytes)
        self._first_unused_page = 0
        self._slot_of: dict[int, int] = {}  # by page
        self._page_in: dict[int, int] = {}  # by slot
        self._free_slots: list[int] = []
        self._unsaved: dict[int, Entry] = {}  # by page
        self._clock = 0

    def inherit(self, pages: range, on_checked: OnChecked) -> dict[int, bytes]:
        self._on_checked = on_checked
        self._memory.attach()
        index = self._index
        # The index may hold any bytes at all. These fields are used before the checksum is.
        is_usable = (index["serial"] != 0) & (index["page"] >= pages.start) & (index["page"] < pages.stop)
        is_usable &= (index["num_tokens"] > 0) & (index["num_tokens"] <= self._store.page_size)
        slots = np.flatnonzero(is_usable)
        slots = slots[np.unique(index["page"][slots], return_index=True)[1]]
        # Pages that were in use come last, so that one replay does not evict those of the next.
        slots = slots[np.lexsort((-index["serial"][slots], index["last_used"][slots]))]
        is_free = np.ones(len(index), bool)
        is_free[slots] = False
        index["serial"][is_free & (index["serial"] != 0)] = 0
        self._free_slots = np.flatnonzero(is_free)[::-1].tolist()
        self._page_in = dict(zip(slots.tolist(), index["page"][slots].tolist(), strict=True))
        self._slot_of = {page: slot for slot, page in self._page_in.items()}
        self.release(list(self._slot_of))
        return dict(zip(self._slot_of, index["digest"][slots].tolist(), strict=True))

    def check(self, digests: dict[int, bytes]) -> set[int]:
        entries = [self._claim(page, digest) for page, digest in digests.items() if page in self._slot_of]
        count, intact = self._pages_between_reports, set()
        for start in range(0, len(entries), count):
            some = entries[start : start + count]
            verdicts = self._memory.load(self._number, some)
            self._on_checked(verdicts.count(Verdict.INTACT), verdicts.count(Verdict.DAMAGED))
            intact |= {each.page for each, it in zip(some, verdicts, strict=True) if it is Verdict.INTACT}
        return intact

    def prepare(self, pages: list[int]) -> None:
        # A pool hands out the pages that it has never used in rising order.
        unused = (
            [page for page in pages if page >= self._first_unused_page] if self._store.is_in_place else []
        )
        if unused:
            first = max(unused) + 1
            unused += range(
                first, min(first + _BYTES_PREPARED_AHEAD // self._store.page_bytes, len(self._index))
            )
        for start in range(0, len(unused), self._pages_between_reports):
            if start:
                self._on_checked(0, 0)
            self._memory.prepare(self._number, unused[start : start + self._pages_between_reports])
            self._first_unused_page = max(unused) + 1

    def keep(self, page: int, digest: bytes, num_tokens: int | None = None) -> None:
        slot = self._slot_of[page] if page in self._slot_of else self._take_slot()
        if slot is not None:
            self._slot_of[page], self._page_in[slot] = slot, page
            self._index["last_used"][slot] = _IN_USE
            serial = time.monotonic_ns()  # one clock serves all of a machine's processes
            self._unsaved[page] = Entry(slot, serial, page, num_tokens or self._store.page_size, digest)

    def commit(self) -> None:
        if self._unsaved:
            entries, self._unsaved = list(self._unsaved.values()), {}
            self._memory.save(self._number, entries)

    def drop(self, page: int) -> None:
        if (slot := self._slot_of.pop(page, None)) is not None:
            del self._page_in[slot]
            self._unsaved.pop(page, None)
            self._store.drop(slot)
            self._free_slots.append(slot)

    def hold(self, pages: list[int]) -> list[int]:
        self._index["last_used"][self._slots(pages)] = _IN_USE
        return [page for page in pages if page not in self._slot_of]

    def release(self, pages: list[int]) -> None:
        slots = self._slots(pages)
        self._index["last_used"][slots] = np.arange(self._clock, self._clock + len(slots))
        self._clock += len(slots)

    def scribble(self, pages: list[int]) -> bool:
        """For fault injection: damage the middle one of the kept pages among these, if there are any."""
        if slots := self._slots(pages):
            slot = slots[(len(slots) - 1) // 2]
            self._store.scribble(slot, self._page_in[slot])
        return bool(slots)

    def _slots(self, pages: list[int]) -> list[int]:
        return [self._slot_of[page] for page in pages if page in self._slot_of]

    def _claim(self, page: int, digest: bytes) -> Entry:
        slot = self._slot_of[page]
        row = self._index[slot]
        return Entry(slot, int(row["serial"]), page, int(row["num_tokens"]), digest)

    def _take_slot(self) -> int | None:
        """A copy may have fewer slots than there are pages. None if live sequences hold them all."""
        if not self._free_slots and self._page_in:
            oldest = int(self._index["last_used"].argmin())
            if self._index["last_used"][oldest] != _IN_USE:
                self.drop(self._page_in[oldest])
        return self._free_slots.pop() if self._free_slots else None
