"""The backbone for Llama-type decoders: transformers' weights, run by our own fused layers."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..device.forward_batch import ForwardBatch
from ..device.tensors import upload
from ..kernels.linear import Linear
from ..planning.shape import Shard
from .backbone import AllReduce, Backbone, KVCache
from .cross_attention import CrossAttentionLayer, CrossContext, cross_context
from .layers import ForwardContext, RmsNorm, SelfAttentionLayer
from .loader import LookUp, WeightLoader


class FusedDecoder(Backbone):
    is_batch_invariant = True

    def __init__(
        self, checkpoint: Any, shard: Shard, loader: WeightLoader, *, sees_images: bool = True
    ) -> None:
        """Without `sees_images`, cross-attention layers are left out."""
        self.device, self.dtype, self.shape = loader.device, loader.dtype, shard.shape
        text_model = checkpoint.get_decoder()
        self._layers: list[SelfAttentionLayer | CrossAttentionLayer] = []
        self._cross_layers: list[CrossAttentionLayer] = []
        for module in text_model.layers:
            if not hasattr(module, "cross_attn"):
                index = len(self._layers) - len(self._cross_layers)
                window = _window(module.self_attn, text_model.config)
                self._layers.append(SelfAttentionLayer(module, index, window, shard, loader))
            elif sees_images:
                self._cross_layers.append(CrossAttentionLayer(module, len(self._cross_layers), shard, loader))
                self._layers.append(self._cross_layers[-1])
        self.cache_specs = [layer.cache_spec for layer in self._layers if layer not in self._cross_layers]
        self.cross_cache_specs = [layer.cache_spec for layer in self._cross_layers]
        self._norm = RmsNorm(text_model.norm, loader)
        self._array_layers: Callable[[Tensor, ForwardContext, int], Tensor] | None = None
        if shard.num_ranks == 1 and all(kernel.packs for kernel in loader.kernels):
            from .array_layers import ArrayLayers  # imports only where the kernels compile

            own = [layer for layer in self._layers if isinstance(layer, SelfAttentionLayer)]
            self._array_layers = ArrayLayers(own, self._norm)
        self._rotary = copy.deepcopy(text_model.rotary_emb).to(self.device)
        self._float32 = torch.zeros((), device=self.device)  # tells `_rotary` its device and dtype

        table, head_module = checkpoint.get_input_embeddings().weight, checkpoint.get_output_embeddings()
        head = head_module and head_module.weight  # an embedding model has none
        self.num_embeddings, self.num_logits = len(table), len(table if head is None else head)
        self._look_up: LookUp | None = None
        self._head: Linear | None = None
        if shard.rank == 0:
            self._look_up, self._head = loader.embeddings(table, head)

    def embed(self, token_ids: list[int]) -> Tensor:
        assert self._look_up is not None
        return self._look_up(upload(np.array(token_ids), self.device)).to(self.dtype)

    def run(
        self,
        cache: KVCache,
        all_reduce: AllReduce,
        batch: ForwardBatch,
        inputs: Tensor,
        image_states: Tensor | None,
    ) -> Tensor:
        self.prepare_cache(cache, batch, image_states)
        attention = cache.attention
        slots = attention.pool.locate(batch.segments).unbind()
        rotation = self.rotation(batch.positions)
        context = ForwardContext(attention, attention.metadata(batch.segments), slots, rotation, all_reduce)
        cross = None
        if cache.cross_attention and batch.cross_segments:
            cross = cross_context(cache.cross_attention, batch.cross_segments)
        return self.run_layers(inputs, context, cross, batch.depth)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head is not None
        return self._head(hidden).to(torch.float32)

    def prepare_cache(self, cache: KVCache, batch: ForwardBatch, image_states: Tensor | None) -> None:
        """Zero the batch's new pages, and write its new images to the cross-attention pool."""
        cache.attention.pool.clear(batch.fresh_pages)
        if cache.cross_attention and image_states is not None:
            pool = cache.cross_attention.pool
            pool.clear([page for segment in batch.image_segments for page in segment.pages])
            slots = pool.locate(batch.image_segments).unbind()
            for layer in self._cross_layers:
                layer.store_images(cache.cross_attention, slots, image_states)

    def rotation(self, positions: list[list[int]]) -> Tensor:
        """RoPE's angles at these positions, as complex numbers [rows, 1, head_dim / 2]."""
        position_ids = upload(np.array(positions), self.device)
        cos, sin = self._rotary(self._float32, position_ids if len(positions) == 1 else position_ids[:, None])
        half = self.shape.head_dim // 2
        return torch.complex(cos[0, :, None, :half], sin[0, :, None, :half])

    def run_layers(
        self, inputs: Tensor, context: ForwardContext, cross: CrossContext | None, depth: int | None = None
    ) -> Tensor:
        """Device work alone, with no copy from the host and no wait, so that a CUDA graph can hold it."""
        hidden, *layer_inputs = inputs.split(self.shape.hidden_size, dim=1)
        hidden = context.attention.pointwise.residual(hidden)
        if self._array_layers and context.attention.needs_head_major and not (cross or layer_inputs):
            depth = sum(isinstance(layer, SelfAttentionLayer) for layer in self._layers[:depth])
            return self._array_layers(hidden, context, depth)
        update = None  # the last MLP's output, which is yet to be added
        for number, layer in enumerate(self._layers[:depth]):
            if isinstance(layer, SelfAttentionLayer):
                update = layer(hidden, update, context)
            elif cross:
                hidden, update = layer(_added(hidden, update), cross, context.all_reduce), None
            if number < len(layer_inputs):
                hidden, update = _added(hidden, update), layer_inputs[number]
        return self._norm(context.attention.pointwise, hidden, update)


def _added(hidden: Tensor, update: Tensor | None) -> Tensor:
    return hidden if update is None else hidden.add_(update)


def _window(attention: Any, config: Any) -> int | None:
    # Qwen decides layer by layer; Mistral once for all.
    if hasattr(attention, "sliding_window"):
        window: int | None = attention.sliding_window
        return window
    return config.sliding_window if config.model_type == "mistral" else None
