"""Attention that reads the pages in place, by one kernel for every kind of step."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...device.forward_batch import Segment
from ..attention import AttentionBackend, AttentionMetadata
from ..kv_pool import KVPool
from . import amx_attention, attention_kernel
from .compiler import Floats, Integers
from .elements import arrays_of, floats_of, tensor_of
from .microkernel import PANEL, TILE_ROWS
from .pointwise import CompiledPointwise
from .processor import HAS_AMX

_TILE_QUERIES = 192 if HAS_AMX else 8 * TILE_ROWS  # so many share each page that a thread has fetched


@dataclass
class _CompiledMetadata(AttentionMetadata):
    """The arguments of `attention_kernel.attend` that layers share."""

    pages: Integers
    tiles: Integers
    spans: Integers  # each row's position, and the key after the last that it sees
    visible_by_window: dict[int | None, Integers] = field(default_factory=dict)

    def visible(self, window: int | None) -> Integers:
        if window not in self.visible_by_window:
            visible = self.visible_by_window[window] = self.spans.copy()
            visible[:, 0] = np.maximum(visible[:, 0] + 1 - window, 0) if window else 0
        return self.visible_by_window[window]


class CompiledAttention(AttentionBackend):
    name = "compiled kernels"
    pointwise = CompiledPointwise()
    needs_head_major = True
    is_batch_invariant = True
    long_context = 320

    def __init__(self, pool: KVPool) -> None:
        assert pool.page_size % PANEL == 0
        super().__init__(pool)
        fits_amx = all(spec.head_dim % PANEL == spec.value_width % PANEL == 0 for spec in pool.specs)
        is_tiled = HAS_AMX and fits_amx and pool.storage.dtype == torch.bfloat16
        self._attend = (amx_attention if is_tiled else attention_kernel).attend(pool.storage.dtype)
        self._arrays = arrays_of(pool)
        self._sinks = [np.array(spec.sinks or [-np.inf] * spec.num_heads, np.float32) for spec in pool.specs]
        group = max((spec.num_heads // spec.num_kv_heads for spec in pool.specs), default=1)
        self._rows_per_tile = max(1, _TILE_QUERIES // group)

    def metadata(self, segments: list[Segment]) -> _CompiledMetadata:
        pages: list[int] = []
        tiles: list[tuple[int, int, int]] = []
        spans: list[tuple[int, int]] = []
        for segment in segments:
            start, stop, first_row = segment.start, segment.stop, len(spans)
            assert stop <= len(segment.pages) * self.pool.page_size, "the kernel would read past its pages"
            spans += [(at, at + 1 if segment.is_causal else stop) for at in range(start, stop)]
            tiles += self._tiles(first_row, len(spans), len(pages))
            pages += segment.pages
        return _CompiledMetadata([], np.array(pages, np.int64), _table(tiles, 3), _table(spans, 2))

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        return tensor_of(self.attend_floats(layer, metadata, floats_of(queries)), queries.dtype)

    def attend_floats(self, layer: int, metadata: AttentionMetadata, queries: Floats) -> Floats:
        assert isinstance(metadata, _CompiledMetadata)
        visible = metadata.visible(self.pool.specs[layer].window)
        return self._run(layer, metadata.pages, metadata.tiles, visible, queries)

    def attend_range(self, layer: int, pages: Tensor, slots: range, queries: Tensor) -> Tensor:
        assert slots.stop <= len(pages) * self.pool.page_size, "the kernel would read past its pages"
        tiles = _table(self._tiles(0, len(queries), 0), 3)
        visible = _table([(slots.start, slots.stop)] * len(queries), 2)
        return tensor_of(self._run(layer, pages.numpy(), tiles, visible, floats_of(queries)), queries.dtype)

    def _tiles(self, first_row: int, stop_row: int, first_page: int) -> list[tuple[int, int, int]]:
        step = self._rows_per_tile
        return [(row, min(row + step, stop_row), first_page) for row in range(first_row, stop_row, step)]

    def _run(
        self, layer: int, pages: Integers, tiles: Integers, visible: Integers, queries: Floats
    ) -> Floats:
        spec, (keys, values) = self.pool.specs[layer], self._arrays[layer]
        assert queries.shape == (len(visible), spec.num_heads, spec.head_dim)
        output = np.empty((len(queries), spec.num_heads, values.shape[3]), np.float32)
        sinks, soft_cap = self._sinks[layer], spec.soft_cap or 0.0
        self._attend(queries, keys, values, pages, tiles, visible, sinks, spec.scale, soft_cap, output)
        return output


def _table(rows: list[tuple[int, int]] | list[tuple[int, int, int]], width: int) -> Integers:
    return np.array(rows, np.int64).reshape(-1, width)
