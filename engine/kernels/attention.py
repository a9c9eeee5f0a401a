"""The paged cache and its plain back end: gather a sequence's pages, then call SDPA."""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..device.forward_batch import Segment
from ..device.tensors import upload


class CacheShape(NamedTuple):
    num_layers: int
    num_pages: int
    page_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int


class GatheredSegment(NamedTuple):
    rows: slice
    read: Segment
    pages: Tensor


@dataclass
class AttentionMetadata:
    """What a back end works out once a step and uses in every layer."""

    gathers: list[GatheredSegment]


class PagedCache:
    name: ClassVar[str] = "sdpa"

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        size = (shape.num_layers, 2, shape.num_pages, shape.page_size, shape.num_kv_heads, shape.head_dim)
        # Untouched memory costs nothing on CPU. A page is zeroed when it is first handed out.
        self.storage = torch.empty(size, dtype=dtype, device=device)
        self.keys = list(self.storage[:, 0])  # for each layer [pages, page_size, kv_heads, head_dim]
        self.values = list(self.storage[:, 1])

    def clear(self, pages: list[int]) -> None:
        if pages:
            self.storage.flatten(3).index_fill_(2, upload(np.array(pages), self.device), 0)

    def locate(self, reads: list[Segment]) -> Tensor:
        return upload(self.slots_of(reads), self.device)

    def slots_of(self, reads: list[Segment]) -> NDArray[np.int64]:
        """The page and the offset in it of every row: [2, rows]."""
        size = self.shape.page_size
        slots = [(read.pages[at // size], at % size) for read in reads for at in range(read.start, read.stop)]
        return np.array(slots).T.copy()

    def store(self, layer: int, slots: tuple[Tensor, ...], heads: Tensor, rotation: Tensor) -> Tensor:
        """Of `heads` [rows, queries + keys + values, head_dim], return the queries and write the rest.

        Queries and keys are rotated on the way.
        """
        num_heads, num_kv_heads = self.shape.num_heads, self.shape.num_kv_heads
        _rotate(heads.narrow(1, 0, num_heads + num_kv_heads), rotation)
        queries, keys, values = heads.split_with_sizes([num_heads, num_kv_heads, num_kv_heads], dim=1)
        self.write(layer, slots, keys, values)
        return queries

    def write(self, layer: int, slots: tuple[Tensor, ...], keys: Tensor, values: Tensor) -> None:
        self.keys[layer].index_put_(slots, keys)
        self.values[layer].index_put_(slots, values)

    def plan(self, reads: list[Segment]) -> AttentionMetadata:
        rows = accumulate((read.stop - read.start for read in reads), initial=0)
        return AttentionMetadata([self._gather_of(read, row) for read, row in zip(reads, rows, strict=False)])

    def attend(self, layer: int, plan: AttentionMetadata, queries: Tensor, window: int | None) -> Tensor:
        """Causal attention of `queries` [rows, heads, head_dim], whose own keys have been written."""
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for gather in plan.gathers:
            output[gather.rows] = self._attend_gathered(layer, gather, queries[gather.rows], window)
        return output

    def attend_range(
        self, layer: int, pages: Tensor, slots: range, queries: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        """Attention to some of the slots of `pages`."""
        size = self.shape.page_size
        first = slots.start // size
        wanted = slice(slots.start - first * size, slots.stop - first * size)
        keys, values = self._gather(layer, pages[first : -(-slots.stop // size)])
        if queries.is_cuda and len(queries) > 1:
            # Only CUDA's flash kernel is sure to take grouped heads. Without it, or with a mask, SDPA could
            # fall back to holding every score in memory.
            group_size = self.shape.num_heads // self.shape.num_kv_heads
            keys, values = keys.repeat_interleave(group_size, 1), values.repeat_interleave(group_size, 1)
        attended = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys[wanted].transpose(0, 1)[None],
            values[wanted].transpose(0, 1)[None],
            attn_mask=mask,
            is_causal=causal,
            enable_gqa=keys.shape[1] != queries.shape[1],
        )
        return attended[0].transpose(0, 1)

    def _gather(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.keys[layer].index_select(0, pages), self.values[layer].index_select(0, pages)
        return keys.flatten(0, 1), values.flatten(0, 1)

    def _gather_of(self, read: Segment, row: int) -> GatheredSegment:
        return GatheredSegment(
            slice(row, row + read.stop - read.start), read, upload(np.array(read.pages), self.device)
        )

    def _attend_gathered(
        self, layer: int, gather: GatheredSegment, queries: Tensor, window: int | None
    ) -> Tensor:
        start, stop = gather.read.start, gather.read.stop
        is_windowed = window is not None and stop > window
        slots = range(max(0, start - window + 1) if window else 0, stop)
        mask = None
        if len(queries) > 1 and (start > 0 or is_windowed):
            mask = queries.new_ones(len(queries), len(slots), dtype=torch.bool).tril_(start - slots.start)
            if window:
                mask.triu_(start - slots.start - window + 1)
        return self.attend_range(layer, gather.pages, slots, queries, mask, len(queries) > 1 and mask is None)


def _rotate(heads: Tensor, rotation: Tensor) -> None:
    if heads.dtype == torch.float32:
        heads.view(torch.complex64).mul_(rotation)
    else:
        heads.copy_((heads.float().view(torch.complex64) * rotation).view(torch.float32))
