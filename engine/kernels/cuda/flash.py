"""flash-attn's paged kernel, where that package is installed.

It takes float16 or bfloat16, pages that are a multiple of 256 tokens, heads that are a multiple of 8 wide and
at most 256, no sinks, and an Ampere GPU or a newer one. Its causal mask ends at each sequence's last key,
which belongs to a segment's last row.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...device.forward_batch import Segment
from ...device.tensors import upload
from ..attention import AttentionMetadata
from ..graphable import GraphableAttention, PackedMetadata
from ..kv_pool import CacheSpec
from .pointwise import TritonPointwise

_UNBOUNDED = -1


@dataclass
class _VarlenMetadata(PackedMetadata):
    query_offsets: Tensor
    key_offsets: Tensor
    page_table: Tensor
    max_queries: int


class FlashAttention(GraphableAttention):
    name = "flash-attn"
    pointwise = TritonPointwise()

    @classmethod
    def serves(cls, specs: list[CacheSpec]) -> bool:
        return all(
            spec.value_width == spec.head_dim <= 256 and not spec.sinks and not spec.has_bidirectional_images
            for spec in specs
        )

    def metadata(self, segments: list[Segment], max_keys: int | None = None) -> PackedMetadata:
        count = len(segments)
        max_keys = max_keys or max(segment.stop for segment in segments)
        packed = upload(self._pack(segments, max_keys), self.pool.device)
        query_offsets, key_offsets = packed[: 2 * count + 2].chunk(2)
        return _VarlenMetadata(
            gathered=[],
            packed=packed,
            max_keys=max_keys,
            query_offsets=query_offsets,
            key_offsets=key_offsets,
            page_table=packed[2 * count + 2 :].view(count, -1),
            max_queries=max(segment.stop - segment.start for segment in segments),
        )

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        # Imported here so that the start-up check catches a build that was made for another torch.
        from flash_attn import flash_attn_varlen_func

        assert isinstance(metadata, _VarlenMetadata)
        spec = self.pool.specs[layer]
        # A decode needs no causal mask, and only without one does the kernel split long contexts.
        is_causal = metadata.max_queries > 1 or spec.window is not None
        attended: Tensor = flash_attn_varlen_func(
            queries,
            self.pool.keys[layer],
            self.pool.values[layer],
            cu_seqlens_q=metadata.query_offsets,
            cu_seqlens_k=metadata.key_offsets,
            max_seqlen_q=metadata.max_queries,
            max_seqlen_k=metadata.max_keys,
            softmax_scale=spec.scale,
            causal=is_causal,
            window_size=(spec.window - 1 if spec.window else _UNBOUNDED, 0 if is_causal else _UNBOUNDED),
            softcap=spec.soft_cap or 0.0,
            block_table=metadata.page_table,
        )
        return attended

    def _pack(self, segments: list[Segment], max_keys: int) -> NDArray[np.int32]:
        width = -(-max_keys // self.pool.page_size)
        table = np.zeros((len(segments), width), np.int32)
        for row, segment in zip(table, segments, strict=True):
            pages = segment.pages[:width]
            row[: len(pages)] = pages
        query_offsets = np.cumsum([0, *(segment.stop - segment.start for segment in segments)])
        key_offsets = np.cumsum([0, *(segment.stop for segment in segments)])
        return np.concatenate([query_offsets, key_offsets, table.ravel()], dtype=np.int32)
