"""Attention over a KV pool. This back end works everywhere; those in `cpu/` and `cuda/` are faster."""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.forward_batch import Segment
from ..device.tensors import upload
from .kv_pool import Allocate, CacheSpec, KVPool, private_memory
from .pointwise import Pointwise

_MAX_SCORES = 2**24


class GatheredSegment(NamedTuple):
    """A segment whose pages are copied out of the pool for SDPA."""

    rows: slice
    segment: Segment
    pages: Tensor


@dataclass
class AttentionMetadata:
    """What a back end works out once a step and uses in every layer."""

    gathered: list[GatheredSegment]


class AttentionBackend:
    """Copies each sequence's pages out of the pool, then calls SDPA."""

    name: ClassVar[str] = "sdpa"
    pointwise: ClassVar[Pointwise] = Pointwise()  # a layer's other kernels, chosen and checked with this one
    needs_head_major: ClassVar[bool] = False
    is_batch_invariant: ClassVar[bool] = False
    long_context: ClassVar[int] = 0  # so many keys reach all its code, if a few pages do not

    def __init__(self, pool: KVPool) -> None:
        assert pool.is_head_major == self.needs_head_major
        self.pool = pool

    @classmethod
    def serves(cls, specs: list[CacheSpec]) -> bool:
        """Whether it is written for such layers. If so, it must still pass its check on this machine."""
        return True

    @classmethod
    def with_new_pool(
        cls,
        specs: list[CacheSpec],
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        allocate: Allocate = private_memory,
    ) -> Self:
        return cls(
            KVPool(
                specs,
                num_pages,
                page_size,
                dtype,
                device,
                is_head_major=cls.needs_head_major,
                allocate=allocate,
            )
        )

    def metadata(self, segments: list[Segment]) -> AttentionMetadata:
        rows = accumulate((segment.stop - segment.start for segment in segments), initial=0)
        return AttentionMetadata([self._gathered(*pair) for pair in zip(segments, rows, strict=False)])

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        """Attention of `queries` [rows, heads, head_dim], whose own keys are in the pool already."""
        output = queries.new_empty(*queries.shape[:2], self.pool.specs[layer].value_width)
        for gathered in metadata.gathered:
            output[gathered.rows] = self._attend_gathered(layer, gathered, queries[gathered.rows])
        return output

    def attend_range(self, layer: int, pages: Tensor, slots: range, queries: Tensor) -> Tensor:
        """Every query attends to all these slots of `pages`."""
        return self._attend_slots(layer, pages, slots, queries, None, False)

    def _attend_slots(
        self, layer: int, pages: Tensor, slots: range, queries: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        pool, size, spec = self.pool, self.pool.page_size, self.pool.specs[layer]
        first = slots.start // size
        wanted = slice(slots.start - first * size, slots.stop - first * size)
        keys, values = pool.gather(layer, pages[first : -(-slots.stop // size)])
        keys, values = keys.to(queries.dtype), values.to(queries.dtype)  # a CPU's rows may be wider
        if spec.soft_cap or spec.sinks:
            if causal:
                mask = queries.new_ones(len(queries), len(slots), dtype=torch.bool).tril_()
            return _attend_by_formula(spec, queries, keys[wanted].float(), values[wanted].float(), mask)
        if queries.is_cuda and len(queries) > 1:
            # Only CUDA's flash kernel is sure to take grouped heads. Without it, or with a mask, SDPA could
            # fall back to holding every score in memory.
            group_size = spec.num_heads // spec.num_kv_heads
            keys, values = keys.repeat_interleave(group_size, 1), values.repeat_interleave(group_size, 1)
        attended = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys[wanted].transpose(0, 1)[None],
            values[wanted].transpose(0, 1)[None],
            attn_mask=mask,
            is_causal=causal,
            scale=spec.scale,
            enable_gqa=keys.shape[1] != queries.shape[1],
        )
        return attended[0].transpose(0, 1)

    def _gathered(self, segment: Segment, first_row: int) -> GatheredSegment:
        rows = slice(first_row, first_row + segment.stop - segment.start)
        return GatheredSegment(rows, segment, upload(np.array(segment.pages), self.pool.device))

    def _attend_gathered(self, layer: int, gathered: GatheredSegment, queries: Tensor) -> Tensor:
        start, stop, window = gathered.segment.start, gathered.segment.stop, self.pool.specs[layer].window
        is_windowed = window is not None and stop > window
        slots = range(max(0, start - window + 1) if window else 0, stop)
        is_causal, mask = gathered.segment.is_causal and len(queries) > 1, None
        if (is_causal and start > 0) or (is_windowed and len(queries) > 1):
            mask = queries.new_ones(len(queries), len(slots), dtype=torch.bool)
            if is_causal:
                mask.tril_(start - slots.start)
            if window:
                mask.triu_(start - slots.start - window + 1)
        causal = is_causal and mask is None
        return self._attend_slots(layer, gathered.pages, slots, queries, mask, causal)


def _attend_by_formula(
    spec: CacheSpec, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """SDPA has neither soft caps nor sinks. This holds the scores in memory, so many rows go in halves."""
    if len(queries) > 1 and len(queries) * spec.num_heads * len(keys) > _MAX_SCORES:
        halves = zip(queries.chunk(2), [None, None] if mask is None else mask.chunk(2), strict=True)
        return torch.cat([_attend_by_formula(spec, rows, keys, values, own) for rows, own in halves])
    grouped = queries.float().unflatten(1, (spec.num_kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
    if spec.soft_cap:
        scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    log_mass = scores.logsumexp(-1, keepdim=True)
    if spec.sinks:
        sinks = upload(np.array(spec.sinks, np.float32), queries.device)
        log_mass = log_mass.logaddexp(sinks.view(spec.num_kv_heads, -1, 1, 1))
    attended = torch.einsum("hgqk,khd->qhgd", (scores - log_mass).exp(), values)
    return attended.flatten(1, 2).to(queries.dtype)
