"""Chooses the attention back end and captures the graphs. Ranks call these together.

Only the first engine chooses. A later one takes the baseline's paths or fails to start, since a passing lack
of memory would otherwise leave it slow for life.
"""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from ...contract.errors import StartupError
from ...contract.messages import Baseline
from ...contract.model import Capacity
from ..models.graphs import DecodeGraphs
from ..models.weights import Weights
from ..planning.config import EngineConfig
from .attention import PagedCache
from .attention_check import check_backend
from .cpu import has_kernels
from .cuda.attention import FlashAttnCache, TorchVarlenCache, VarlenCache
from .fallback import KernelChecks


def fast_backends(device: str, dtype: torch.dtype) -> list[type[PagedCache]]:
    """Those that may work here, fastest first. `PagedCache` itself works everywhere."""
    if has_kernels(device, dtype):
        from .cpu.attention import InPlaceCache

        return [InPlaceCache]
    if device == "cpu" or dtype == torch.float32:
        return []
    return [FlashAttnCache, TorchVarlenCache] if find_spec("flash_attn") else [TorchVarlenCache]


def choose_backend(
    config: EngineConfig, weights: Weights, checks: KernelChecks, baseline: Baseline | None
) -> type[PagedCache]:
    def check(backend: type[PagedCache]) -> None:
        for decoder in weights.decoders:
            check_backend(backend, decoder.cache_shape(1, 4, config.page_size), decoder.dtype, decoder.device)

    backends = fast_backends(config.device, config.dtype)
    if baseline:
        checks = replace(checks, may_fall_back=False)
        backends = [backend for backend in backends if backend.name == baseline.attention_backend]
        if not backends and baseline.attention_backend != PagedCache.name:
            raise StartupError(
                f"The first engine uses {baseline.attention_backend} attention, which is not available here. "
                "Install the same libraries on every machine."
            )
    for backend in backends:
        if checks.passes(f"{backend.name} attention", partial(check, backend)):
            return backend
    return PagedCache


def capture_graphs(
    config: EngineConfig,
    weights: Weights,
    capacity: Capacity,
    checks: KernelChecks,
    baseline: Baseline | None,
) -> DecodeGraphs | None:
    """The model's graphs, if it can have any. Then the draft is given its own too."""
    if config.settings.enforce_eager or not isinstance(weights.decoder.cache, VarlenCache):
        return None
    if baseline:
        if not baseline.has_cuda_graphs:
            return None
        checks = replace(checks, may_fall_back=False)
    max_keys = min(config.limits.max_model_len, capacity.num_tokens)
    max_image_keys = min(
        config.settings.max_images * capacity.cross_slots_per_image,
        capacity.num_cross_pages * capacity.page_size,
    )
    graphs = DecodeGraphs(weights.decoder, config.max_sampled_rows, max_keys, max_image_keys)
    if not graphs.capture(checks):
        return None
    # The leader alone has the draft, but every rank must learn whether its graphs work.
    is_complete = True
    if weights.draft:
        draft_graphs = DecodeGraphs(weights.draft.decoder, config.max_sampled_rows, max_keys, 0)
        is_complete = draft_graphs.capture(KernelChecks(checks.device, may_fall_back=checks.may_fall_back))
        weights.draft.run = draft_graphs.run
    return graphs if checks.least(int(is_complete)) else None
