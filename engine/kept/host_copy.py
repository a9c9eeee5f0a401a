"""A GPU's memory dies with its process, so a thread copies finished pages to the host while steps go on.

A page may be evicted and written again while it is being copied. Eviction drops its slot first, and the
thread enters only a copy whose slot is still waiting for it.
"""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.kv_pool import KVPool
from .store import Entry, Store, Verdict, host_rows


class HostCopyStore(Store):
    def __init__(self, pools: list[KVPool], num_slots: int) -> None:
        super().__init__(pools, num_slots)
        device = pools[0].device
        self._on_device = [pool.storage.view(torch.uint8) for pool in pools]
        self._on_host = [host_rows(num_slots, rows.shape[1]) for rows in self._on_device]
        # Only a copy into pinned memory runs beside the kernels, and the kept memory is too large to pin.
        self._staging = [
            torch.empty(rows.shape[1], dtype=torch.uint8, pin_memory=device.type == "cuda")
            for rows in self._on_device
        ]
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream()
        self._unsaved: dict[int, Entry] = {}  # by slot, oldest first
        self._first_unused_slot = 0
        self._changed = threading.Condition()
        self._error: Exception | None = None
        threading.Thread(target=self._copy_forever, name="kept pages", daemon=True).start()

    def save(self, entries: list[Entry]) -> None:
        if self._error:
            raise self._error
        self._stream.wait_stream(self._streams.current_stream())
        with self._changed:
            self._unsaved.update({entry.slot: entry for entry in entries})
            self._changed.notify()

    def drop(self, slot: int) -> None:
        with self._changed:
            self._unsaved.pop(slot, None)
            super().drop(slot)

    def load(self, entries: list[Entry]) -> list[Verdict]:
        verdicts = super().load(entries)
        for entry, verdict in zip(entries, verdicts, strict=True):
            if verdict is Verdict.INTACT:
                for on_device, on_host in zip(self._on_device, self._on_host, strict=True):
                    on_device[entry.page].copy_(on_host[entry.slot])
        return verdicts

    def _copy_forever(self) -> None:
        try:
            with torch.inference_mode(), self._streams.stream(self._stream):
                while True:
                    self._copy_next()
        except Exception as error:  # the engine's own thread reports it
            self._error = error

    def _copy_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsaved)
            entry = next(iter(self._unsaved.values()))
        if entry.slot >= self._first_unused_slot:
            self.prepare([entry.slot])
            self._first_unused_slot = entry.slot + 1
        kept = self._kept_bytes(entry.slot, entry.page)
        for rows, staging, copy in zip(self._on_device, self._staging, kept, strict=True):
            np.copyto(copy, staging.copy_(rows[entry.page]).numpy())
        checksum = self._checksum(entry)
        with self._changed:
            if self._unsaved.get(entry.slot) is entry:
                del self._unsaved[entry.slot]
                self._enter(entry, checksum)

    @property
    def _page_regions(self) -> list[Tensor]:
        return self._on_host

    def _kept_bytes(self, slot: int, page: int) -> list[NDArray[np.uint8]]:
        return [rows[slot].numpy() for rows in self._on_host]
