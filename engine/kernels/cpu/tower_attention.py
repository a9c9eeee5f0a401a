"""A vision tower's attention on AMX. torch's own kernel for bfloat16 may change with the thread count."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...device.forward_batch import Segment
from ..kv_pool import CacheSpec
from .attention import CompiledAttention
from .microkernel import PANEL
from .tower_products import TowerProducts


class TowerAttention(TowerProducts):
    """Also takes over the calls of SDPA in which every patch sees every other."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_sdpa = function is F.scaled_dot_product_attention and len(args) == 3
        if is_sdpa and args[0].dim() == 4 and args[0].shape == args[1].shape == args[2].shape:
            others = [value for name, value in kwargs.items() if name != "scale"]
            if not any(isinstance(value, Tensor) or value for value in others):
                return _attend(*args, scale=kwargs.get("scale"))
        return super().__torch_function__(function, types, args, kwargs)


def _attend(*parts: Tensor, scale: float | None) -> Tensor:
    """Queries, keys and values are each [images, heads, patches, head_dim]."""
    num_images, num_heads, length, head_dim = parts[0].shape
    width, num_pages = head_dim + -head_dim % PANEL, -(-length // PANEL)
    queries, keys, values = (each.transpose(1, 2) for each in parts)
    spec = CacheSpec(num_heads, num_heads, width, head_dim**-0.5 if scale is None else scale)
    attention = CompiledAttention.with_new_pool(
        [spec], num_images * num_pages, PANEL, torch.bfloat16, queries.device
    )
    for given, (stored,) in ((keys, attention.pool.keys), (values, attention.pool.values)):
        padded = F.pad(given.bfloat16(), (0, width - head_dim, 0, 0, 0, -length % PANEL))
        stored.copy_(padded.reshape(stored.shape))
    pages = torch.arange(num_images * num_pages).view(num_images, -1).tolist()
    metadata = attention.metadata([Segment(own, 0, length, is_causal=False) for own in pages])
    attended = attention.attend(0, metadata, F.pad(queries, (0, width - head_dim)).flatten(0, 1))
    return attended.view(num_images, length, num_heads, width)[..., :head_dim].transpose(1, 2)
