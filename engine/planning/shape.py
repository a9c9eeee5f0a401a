"""A decoder's dimensions, and each rank's shard of them."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DecoderShape:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_layers: int  # with self-attention
    num_cross_layers: int
    num_traced_weights: int | None = None  # if the layers are not Llama's

    @classmethod
    def of(cls, text_config: Any) -> "DecoderShape":
        num_heads = text_config.num_attention_heads
        num_cross_layers = len(getattr(text_config, "cross_attention_layers", None) or ())
        return cls(
            hidden_size=text_config.hidden_size,
            intermediate_size=getattr(text_config, "intermediate_size", None) or text_config.hidden_dim,
            num_heads=num_heads,
            num_kv_heads=getattr(text_config, "num_key_value_heads", None) or num_heads,
            head_dim=getattr(text_config, "head_dim", None) or text_config.hidden_size // num_heads,
            num_layers=text_config.num_hidden_layers - num_cross_layers,
            num_cross_layers=num_cross_layers,
        )

    @property
    def num_weights(self) -> int:
        """How many weights of the layers' matrices a token meets."""
        num_layers = self.num_layers + self.num_cross_layers
        return self.num_traced_weights or Shard(self).num_layer_weights * num_layers


@dataclass(frozen=True)
class Shard:
    """The attention heads and MLP columns that one tensor-parallel rank computes."""

    shape: DecoderShape
    rank: int = 0
    num_ranks: int = 1

    @property
    def heads(self) -> range:
        count = self.shape.num_heads // self.num_ranks
        return range(self.rank * count, (self.rank + 1) * count)

    @property
    def kv_heads(self) -> list[int]:
        """The KV heads that its query heads read. One that several ranks read is replicated."""
        group_size = self.shape.num_heads // self.shape.num_kv_heads
        needed = [head // group_size for head in self.heads]
        # If the shard cuts through a group, a KV head is repeated so that each serves as many query heads.
        return needed[:: math.gcd(group_size, len(needed))]

    @property
    def columns(self) -> "slice[int, int, None]":
        size = self.shape.intermediate_size
        return slice(size * self.rank // self.num_ranks, size * (self.rank + 1) // self.num_ranks)

    @property
    def num_layer_weights(self) -> int:
        """How many weights this shard of one layer's matrices has."""
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * self.shape.head_dim
        return self.shape.hidden_size * (attention + 3 * (self.columns.stop - self.columns.start))
