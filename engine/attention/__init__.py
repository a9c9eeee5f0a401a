"""Attention over a paged cache. Every back end is a `PagedCache`."""

import torch

from .bags import BagCache
from .base import PagedCache


def backends_for(device: str, dtype: torch.dtype) -> list[type[PagedCache]]:
    """The back ends that may work here, fastest first. The last one works everywhere."""
    if device == "cpu" and dtype == torch.float32:
        return [BagCache, PagedCache]
    return [PagedCache]
