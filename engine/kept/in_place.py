"""On a CPU the engine computes in the kept memory itself, so keeping a page costs only its checksum."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.kv_pool import KVPool
from .store import Entry, Store, Verdict


class InPlaceStore(Store):
    is_in_place = True

    def __init__(self, pools: list[KVPool]) -> None:
        super().__init__(pools, pools[0].num_pages)
        self._bytes = [pool.storage.view(torch.uint8).numpy() for pool in pools]

    def save(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._enter(entry, self._checksum(entry))

    def load(self, entries: list[Entry]) -> list[Verdict]:
        for entry in entries:
            # A page that was still filling had zeros there when its checksum was taken.
            if entry.num_tokens < self.page_size:
                for pool in self._pools:
                    pool.clear_from(entry.page, entry.num_tokens)
        return super().load(entries)

    @property
    def _page_regions(self) -> list[Tensor]:
        return [pool.storage for pool in self._pools]

    def _kept_bytes(self, slot: int, page: int) -> list[NDArray[np.uint8]]:
        return [rows[page] for rows in self._bytes]
