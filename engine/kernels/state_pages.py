"""Keeps a sequence's recurrent state in pages of the KV pool, as one row of float32 numbers across them.

A state sums up every token so far, so half precision would let its rounding errors grow.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..device.tensors import upload
from .kv_pool import KVPool


def num_state_pages(state_size: int, page_bytes: int) -> int:
    return -(-state_size * torch.float32.itemsize // page_bytes)


class StatePages:
    """The states of several sequences."""

    def __init__(self, pool: KVPool, pages: list[list[int]]) -> None:
        self._storage = pool.storage.view(torch.float32)
        self._pages = upload(np.array(pages).T.copy(), pool.device)  # [pages of a state, sequences]

    def read(self, start: int, size: int) -> Tensor:
        """A copy of these numbers of each state: [sequences, size]."""
        numbers = self._storage.new_empty(self._pages.shape[1], size)
        for stored, pages, columns in self._parts(start, size):
            torch.index_select(stored, 0, pages, out=numbers[:, columns])
        return numbers

    def write(self, start: int, numbers: Tensor) -> None:
        numbers = numbers.flatten(1).float()
        for stored, pages, columns in self._parts(start, numbers.shape[1]):
            stored.index_copy_(0, pages, numbers[:, columns])

    def _parts(self, start: int, size: int) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """For each page that the numbers reach: their columns of the pool, the pages, and which they are."""
        width = self._storage.shape[1]
        for page in range(start // width, -(-(start + size) // width)):
            first, last = max(start, page * width), min(start + size, (page + 1) * width)
            stored = self._storage.narrow(1, first % width, last - first)
            yield stored, self._pages[page], slice(first - start, last - start)
