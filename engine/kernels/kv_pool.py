"""The KV cache's storage: pages of keys and values for each layer. `attention.py` has the arithmetic."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...contract.model import Capacity, PageLayout
from ..device.forward_batch import Segment
from ..device.tensors import upload

NULL_PAGE = 0  # rows that only pad a batch read and write it
CANARY_PAGE = 1
FIRST_JOB_PAGE = 2
FIRST_CROSS_PAGE = 1  # the cross-attention pool reserves only the null page

Slots = tuple[Tensor, ...]  # each row's page, and its offset in that page
Allocate = Callable[[int, int, torch.dtype, torch.device], Tensor]  # gives contiguous [pages, page_elements]


class CacheSpec(NamedTuple):
    """What one attention layer keeps in the cache, and how it attends to it. Heads are one rank's."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores before the softmax
    window: int | None = None  # a query sees only so many keys, its own included
    soft_cap: float | None = None  # a scaled score becomes soft_cap * tanh(score / soft_cap)
    sinks: tuple[float, ...] | None = None  # for each head, a score that joins the softmax but has no value
    value_dim: int | None = None  # if a value is not as wide as a key
    shares: int | None = None  # the earlier layer whose keys and values it reads, in place of any of its own
    group: int = 0  # each group has its own pages, so the groups' blocks lie over each other
    has_bidirectional_images: bool = False  # it attends by `ForwardBatch.split_segments`

    @property
    def value_width(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def token_elements(self) -> int:
        """How many numbers it stores for a token."""
        return self.num_kv_heads * (self.head_dim + self.value_width) if self.shares is None else 0


def in_groups(specs: list[CacheSpec], layout: PageLayout) -> list[CacheSpec]:
    groups = layout.layer_groups or [0] * len(specs)
    for spec, group in zip(specs, groups, strict=True):
        kept = layout.windows[group]
        assert kept is None or (spec.window and spec.window <= kept), (
            "it would read pages that were given back"
        )
    return [spec._replace(group=group) for spec, group in zip(specs, groups, strict=True)]


def canary_pages(capacity: Capacity) -> range:
    """Room for one page of tokens. If that takes several pages, they follow those of the jobs."""
    first = CANARY_PAGE if capacity.layout.has_one_table else FIRST_JOB_PAGE + capacity.num_pages
    return range(first, first + capacity.pages_held(1))


def num_pool_pages(capacity: Capacity) -> int:
    """With those that no job gets."""
    return max(FIRST_JOB_PAGE + capacity.num_pages, canary_pages(capacity).stop)


def layer_starts(specs: list[CacheSpec], page_size: int) -> list[int]:
    """Where in a page each layer's keys begin. Its values follow them."""
    starts: list[int] = []
    used: Counter[int] = Counter()
    for spec in specs:
        starts.append(used[spec.group] if spec.shares is None else starts[spec.shares])
        used[spec.group] += page_size * spec.token_elements
    return starts


def page_elements(specs: list[CacheSpec], page_size: int) -> int:
    """How many numbers a page holds."""
    starts = zip(layer_starts(specs, page_size), specs, strict=True)
    return max((start + page_size * spec.token_elements for start, spec in starts), default=0)


def private_memory(num_pages: int, num_elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Untouched memory costs nothing on a CPU, so a page is zeroed only when it is first handed out.
    return torch.empty(num_pages, num_elements, dtype=dtype, device=device)


class KVPool:
    """A page is one row of `storage`, with a block of keys and one of values for each layer of a group."""

    def __init__(
        self,
        specs: list[CacheSpec],
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        is_head_major: bool = False,
        allocate: Allocate = private_memory,
    ) -> None:
        """With `is_head_major`, each head's part of a block is contiguous. Otherwise each token's part is.

        A head's keys are then stored as [head_dim, page_size], so that one vector holds many tokens.
        """
        self.specs = specs
        self.num_pages, self.page_size = num_pages, page_size
        self.device = device
        self.is_head_major = is_head_major
        self.storage = allocate(num_pages, page_elements(specs, page_size), dtype, device)

        self.keys: list[Tensor] = []  # for each layer [pages, page_size, kv_heads, head_dim]
        self.values: list[Tensor] = []  # and [pages, page_size, kv_heads, value_width]
        for spec, keys_start in zip(specs, layer_starts(specs, page_size), strict=True):
            values_start = keys_start + page_size * spec.num_kv_heads * spec.head_dim
            self.keys.append(self._block(keys_start, spec.num_kv_heads, spec.head_dim, is_keys=True))
            self.values.append(self._block(values_start, spec.num_kv_heads, spec.value_width))

    def _block(self, start: int, num_heads: int, width: int, *, is_keys: bool = False) -> Tensor:
        block = self.storage.narrow(1, start, self.page_size * num_heads * width)
        if self.is_head_major and is_keys:
            return block.view(self.num_pages, num_heads, width, self.page_size).permute(0, 3, 1, 2)
        if self.is_head_major:
            return block.view(self.num_pages, num_heads, self.page_size, width).transpose(1, 2)
        return block.view(self.num_pages, self.page_size, num_heads, width)

    def clear(self, pages: list[int]) -> None:
        if pages:
            self.storage.index_fill_(0, upload(np.array(pages), self.device), 0)

    def clear_from(self, page: int, first_token: int) -> None:
        for block in (*self.keys, *self.values):
            block[page, first_token:] = 0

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
        self.keys[layer].index_put_(slots, keys.to(self.storage.dtype))
        self.values[layer].index_put_(slots, values.to(self.storage.dtype))

    def gather(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of these pages' keys and values, each [slots, kv_heads, width]."""
        keys, values = self.keys[layer].index_select(0, pages), self.values[layer].index_select(0, pages)
        return keys.flatten(0, 1), values.flatten(0, 1)
