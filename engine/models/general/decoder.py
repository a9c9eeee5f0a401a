"""Runs transformers' own model on one packed row of tokens, with our attention and matrix products."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....contract.model import context_length_of
from ...device.forward_batch import ForwardBatch
from ...device.tensors import upload
from ...families.base import Family
from ...kernels.attention_step import AttentionStep
from ...kernels.choice import choose_linear
from ...planning.invariance import InvariantFunctions
from ...planning.module_copy import SplitModel, first_layers
from ...planning.tracing import trace_model
from ..backbone import AllReduce, Backbone, KVCache
from ..loader import WeightLoader
from .attention import forward_pass
from .loading import LoadingCopier
from .recurrent import RecurrentStep


class GeneralDecoder(Backbone):
    def __init__(self, checkpoint: Any, loader: WeightLoader, family: Family) -> None:
        self.device, self.dtype = loader.device, loader.dtype
        trace = trace_model(checkpoint)  # again, since the skeleton had no values for the sinks
        self.state_size, self._state_shapes = trace.state_size, trace.state_shapes
        self.shape, self.cross_cache_specs = trace.shape, []
        self.cache_specs = [
            spec._replace(has_bidirectional_images=layer in family.bidirectional_layers)
            for layer, spec in enumerate(trace.cache_specs)
        ]
        self._replaced_ids = family.replaced_ids
        context_length = context_length_of(checkpoint.config.get_text_config())
        assert context_length is not None
        self._last_position = context_length - 1
        copier = LoadingCopier(checkpoint, loader)
        self._model, self._rows_dtype = SplitModel(checkpoint, copier), copier.dtype
        self.is_batch_invariant = copier.is_batch_invariant and not trace.audit.varying
        self._functions: AbstractContextManager[Any] = nullcontext()
        if self.is_batch_invariant and trace.audit.needs_replacements:  # which slow every call down a little
            kernel = choose_linear("cpu", torch.float32, torch.float32)
            self._functions = InvariantFunctions(
                {each: kernel.prepare(each, None) for each in copier.matrices}
            )
        self.num_embeddings, self._input_width = checkpoint.get_input_embeddings().weight.shape
        self.num_logits = len(checkpoint.get_output_embeddings().weight)

    def embed(self, token_ids: list[int]) -> Tensor:
        inputs: Tensor = self._model.embed(self._upload_ids(token_ids))
        return inputs

    def run(
        self,
        cache: KVCache,
        all_reduce: AllReduce,
        batch: ForwardBatch,
        inputs: Tensor,
        image_states: Tensor | None,
    ) -> Tensor:
        token_ids = self._upload_ids(batch.token_ids or [0] * len(inputs))
        # A text can outgrow a draft's table of positions, as in GPT-2. That only makes its guesses worse.
        positions = upload(np.minimum(batch.positions, self._last_position), self.device)
        position_ids = positions if len(positions) == 1 else positions[:, None]
        inputs, *layer_inputs = inputs.to(self._rows_dtype).split(self._input_width, dim=1)
        arguments: dict[str, Any] = {}
        if layer_inputs:  # under the names that Qwen3-VL gave them
            every_row = torch.ones(1, len(inputs), dtype=torch.bool, device=self.device)
            arguments = {"deepstack_visual_embeds": layer_inputs, "visual_pos_masks": every_row}
        recurrence = RecurrentStep(self._state_shapes, cache.attention.pool, batch.segments)
        with (
            forward_pass(batch, AttentionStep(cache.attention, batch), recurrence),
            first_layers(self._model.decoder, batch.depth),
            self._functions,
        ):
            return self._model.run(token_ids, inputs, position_ids, **arguments)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._functions:
            return self._model.logits(hidden.to(self._rows_dtype)).to(torch.float32)

    def _upload_ids(self, token_ids: list[int]) -> Tensor:
        return upload(np.array([self._replaced_ids.get(each, each) for each in token_ids]), self.device)
