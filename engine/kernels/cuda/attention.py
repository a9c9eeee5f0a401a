"""CUDA's back ends: FlashAttention's paged kernel, from flash-attn or as built into PyTorch.

One call serves every sequence of a step. It takes float16 or bfloat16, pages that are a multiple of 256
tokens, heads that are a multiple of 8 wide and at most 256, and an Ampere GPU or a newer one. Its causal mask
ends at each sequence's last key, which belongs to a segment's last row.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ...device.forward_batch import Segment
from ...device.tensors import upload
from ..attention import AttentionBackend, AttentionMetadata

_UNBOUNDED = -1


@dataclass
class VarlenMetadata(AttentionMetadata):
    packed: Tensor  # int32. The next four are views of it, so that one copy sets them all
    query_offsets: Tensor
    key_offsets: Tensor
    key_lengths: Tensor
    page_table: Tensor
    max_queries: int
    max_keys: int


class VarlenAttention(AttentionBackend, ABC):
    def metadata(self, segments: list[Segment], max_keys: int | None = None) -> VarlenMetadata:
        """With `max_keys`, the shapes depend only on the number of segments, as a CUDA graph needs."""
        count = len(segments)
        max_keys = max_keys or max(segment.stop for segment in segments)
        packed = upload(self.pack(segments, max_keys), self.pool.device)
        query_offsets, key_offsets, key_lengths = packed[: 3 * count + 2].split([count + 1, count + 1, count])
        return VarlenMetadata(
            gathered=[],
            packed=packed,
            query_offsets=query_offsets,
            key_offsets=key_offsets,
            key_lengths=key_lengths,
            page_table=packed[3 * count + 2 :].view(count, -1),
            max_queries=max(segment.stop - segment.start for segment in segments),
            max_keys=max_keys,
        )

    def pack(self, segments: list[Segment], max_keys: int) -> NDArray[np.int32]:
        width = -(-max_keys // self.pool.page_size)
        table = np.zeros((len(segments), width), np.int32)
        for row, segment in zip(table, segments, strict=True):
            pages = segment.pages[:width]
            row[: len(pages)] = pages
        num_queries, num_keys = (
            [segment.stop - segment.start for segment in segments],
            [segment.stop for segment in segments],
        )
        offsets = np.cumsum([0, *num_queries]), np.cumsum([0, *num_keys])
        return np.concatenate([*offsets, np.array(num_keys), table.ravel()], dtype=np.int32)

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        assert isinstance(metadata, VarlenMetadata)
        if window := self.pool.specs[layer].window:
            window_size = (window - 1, 0)
        elif metadata.max_queries == 1:
            # A decode needs no causal mask, and only without one does the kernel split long contexts.
            window_size = (_UNBOUNDED, _UNBOUNDED)
        else:
            window_size = (_UNBOUNDED, 0)
        return self._call(layer, queries, metadata, window_size)

    @abstractmethod
    def _call(
        self, layer: int, queries: Tensor, metadata: VarlenMetadata, window_size: tuple[int, int]
    ) -> Tensor:
        """`window_size` is how many keys a query sees before its own, and how many after."""


class FlashAttention(VarlenAttention):
    name = "flash-attn"

    def _call(
        self, layer: int, queries: Tensor, metadata: VarlenMetadata, window_size: tuple[int, int]
    ) -> Tensor:
        # Imported here so that the start-up check catches a build that was made for another torch.
        from flash_attn import flash_attn_varlen_func

        attended: Tensor = flash_attn_varlen_func(
            queries,
            self.pool.keys[layer],
            self.pool.values[layer],
            cu_seqlens_q=metadata.query_offsets,
            cu_seqlens_k=metadata.key_offsets,
            max_seqlen_q=metadata.max_queries,
            max_seqlen_k=metadata.max_keys,
            softmax_scale=self.pool.specs[layer].scale,
            causal=window_size[1] == 0,
            window_size=window_size,
            block_table=metadata.page_table,
        )
        return attended


class TorchVarlenAttention(VarlenAttention):
    name = "torch varlen"

    def _call(
        self, layer: int, queries: Tensor, metadata: VarlenMetadata, window_size: tuple[int, int]
    ) -> Tensor:
        # When PyTorch's kernel splits the keys among thread blocks, it writes every sequence over the
        # first (pytorch/pytorch#194167). The bug spares only unmasked decodes with grouped heads.
        may_split = (
            metadata.max_queries == 1
            and self.pool.num_heads > self.pool.num_kv_heads
            and window_size == (_UNBOUNDED, _UNBOUNDED)
        )
        attended = varlen_attn(
            queries,
            self.pool.keys[layer],
            self.pool.values[layer],
            cu_seq_q=metadata.query_offsets,
            cu_seq_k=metadata.key_offsets,
            max_q=metadata.max_queries,
            max_k=metadata.max_keys,
            window_size=window_size,
            scale=self.pool.specs[layer].scale,
            enable_gqa=True,
            seqused_k=metadata.key_lengths,
            block_table=metadata.page_table,
            num_splits=None if may_split else 1,
        )
        assert isinstance(attended, Tensor)
        return attended
