"""Attention that reads the pages where they lie. Long chunks are bound by arithmetic, and use SDPA."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...device.forward_batch import Segment
from ..attention import AttentionMetadata, CacheShape, PagedCache
from . import kernels


@dataclass
class _InPlacePlan(AttentionMetadata):
    pages: kernels.Integers
    lookups: kernels.Integers
    scratch: kernels.Floats


class InPlaceCache(PagedCache):
    name = "compiled kernels"

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        assert shape.page_size % kernels.KEYS_AT_ONCE == 0
        super().__init__(shape, dtype, device)
        by_head = self.storage.view(*self.storage.shape[:3], shape.num_kv_heads, shape.page_size, -1)
        self.keys, self.values = (list(half.transpose(2, 3)) for half in by_head.unbind(1))
        self._arrays = [(keys, values) for keys, values in by_head.numpy()]

    def store(self, layer: int, slots: tuple[Tensor, ...], heads: Tensor, rotation: Tensor) -> Tensor:
        pages, offsets = slots
        queries = np.empty((len(heads), self.shape.num_heads, self.shape.head_dim), np.float32)
        pairs = rotation.numpy().view(np.float32)
        kernels.store(heads.numpy(), pairs, pages.numpy(), offsets.numpy(), self._arrays[layer], queries)
        return torch.from_numpy(queries)

    def plan(self, reads: list[Segment]) -> AttentionMetadata:
        pages: list[int] = []
        gathers, lookups, row = [], [], 0
        for read in reads:
            assert read.stop <= len(read.pages) * self.shape.page_size, "the kernel would read past its pages"
            if _is_long(read):
                gathers.append(self._gather_of(read, row))
            else:
                lookups += [
                    (row + at - read.start, len(pages), at + 1) for at in range(read.start, read.stop)
                ]
                pages += read.pages
            row += read.stop - read.start
        scratch = np.zeros((len(lookups) * self.shape.num_kv_heads, self.shape.page_size), np.float32)
        return _InPlacePlan(
            gathers, np.array(pages, np.int64), np.array(lookups, np.int64).reshape(-1, 3), scratch
        )

    def attend(self, layer: int, plan: AttentionMetadata, queries: Tensor, window: int | None) -> Tensor:
        assert isinstance(plan, _InPlacePlan)
        output = super().attend(layer, plan, queries, window)
        kernels.attend(
            queries.contiguous().numpy(),
            self._arrays[layer],
            plan.pages,
            plan.lookups,
            window or 0,
            plan.scratch,
            output.numpy(),
        )
        return output


def _is_long(read: Segment) -> bool:
    """Whether SDPA's matrix products would repay copying the pages out for it."""
    return read.stop - read.start > 16 and read.stop > 160
