"""CUDA's back ends: FlashAttention's paged kernel, from flash-attn or as built into PyTorch.

One call serves every sequence of a step. It takes float16 or bfloat16, pages that are a multiple of 256
tokens, heads that are a multiple of 8 wide and at most 256, and an Ampere GPU or a newer one. Its causal mask
ends at each sequence's last key, which is where a chunk's last row stands.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ...device.forward_batch import Segment
from ...device.tensors import upload
from ..attention import AttentionMetadata, PagedCache

_UNBOUNDED = -1


@dataclass
class VarlenPlan(AttentionMetadata):
    packed: Tensor  # int32. The next four are views of it, so that one copy sets them all
    query_offsets: Tensor
    key_offsets: Tensor
    key_lengths: Tensor
    page_table: Tensor
    max_queries: int
    max_keys: int


class VarlenCache(PagedCache, ABC):
    def plan(self, reads: list[Segment], max_keys: int | None = None) -> VarlenPlan:
        """With `max_keys`, any as many reads of up to that length give a plan of the same shape."""
        count = len(reads)
        max_keys = max_keys or max(read.stop for read in reads)
        packed = upload(self.pack(reads, max_keys), self.device)
        query_offsets, key_offsets, key_lengths = packed[: 3 * count + 2].split([count + 1, count + 1, count])
        return VarlenPlan(
            gathers=[],
            packed=packed,
            query_offsets=query_offsets,
            key_offsets=key_offsets,
            key_lengths=key_lengths,
            page_table=packed[3 * count + 2 :].view(count, -1),
            max_queries=max(read.stop - read.start for read in reads),
            max_keys=max_keys,
        )

    def pack(self, reads: list[Segment], max_keys: int) -> NDArray[np.int32]:
        width = -(-max_keys // self.shape.page_size)
        table = np.zeros((len(reads), width), np.int32)
        for row, read in zip(table, reads, strict=True):
            pages = read.pages[:width]
            row[: len(pages)] = pages
        num_queries, num_keys = [read.stop - read.start for read in reads], [read.stop for read in reads]
        offsets = np.cumsum([0, *num_queries]), np.cumsum([0, *num_keys])
        return np.concatenate([*offsets, np.array(num_keys), table.ravel()], dtype=np.int32)

    def attend(self, layer: int, plan: AttentionMetadata, queries: Tensor, window: int | None) -> Tensor:
        assert isinstance(plan, VarlenPlan)
        if window:
            reach = (window - 1, 0)
        elif plan.max_queries == 1:
            # No key lies ahead of a lone query, and only without a mask does the kernel split long contexts.
            reach = (_UNBOUNDED, _UNBOUNDED)
        else:
            reach = (_UNBOUNDED, 0)
        return self._call(queries, self.keys[layer], self.values[layer], plan, reach)

    @abstractmethod
    def _call(
        self, queries: Tensor, keys: Tensor, values: Tensor, plan: VarlenPlan, reach: tuple[int, int]
    ) -> Tensor:
        """`reach` is how many keys a query sees before its own, and how many after."""


class FlashAttnCache(VarlenCache):
    name = "flash-attn"

    def _call(
        self, queries: Tensor, keys: Tensor, values: Tensor, plan: VarlenPlan, reach: tuple[int, int]
    ) -> Tensor:
        # Here, where the start-up check catches the failure of a build made for another torch.
        from flash_attn import flash_attn_varlen_func

        attended: Tensor = flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=plan.query_offsets,
            cu_seqlens_k=plan.key_offsets,
            max_seqlen_q=plan.max_queries,
            max_seqlen_k=plan.max_keys,
            causal=reach[1] == 0,
            window_size=reach,
            block_table=plan.page_table,
        )
        return attended


class TorchVarlenCache(VarlenCache):
    name = "torch varlen"

    def _call(
        self, queries: Tensor, keys: Tensor, values: Tensor, plan: VarlenPlan, reach: tuple[int, int]
    ) -> Tensor:
        # When PyTorch's kernel splits the keys among thread blocks, it writes every sequence over the
        # first (pytorch/pytorch#194167). Only grouped heads with lone, unmasked queries are spared.
        may_split = (
            plan.max_queries == 1
            and self.shape.num_heads > self.shape.num_kv_heads
            and reach == (_UNBOUNDED, _UNBOUNDED)
        )
        attended = varlen_attn(
            queries,
            keys,
            values,
            cu_seq_q=plan.query_offsets,
            cu_seq_k=plan.key_offsets,
            max_q=plan.max_queries,
            max_k=plan.max_keys,
            window_size=reach,
            enable_gqa=True,
            seqused_k=plan.key_lengths,
            block_table=plan.page_table,
            num_splits=None if may_split else 1,
        )
        assert isinstance(attended, Tensor)
        return attended
