"""Attention for Qwen's towers, where a patch sees only its own window or image.

transformers calls SDPA once for each window: thousands of times for a large image. Nearly all windows have
the same length, so here those of one length are one batch.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from ..device.tensors import upload


class WindowAttention(nn.Module):
    """It takes the place of a tower's attention module, and is called as that one is."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv, self.proj = original.qkv, original.proj
        self.num_heads, self.scaling = original.num_heads, original.scaling

    def forward(
        self, hidden: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        """`cu_seqlens` holds the windows' boundaries. On the host, reading it costs no wait."""
        queries, keys, values = self.qkv(hidden).view(len(hidden), 3, self.num_heads, -1).unbind(1)
        queries, keys = apply_rotary_pos_emb_vision(queries, keys, *position_embeddings)
        attended = values.new_empty(values.shape)
        for rows in _rows_by_length(tuple(cu_seqlens.tolist()), hidden.device):
            q, k, v = (heads[rows].transpose(1, 2) for heads in (queries, keys, values))
            attended[rows] = F.scaled_dot_product_attention(q, k, v, scale=self.scaling).transpose(1, 2)
        output: Tensor = self.proj(attended.flatten(1))
        return output


@lru_cache(maxsize=2)  # a tower's layers alternate between windows and whole images
def _rows_by_length(boundaries: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """For each length, the rows of all windows of that length: [windows, length]."""
    starts = defaultdict(list)
    for start, stop in pairwise(boundaries):
        starts[stop - start].append(start)
    return [upload(np.add.outer(each, np.arange(length)), device) for length, each in starts.items()]
