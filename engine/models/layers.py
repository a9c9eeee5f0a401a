"""The layers of a Llama-type decoder, made from transformers' weights and fused for inference.

`parity.py` holds them to transformers' own at first start.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import AttentionMetadata, PagedCache
from ..kernels.linear import Linear, WeightLoader
from ..planning.shape import Shard


class ForwardContext(NamedTuple):
    """What all the self-attention layers of one forward pass share."""

    cache: PagedCache
    plan: AttentionMetadata
    slots: tuple[Tensor, ...]
    rotation: Tensor  # complex [rows, 1, head_dim / 2]
    all_reduce: Callable[[Tensor], Tensor]


class Norm:
    def __init__(self, module: Any, loader: WeightLoader, order: Tensor | None = None) -> None:
        self._weight = loader.tensor(module.weight if order is None else module.weight[order])
        self._norm = loader.pointwise.norm
        self._epsilon = module.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        return self._norm(rows, self._weight, self._epsilon)


class Mlp:
    def __init__(self, module: Any, share: Shard, loader: WeightLoader) -> None:
        self._gate_up = fused(loader, [(module.gate_proj, share.columns), (module.up_proj, share.columns)])
        self._down = partial_sum(loader, module.down_proj, share.columns, share)
        self._gate = loader.pointwise.gate

    def __call__(self, rows: Tensor) -> Tensor:
        return self._down(self._gate(self._gate_up(rows)))


class SelfAttentionLayer:
    def __init__(
        self, module: Any, index: int, window: int | None, share: Shard, loader: WeightLoader
    ) -> None:
        attention, head_dim = module.self_attn, share.shape.head_dim
        self._index = index
        self._window = window
        self._num_heads = [len(share.heads), len(share.kv_heads), len(share.kv_heads)]
        self._head_dim = head_dim

        # transformers rotates channel i with channel i + head_dim / 2. With each such pair side by side,
        # in queries and keys alike, the rotation is one complex product and the scores are unchanged.
        paired = torch.arange(head_dim).view(2, -1).T.flatten()
        self._qkv = fused(
            loader,
            [
                (attention.q_proj, channels(share.heads, head_dim, paired)),
                (attention.k_proj, channels(share.kv_heads, head_dim, paired)),
                (attention.v_proj, channels(share.kv_heads, head_dim)),
            ],
        )
        self._qk_norms = None
        if hasattr(attention, "q_norm"):
            self._qk_norms = Norm(attention.q_norm, loader, paired), Norm(attention.k_norm, loader, paired)
        self._output = partial_sum(loader, attention.o_proj, head_columns(share), share)
        self._attention_norm = Norm(module.input_layernorm, loader)
        self._mlp_norm = Norm(module.post_attention_layernorm, loader)
        self._mlp = Mlp(module.mlp, share, loader)

    def __call__(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """`hidden` is [rows, hidden_size], and is updated in place."""
        heads = self._qkv(self._attention_norm(hidden)).view(hidden.shape[0], -1, self._head_dim)
        if self._qk_norms:
            for norm, some in zip(
                self._qk_norms, heads.split_with_sizes(self._num_heads, dim=1), strict=False
            ):
                some.copy_(norm(some))
        queries = context.cache.store(self._index, context.slots, heads, context.rotation)
        attended = context.cache.attend(self._index, context.plan, queries, self._window)
        hidden.add_(context.all_reduce(self._output(attended.flatten(1))))
        return hidden.add_(context.all_reduce(self._mlp(self._mlp_norm(hidden))))


def channels(heads: Iterable[int], head_dim: int, order: Tensor | None = None) -> Tensor:
    within = torch.arange(head_dim) if order is None else order
    return torch.cat([head * head_dim + within for head in heads])


def head_columns(share: Shard) -> slice:
    return slice(share.heads.start * share.shape.head_dim, share.heads.stop * share.shape.head_dim)


def fused(loader: WeightLoader, parts: list[tuple[Any, Tensor | slice]]) -> Linear:
    """One product for the chosen output rows of several linear modules."""
    weight = torch.cat([module.weight[rows] for module, rows in parts])
    if parts[0][0].bias is None:
        return loader.product(weight)
    return loader.product(weight, torch.cat([module.bias[rows] for module, rows in parts]))


def partial_sum(loader: WeightLoader, module: Any, columns: slice, share: Shard) -> Linear:
    """This rank's term of a product whose inputs are divided among the ranks."""
    return loader.product(module.weight[:, columns], module.bias if share.rank == 0 else None)
