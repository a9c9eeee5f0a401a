"""Llama 3.2 Vision's gated cross-attention layers, over their own pool of pages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device.forward_batch import CrossSegment, Segment
from ..device.tensors import upload
from ..kernels.attention import AttentionMetadata, PagedCache
from ..kernels.linear import WeightLoader
from ..planning.shape import Shard
from .layers import Mlp, Norm, channels, fused, head_columns, partial_sum


class CrossContext(NamedTuple):
    """Only rows of jobs with images take part. The others skip these layers whole."""

    cache: PagedCache
    rows: Tensor
    attention_gate: Tensor  # bool [rows, 1]
    mlp_gate: Tensor
    num_decoding: int  # the first rows, which the back end serves in one call
    plan: AttentionMetadata | None
    ranges: list[tuple[CrossSegment, Tensor]]  # the other rows, each read with its pages


def cross_context(cache: PagedCache, reads: list[CrossSegment]) -> CrossContext:
    decoding = [read for read in reads if read.num_rows == 1 and read.start == 0]
    others = [read for read in reads if read.num_rows > 1 or read.start > 0]
    ordered = decoding + others
    rows = np.concatenate([read.first_row + np.arange(read.num_rows) for read in ordered])
    follows_image = np.concatenate([np.full(read.num_rows, not read.precedes_images) for read in ordered])
    mlp_gate = upload(follows_image[:, None], cache.device)
    return CrossContext(
        cache=cache,
        rows=upload(rows, cache.device),
        attention_gate=torch.ones_like(mlp_gate),
        mlp_gate=mlp_gate,
        num_decoding=len(decoding),
        # A lone query at the last slot sees every slot, so causal attention serves.
        plan=cache.plan([Segment(read.pages, read.stop - 1, read.stop) for read in decoding])
        if decoding
        else None,
        ranges=[(read, upload(np.array(read.pages), cache.device)) for read in others],
    )


class CrossAttentionLayer:
    def __init__(self, module: Any, index: int, share: Shard, loader: WeightLoader) -> None:
        attention, head_dim = module.cross_attn, share.shape.head_dim
        kv_channels = channels(share.kv_heads, head_dim)
        self._index = index
        self._head_dim = head_dim
        self._queries = fused(loader, [(attention.q_proj, head_columns(share))])
        self._keys_values = fused(loader, [(attention.k_proj, kv_channels), (attention.v_proj, kv_channels)])
        self._query_norm = Norm(attention.q_norm, loader)
        self._key_norm = Norm(attention.k_norm, loader)
        self._output = partial_sum(loader, attention.o_proj, head_columns(share), share)
        self._attention_norm = Norm(module.input_layernorm, loader)
        self._mlp_norm = Norm(module.post_attention_layernorm, loader)
        self._mlp = Mlp(module.mlp, share, loader)
        self._attention_gate = loader.tensor(module.cross_attn_attn_gate).tanh()
        self._mlp_gate = loader.tensor(module.cross_attn_mlp_gate).tanh()

    def load(self, cache: PagedCache, slots: tuple[Tensor, ...], image_states: Tensor) -> None:
        heads = self._keys_values(image_states).view(len(image_states), -1, self._head_dim)
        keys, values = heads.chunk(2, dim=1)
        cache.write(self._index, slots, self._key_norm(keys), values)

    def __call__(
        self, hidden: Tensor, context: CrossContext, all_reduce: Callable[[Tensor], Tensor]
    ) -> Tensor:
        rows = hidden[context.rows]
        queries = self._queries(self._attention_norm(rows)).view(len(rows), -1, self._head_dim)
        attended = all_reduce(self._output(self._attend(self._query_norm(queries), context).flatten(1)))
        # Not a product with the gate, through which an overflow in a shut row would come as NaN.
        rows = torch.where(context.attention_gate, rows + attended * self._attention_gate, rows)
        mixed = all_reduce(self._mlp(self._mlp_norm(rows)))
        rows = torch.where(context.mlp_gate, rows + mixed * self._mlp_gate, rows)
        return hidden.index_copy_(0, context.rows, rows)

    def _attend(self, queries: Tensor, context: CrossContext) -> Tensor:
        cache, row = context.cache, context.num_decoding
        parts = [cache.attend(self._index, context.plan, queries[:row], None)] if context.plan else []
        for read, pages in context.ranges:
            own = queries[row : row + read.num_rows]
            parts.append(
                cache.attend_range(self._index, pages, range(read.start, read.stop), own, None, False)
            )
            row += read.num_rows
        return torch.cat(parts)
