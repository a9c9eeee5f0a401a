"""Attention over a paged cache. Every back end is a `PagedCache`."""

from importlib.util import find_spec

import torch

from ..cpu import has_kernels
from .base import PagedCache
from .varlen import FlashAttnCache, TorchVarlenCache


def fast_backends(device: str, dtype: torch.dtype) -> list[type[PagedCache]]:
    """Those that may work here, fastest first. `PagedCache` itself works everywhere."""
    if has_kernels(device, dtype):
        from ..cpu.attention import InPlaceCache

        return [InPlaceCache]
    if device == "cpu" or dtype == torch.float32:
        return []
    return [FlashAttnCache, TorchVarlenCache] if find_spec("flash_attn") else [TorchVarlenCache]
