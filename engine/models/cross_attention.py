"""Llama 3.2 Vision's gated cross-attention layers, over their own pool of pages."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device.forward_batch import CrossSegment, Segment
from ..device.tensors import upload
from ..kernels.attention import AttentionBackend, AttentionMetadata
from ..kernels.kv_pool import Slots
from ..planning.shape import Shard
from .backbone import AllReduce
from .layers import Mlp, RmsNorm, cache_spec, channels, column_parallel, head_columns, row_parallel
from .loader import WeightLoader


class CrossContext(NamedTuple):
    """What the cross-attention layers of one forward pass share. Rows without images skip those layers."""

    attention: AttentionBackend
    rows: Tensor
    attention_gate: Tensor  # bool [rows, 1]
    mlp_gate: Tensor
    num_decoding: int  # the first rows, which the back end serves in one call
    metadata: AttentionMetadata | None
    ranges: list[tuple[CrossSegment, Tensor]]  # the other rows, each segment with its pages


def cross_context(attention: AttentionBackend, segments: list[CrossSegment]) -> CrossContext:
    decoding = [segment for segment in segments if segment.num_rows == 1 and segment.start == 0]
    others = [segment for segment in segments if segment.num_rows > 1 or segment.start > 0]
    ordered = decoding + others
    rows = np.concatenate([segment.first_row + np.arange(segment.num_rows) for segment in ordered])
    follows_image = np.concatenate(
        [np.full(segment.num_rows, not segment.precedes_images) for segment in ordered]
    )
    mlp_gate = upload(follows_image[:, None], attention.pool.device)
    return CrossContext(
        attention=attention,
        rows=upload(rows, attention.pool.device),
        attention_gate=torch.ones_like(mlp_gate),
        mlp_gate=mlp_gate,
        num_decoding=len(decoding),
        # A single query at the last slot sees every slot, so causal attention gives the same answer.
        metadata=attention.metadata(
            [Segment(segment.pages, segment.stop - 1, segment.stop) for segment in decoding]
        )
        if decoding
        else None,
        ranges=[(segment, upload(np.array(segment.pages), attention.pool.device)) for segment in others],
    )


class CrossAttentionLayer:
    def __init__(self, module: Any, index: int, shard: Shard, loader: WeightLoader) -> None:
        attention, head_dim = module.cross_attn, shard.shape.head_dim
        kv_channels = channels(shard.kv_heads, head_dim)
        self.cache_spec = cache_spec(attention, shard)
        self._index = index
        self._head_dim = head_dim
        self._queries = column_parallel(loader, [(attention.q_proj, head_columns(shard))])
        self._keys_values = column_parallel(
            loader, [(attention.k_proj, kv_channels), (attention.v_proj, kv_channels)]
        )
        self._query_norm = RmsNorm(attention.q_norm, loader)
        self._key_norm = RmsNorm(attention.k_norm, loader)
        self._output = row_parallel(loader, attention.o_proj, head_columns(shard), shard)
        self._attention_norm = RmsNorm(module.input_layernorm, loader)
        self._mlp_norm = RmsNorm(module.post_attention_layernorm, loader)
        self._mlp = Mlp(module.mlp, shard, loader)
        self._attention_gate = loader.tensor(module.cross_attn_attn_gate).tanh()
        self._mlp_gate = loader.tensor(module.cross_attn_mlp_gate).tanh()

    def store_images(self, attention: AttentionBackend, slots: Slots, image_states: Tensor) -> None:
        heads = self._keys_values(image_states).view(len(image_states), -1, self._head_dim)
        keys, values = heads.chunk(2, dim=1)
        attention.pool.write(self._index, slots, self._key_norm(attention.pointwise, keys), values)

    def __call__(self, hidden: Tensor, context: CrossContext, all_reduce: AllReduce) -> Tensor:
        pointwise, rows = context.attention.pointwise, hidden[context.rows]
        queries = self._queries(self._attention_norm(pointwise, rows)).view(len(rows), -1, self._head_dim)
        attended = self._attend(self._query_norm(pointwise, queries), context)
        attended = all_reduce(self._output(attended.flatten(1)))
        # `where`, since multiplying by a closed gate would turn an overflow in that row into NaN.
        rows = torch.where(context.attention_gate, rows + attended * self._attention_gate, rows)
        mixed = all_reduce(self._mlp(pointwise, self._mlp_norm(pointwise, rows)))
        rows = torch.where(context.mlp_gate, rows + mixed * self._mlp_gate, rows)
        return hidden.index_copy_(0, context.rows, rows)

    def _attend(self, queries: Tensor, context: CrossContext) -> Tensor:
        attention, row = context.attention, context.num_decoding
        parts = [attention.attend(self._index, context.metadata, queries[:row])] if context.metadata else []
        for segment, pages in context.ranges:
            own = queries[row : row + segment.num_rows]
            parts.append(attention.attend_range(self._index, pages, range(segment.start, segment.stop), own))
            row += segment.num_rows
        return torch.cat(parts)
