"""The layers of a Llama-type decoder, made from transformers' weights and fused for inference.

At first start, `checks/parity.py` compares their output with transformers'.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import AttentionBackend, AttentionMetadata
from ..kernels.kv_pool import CacheSpec, Slots
from ..kernels.linear import Linear
from ..kernels.pointwise import HeadNorms, Pointwise
from ..planning.shape import Shard
from .backbone import AllReduce
from .loader import WeightLoader


class ForwardContext(NamedTuple):
    """What all the self-attention layers of one forward pass share."""

    attention: AttentionBackend
    metadata: AttentionMetadata
    slots: Slots
    rotation: Tensor  # complex [rows, 1, head_dim / 2]
    all_reduce: AllReduce


class RmsNorm:
    def __init__(self, module: Any, loader: WeightLoader) -> None:
        self.weight = loader.tensor(module.weight)
        self.epsilon = module.variance_epsilon

    def __call__(self, pointwise: Pointwise, rows: Tensor, update: Tensor | None = None) -> Tensor:
        """`update` is first added to `rows`, in place."""
        if update is None:
            return pointwise.norm(rows, self.weight, self.epsilon)
        return pointwise.add_norm(rows, update, self.weight, self.epsilon)


class Mlp:
    def __init__(self, module: Any, shard: Shard, loader: WeightLoader) -> None:
        self.gate_up = column_parallel(
            loader, [(module.gate_proj, shard.columns), (module.up_proj, shard.columns)]
        )
        self.down = row_parallel(loader, module.down_proj, shard.columns, shard)

    def __call__(self, pointwise: Pointwise, rows: Tensor) -> Tensor:
        return self.down(pointwise.gate(self.gate_up(rows)))


class SelfAttentionLayer:
    def __init__(
        self, module: Any, index: int, window: int | None, shard: Shard, loader: WeightLoader
    ) -> None:
        attention, head_dim = module.self_attn, shard.shape.head_dim
        self._index = index
        self.cache_spec = cache_spec(attention, shard, window)
        self._head_dim = head_dim

        # transformers rotates channel i with channel i + head_dim / 2. With each such pair side by side,
        # in queries and keys alike, the rotation is one complex product and the scores are unchanged.
        paired = torch.arange(head_dim).view(2, -1).T.flatten()
        self.qkv = column_parallel(
            loader,
            [
                (attention.q_proj, channels(shard.heads, head_dim, paired)),
                (attention.k_proj, channels(shard.kv_heads, head_dim, paired)),
                (attention.v_proj, channels(shard.kv_heads, head_dim)),
            ],
        )
        self.head_norms = None
        if hasattr(attention, "q_norm"):
            self.head_norms = HeadNorms(
                loader.tensor(attention.q_norm.weight[paired]),
                loader.tensor(attention.k_norm.weight[paired]),
                float(attention.q_norm.variance_epsilon),
            )
        self.output = row_parallel(loader, attention.o_proj, head_columns(shard), shard)
        self.attention_norm = RmsNorm(module.input_layernorm, loader)
        self.mlp_norm = RmsNorm(module.post_attention_layernorm, loader)
        self.mlp = Mlp(module.mlp, shard, loader)

    def __call__(self, hidden: Tensor, update: Tensor | None, context: ForwardContext) -> Tensor:
        """`hidden` is the residual stream [rows, hidden_size], and changes in place.

        A layer does not add its MLP's output but returns it. It is the next layer's `update`, which that
        layer's first norm adds in the same kernel.
        """
        attention, pointwise = context.attention, context.attention.pointwise
        heads = self.qkv(self.attention_norm(pointwise, hidden, update))
        heads = heads.view(hidden.shape[0], -1, self._head_dim)
        queries = pointwise.rope_and_store(
            heads, context.rotation, attention.pool, self._index, context.slots, self.head_norms
        )
        attended = attention.attend(self._index, context.metadata, queries)
        update = context.all_reduce(self.output(attended.flatten(1)))
        return context.all_reduce(self.mlp(pointwise, self.mlp_norm(pointwise, hidden, update)))


def cache_spec(attention: Any, shard: Shard, window: int | None = None) -> CacheSpec:
    return CacheSpec(len(shard.heads), len(shard.kv_heads), shard.shape.head_dim, attention.scaling, window)


def channels(heads: Iterable[int], head_dim: int, order: Tensor | None = None) -> Tensor:
    """The output rows of a projection that belong to these heads, each head's in the given order."""
    within = torch.arange(head_dim) if order is None else order
    return torch.cat([head * head_dim + within for head in heads])


def head_columns(shard: Shard) -> slice:
    return slice(shard.heads.start * shard.shape.head_dim, shard.heads.stop * shard.shape.head_dim)


def column_parallel(loader: WeightLoader, parts: list[tuple[Any, Tensor | slice]]) -> Linear:
    """One linear layer that gives the chosen output rows of several modules."""
    weight = loader.joined([loader.rows(module.weight, rows) for module, rows in parts])
    if parts[0][0].bias is None:
        return loader.linear(weight)
    return loader.linear(weight, torch.cat([module.bias[rows] for module, rows in parts]))


def row_parallel(loader: WeightLoader, module: Any, columns: slice, shard: Shard) -> Linear:
    """This rank's input columns of a module. An all-reduce of the ranks' outputs gives the whole."""
    return loader.linear(module.weight[:, columns], module.bias if shard.rank == 0 else None)
