"""What the engine needs from a language model, whatever its layers are."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..device.forward_batch import ForwardBatch
from ..kernels.attention import AttentionBackend
from ..kernels.kv_pool import CacheSpec
from ..planning.shape import DecoderShape

AllReduce = Callable[[Tensor], Tensor]  # sums a tensor over the ranks


class KVCache(NamedTuple):
    """A backbone's pools, each behind the back end that attends to it."""

    attention: AttentionBackend
    cross_attention: AttentionBackend | None  # its pool holds the keys and values of images

    @property
    def num_bytes(self) -> int:
        return sum(backend.pool.storage.nbytes for backend in self if backend)


class Backbone(ABC):
    """One rank's weights and the arithmetic on them. Only rank 0 embeds and gives logits.

    It holds no cache and knows no other rank, so the launcher builds it once and every engine inherits it.
    """

    device: torch.device
    dtype: torch.dtype
    shape: DecoderShape
    num_embeddings: int
    num_logits: int
    cache_specs: list[CacheSpec]  # one for each self-attention layer
    cross_cache_specs: list[CacheSpec]  # one for each cross-attention layer
    is_batch_invariant = False  # whether it is so whenever its products and its attention back end are
    state_size = 0  # how many numbers its recurrent layers keep for a sequence

    @abstractmethod
    def embed(self, token_ids: list[int]) -> Tensor:
        """Gives [rows, hidden_size]."""

    @abstractmethod
    def run(
        self,
        cache: KVCache,
        all_reduce: AllReduce,
        batch: ForwardBatch,
        inputs: Tensor,
        image_states: Tensor | None,
    ) -> Tensor:
        """Cache the batch's keys and values, and give the final hidden states [rows, hidden_size].

        Columns of `inputs` past the hidden size are image features, one block to add after each early layer.
        `image_states` go into the cross-attention pool, at `batch.image_segments`.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Gives float32 [rows, num_logits]."""
