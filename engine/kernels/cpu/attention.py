"""Attention that reads the pages in place. Long segments are bound by arithmetic instead, and use SDPA."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...device.forward_batch import Segment
from ..attention import AttentionBackend, AttentionMetadata
from ..kv_pool import CacheSpec, KVPool
from . import kernels
from .pointwise import CompiledPointwise


@dataclass
class _CompiledMetadata(AttentionMetadata):
    """The arguments of `kernels.attend` that all layers share."""

    pages: kernels.Integers
    lookups: kernels.Integers
    scratch: kernels.Floats


class CompiledAttention(AttentionBackend):
    name = "compiled kernels"
    pointwise = CompiledPointwise()
    needs_head_major = True

    def __init__(self, pool: KVPool) -> None:
        assert pool.page_size % kernels.KEYS_AT_ONCE == 0
        super().__init__(pool)
        self._max_kv_heads = max((spec.num_kv_heads for spec in pool.specs), default=0)

    @classmethod
    def serves(cls, specs: list[CacheSpec]) -> bool:
        return not any(spec.soft_cap or spec.sinks for spec in specs)

    def metadata(self, segments: list[Segment]) -> AttentionMetadata:
        page_size = self.pool.page_size
        pages: list[int] = []
        gathered, lookups, row = [], [], 0
        for segment in segments:
            start, stop = segment.start, segment.stop
            assert stop <= len(segment.pages) * page_size, "the kernel would read past its pages"
            if _is_long(segment) or not segment.is_causal:
                gathered.append(self._gathered(segment, row))
            else:
                lookups += [(row + at - start, len(pages), at + 1) for at in range(start, stop)]
                pages += segment.pages
            row += stop - start
        scratch = np.zeros((len(lookups) * self._max_kv_heads, page_size), np.float32)
        return _CompiledMetadata(
            gathered, np.array(pages, np.int64), np.array(lookups, np.int64).reshape(-1, 3), scratch
        )

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        assert isinstance(metadata, _CompiledMetadata)
        output = super().attend(layer, metadata, queries)
        spec = self.pool.specs[layer]
        kernels.attend(
            queries.contiguous().numpy(),
            self.pool.arrays[layer],
            metadata.pages,
            metadata.lookups,
            spec.window or 0,
            spec.scale,
            metadata.scratch,
            output.numpy(),
        )
        return output


def _is_long(segment: Segment) -> bool:
    """Whether SDPA's matrix products save more time than copying the pages out for it costs."""
    return segment.stop - segment.start > 16 and segment.stop > 160
