"""A BERT-type encoder: transformers' own modules, with our linear kernels. It keeps no cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ..device.tensors import upload
from ..models.loader import WeightLoader
from ..models.modules import load_module
from ..planning.shape import DecoderShape
from ..scheduling.sequence import Sequence
from ..scheduling.step import Step

_MAX_PADDING = 0.25  # as a share of the real tokens in one forward pass


class Encoder:
    def __init__(self, checkpoint: Any, shape: DecoderShape, loader: WeightLoader) -> None:
        """Replaces the weights inside `checkpoint` by loaded ones."""
        self.device, self.dtype, self.shape = loader.device, loader.dtype, shape
        self.num_embeddings = len(checkpoint.get_input_embeddings().weight)
        load_module(checkpoint, loader)
        self.num_bytes, self.matrix_kernel = loader.num_bytes, loader.matrix_kernel
        checkpoint.config.use_cache = False
        self._checkpoint = checkpoint
        # RoBERTa numbers its positions by looking for this token.
        self._pad_id = getattr(checkpoint.config, "pad_token_id", None) or 0

    def hidden_states(self, step: Step) -> tuple[Tensor, ...]:
        own_rows: dict[Sequence, Tensor] = {}
        for group in _of_similar_length(step.sequences):
            token_ids = np.full((len(group), len(group[0])), self._pad_id, np.int64)
            mask = np.zeros_like(token_ids)
            for row, sequence in enumerate(group):
                token_ids[row, : len(sequence)], mask[row, : len(sequence)] = sequence.token_ids, 1
            hidden = self._checkpoint(
                input_ids=upload(token_ids, self.device), attention_mask=upload(mask, self.device)
            ).last_hidden_state
            own_rows |= {
                sequence: rows[: len(sequence)] for sequence, rows in zip(group, hidden, strict=True)
            }
        return tuple(own_rows[chunk.sequence] for chunk in step.chunks)


def _of_similar_length(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    """Groups that need little padding, each with its longest first."""
    group: list[Sequence] = []
    num_tokens = 0
    for sequence in sorted(sequences, key=len, reverse=True):
        if group and (len(group) + 1) * len(group[0]) > (1 + _MAX_PADDING) * (num_tokens + len(sequence)):
            yield group
            group, num_tokens = [], 0
        group.append(sequence)
        num_tokens += len(sequence)
    yield group
