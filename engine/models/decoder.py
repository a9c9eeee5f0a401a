"""One rank's share of a language model's layers, with the cache that they read and write."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...contract.model import Capacity
from ..device.forward_batch import ForwardBatch
from ..device.tensors import upload
from ..kernels.attention import CacheShape, PagedCache
from ..kernels.kv_pool import FIRST_JOB_PAGE, NULL_PAGE
from ..kernels.linear import WeightLoader
from ..planning.shape import Shard
from .cross_attention import CrossAttentionLayer, CrossContext, cross_context
from .layers import ForwardContext, Norm, SelfAttentionLayer


class Decoder:
    cache: PagedCache
    cross_cache: PagedCache | None = None

    def __init__(
        self, text_model: Any, share: Shard, loader: WeightLoader, *, sees_images: bool = True
    ) -> None:
        self.share = share
        self.device, self.dtype = loader.device, loader.dtype
        self.all_reduce: Callable[[Tensor], Tensor] = lambda part: part
        self._layers: list[SelfAttentionLayer | CrossAttentionLayer] = []
        self._cross_layers: list[CrossAttentionLayer] = []
        for module in text_model.layers:
            if not hasattr(module, "cross_attn"):
                index = len(self._layers) - len(self._cross_layers)
                window = _window(module.self_attn, text_model.config)
                self._layers.append(SelfAttentionLayer(module, index, window, share, loader))
            elif sees_images:
                self._cross_layers.append(CrossAttentionLayer(module, len(self._cross_layers), share, loader))
                self._layers.append(self._cross_layers[-1])
        self._norm = Norm(text_model.norm, loader)
        self._rotary = copy.deepcopy(text_model.rotary_emb).to(self.device)
        self._float32 = torch.zeros((), device=self.device)  # tells `_rotary` its device and dtype

    @property
    def cache_bytes(self) -> int:
        return sum(cache.storage.nbytes for cache in (self.cache, self.cross_cache) if cache)

    def cache_shape(self, num_layers: int, num_pages: int, page_size: int) -> CacheShape:
        heads = len(self.share.heads), len(self.share.kv_heads), self.share.shape.head_dim
        return CacheShape(num_layers, num_pages, page_size, *heads)

    def allocate(self, backend: type[PagedCache], capacity: Capacity) -> None:
        def pool(num_layers: int, num_pages: int) -> PagedCache:
            cache = backend(
                self.cache_shape(num_layers, num_pages, capacity.page_size), self.dtype, self.device
            )
            cache.clear([NULL_PAGE])
            return cache

        self.cache = pool(self.share.shape.num_layers, FIRST_JOB_PAGE + capacity.num_pages)
        if self._cross_layers:
            self.cross_cache = pool(len(self._cross_layers), 1 + capacity.num_cross_pages)

    def run(self, layout: ForwardBatch, inputs: Tensor, image_states: Tensor | None = None) -> Tensor:
        """Final hidden states [rows, hidden_size]. Further columns of `inputs` are per-layer inputs."""
        self.prepare(layout, image_states)
        slots = self.cache.locate(layout.reads).unbind()
        rotation = self.rotation(layout.positions)
        context = ForwardContext(self.cache, self.cache.plan(layout.reads), slots, rotation, self.all_reduce)
        cross = None
        if self.cross_cache and layout.cross_segments:
            cross = cross_context(self.cross_cache, layout.cross_segments)
        return self.compute(inputs, context, cross, layout.depth)

    def prepare(self, layout: ForwardBatch, image_states: Tensor | None) -> None:
        """The cache's housekeeping that comes before a pass."""
        self.cache.clear(layout.fresh_pages)
        if self.cross_cache and image_states is not None:
            self.cross_cache.clear([page for load in layout.image_segments for page in load.pages])
            slots = self.cross_cache.locate(layout.image_segments).unbind()
            for layer in self._cross_layers:
                layer.load(self.cross_cache, slots, image_states)

    def rotation(self, positions: list[list[int]]) -> Tensor:
        position_ids = upload(np.array(positions), self.device)
        cos, sin = self._rotary(self._float32, position_ids if len(positions) == 1 else position_ids[:, None])
        half = self.share.shape.head_dim // 2
        return torch.complex(cos[0, :, None, :half], sin[0, :, None, :half])

    def compute(
        self, inputs: Tensor, context: ForwardContext, cross: CrossContext | None, depth: int | None = None
    ) -> Tensor:
        """Device work alone, with no copy from the host and no wait, so that a CUDA graph can hold it."""
        hidden, *layer_inputs = inputs.split(self.share.shape.hidden_size, dim=1)
        hidden = hidden.clone(memory_format=torch.contiguous_format)
        for number, layer in enumerate(self._layers[:depth]):
            if isinstance(layer, SelfAttentionLayer):
                hidden = layer(hidden, context)
            elif cross:
                hidden = layer(hidden, cross, self.all_reduce)
            if number < len(layer_inputs):
                hidden += layer_inputs[number]
        return self._norm(hidden)


def _window(attention: Any, config: Any) -> int | None:
    # Qwen decides layer by layer; Mistral once for all.
    if hasattr(attention, "sliding_window"):
        window: int | None = attention.sliding_window
        return window
    return config.sliding_window if config.model_type == "mistral" else None
