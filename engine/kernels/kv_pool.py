"""The KV cache's storage: pages of keys and values for each layer. `attention.py` has the arithmetic."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..device.forward_batch import Segment
from ..device.tensors import upload

NULL_PAGE = 0  # rows that only pad a batch read and write it
CANARY_PAGE = 1
FIRST_JOB_PAGE = 2
FIRST_CROSS_PAGE = 1  # the cross-attention pool reserves only the null page

Slots = tuple[Tensor, ...]  # each row's page, and its offset in that page


class CacheSpec(NamedTuple):
    """What one attention layer keeps in the cache, and how it attends to it. Heads are one rank's."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores before the softmax
    window: int | None = None  # a query sees only so many keys, its own included
    soft_cap: float | None = None  # a scaled score becomes soft_cap * tanh(score / soft_cap)
    sinks: tuple[float, ...] | None = None  # for each head, a score that joins the softmax but has no value


class KVPool:
    def __init__(
        self,
        specs: list[CacheSpec],
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        is_head_major: bool = False,
    ) -> None:
        """With `is_head_major`, each head's part of a page is contiguous. Otherwise each token's part is."""
        heads = {(spec.num_heads, spec.num_kv_heads, spec.head_dim) for spec in specs}
        assert len(heads) == 1, "one tensor holds all layers, so their heads must be alike"
        self.num_heads, self.num_kv_heads, self.head_dim = heads.pop()
        self.specs = specs
        self.num_pages, self.page_size = num_pages, page_size
        self.device = device
        self.is_head_major = is_head_major

        page = (self.num_kv_heads, page_size) if is_head_major else (page_size, self.num_kv_heads)
        # Untouched memory costs nothing on a CPU, so a page is zeroed only when it is first handed out.
        self.storage = torch.empty(len(specs), 2, num_pages, *page, self.head_dim, dtype=dtype, device=device)
        by_token = self.storage.transpose(3, 4) if is_head_major else self.storage
        self.keys = list(by_token[:, 0])  # for each layer [pages, page_size, kv_heads, head_dim]
        self.values = list(by_token[:, 1])

    @cached_property
    def arrays(self) -> list[tuple[NDArray[np.float32], NDArray[np.float32]]]:
        """Each layer's keys and values in the order of `storage`, for the compiled CPU kernels."""
        return [(keys, values) for keys, values in self.storage.numpy()]

    def clear(self, pages: list[int]) -> None:
        if pages:
            self.storage.flatten(3).index_fill_(2, upload(np.array(pages), self.device), 0)

    def locate(self, segments: list[Segment]) -> Tensor:
        """`slots_of`, on the device."""
        return upload(self.slots_of(segments), self.device)

    def slots_of(self, segments: list[Segment]) -> NDArray[np.int64]:
        """Every row's page, and its offset in that page: [2, rows]."""
        size = self.page_size
        slots = [
            (each.pages[at // size], at % size) for each in segments for at in range(each.start, each.stop)
        ]
        return np.array(slots).T.copy()

    def write(self, layer: int, slots: Slots, keys: Tensor, values: Tensor) -> None:
        self.keys[layer].index_put_(slots, keys)
        self.values[layer].index_put_(slots, values)

    def gather(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of these pages' keys and values, each [slots, kv_heads, head_dim]."""
        keys, values = self.keys[layer].index_select(0, pages), self.values[layer].index_select(0, pages)
        return keys.flatten(0, 1), values.flatten(0, 1)
