"""Runs one step of an embedding model: compute the chunks' hidden states, and pool them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..batch import pack
from ..models.model import LanguageModel
from ..planning.shape import DecoderShape
from ..scheduling.sequence import Sequence
from ..scheduling.step import MEMORY_BOUND_ROWS, Chunk, Result, Step
from .pooler import Pooler


class TextModel(Protocol):
    device: torch.device
    dtype: torch.dtype
    shape: DecoderShape
    num_embeddings: int

    def hidden_states(self, step: Step) -> tuple[Tensor, ...]:
        """Each chunk's [rows, hidden_size]."""


class Decoder:
    """The fused decoder with its cache, so a long input takes several steps."""

    def __init__(self, model: LanguageModel) -> None:
        self.device, self.dtype, self.shape = model.device, model.dtype, model.shape
        self.num_embeddings = model.num_embeddings
        self._model = model

    def hidden_states(self, step: Step) -> tuple[Tensor, ...]:
        hidden = self._model.run(*pack(self._model, step, {}, 0))
        return tuple(hidden.split([stop - start for _, start, stop in step.chunks]))


@dataclass(frozen=True)
class EmbeddingRunner:
    model: TextModel
    pooler: Pooler
    inject_faults: Callable[[list[Chunk], tuple[Tensor, ...]], None] | None = None

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @property
    def num_sampleable(self) -> int:
        return self.model.num_embeddings

    def run(self, step: Step) -> Result:
        own_rows = self.model.hidden_states(step)
        if self.inject_faults:
            self.inject_faults(step.chunks, own_rows)
        return Result(step, self.pooler(step.chunks, own_rows))

    def flops(self, step: Step) -> float:
        shape = self.model.shape
        num_pairs = sum((stop - start) * stop for _, start, stop in step.chunks)
        attention = 4.0 * num_pairs * shape.num_layers * shape.num_heads * shape.head_dim
        return attention + 2 * shape.num_weights * max(step.num_tokens, MEMORY_BOUND_ROWS)

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        return {}
