"""The back end over `attention_kernel.py`: it cuts a step's rows into blocks, and launches the kernel."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from ...device.forward_batch import Segment
from ...device.tensors import upload
from ..attention import AttentionMetadata
from ..graphable import GraphableAttention, PackedMetadata
from ..kv_pool import CacheSpec, KVPool
from .attention_kernel import paged_attention
from .pointwise import TritonPointwise

# These three fix the order of every sum, so they must not depend on the batch.
_TILE = 32
_CHUNK_TILES = 8
_NUM_SPLITS = 16

_MAX_SPLIT_HEADS = 256  # KV heads of all the decodes that are split. So many fill a card without it
_MAX_WIDTH = 512  # of a head. Wider tiles would not fit a small card's shared memory
_NO_WINDOW = 2**30


class _Tiling(NamedTuple):
    """The sizes of one layer's operands in the kernel. `tl.dot` takes powers of two from 16."""

    head_dim: int
    value_dim: int
    group_size: int  # query heads for each KV head
    num_lanes: int
    num_keys: int

    @classmethod
    def of(cls, spec: CacheSpec, page_size: int) -> "_Tiling":
        head_dim, value_dim = (max(16, next_power_of_2(width)) for width in (spec.head_dim, spec.value_width))
        widest, group_size = max(head_dim, value_dim), spec.num_heads // spec.num_kv_heads
        num_lanes = max(min(64, 8192 // widest), next_power_of_2(group_size))
        num_keys = min(_TILE, 8192 // widest, page_size)
        assert page_size % num_keys == 0
        return cls(head_dim, value_dim, group_size, num_lanes, num_keys)


class Block(NamedTuple):
    """Consecutive rows of one sequence, which one program computes."""

    first_row: int
    num_rows: int
    first_page: int  # where the sequence's pages begin in the page table
    first_key: int
    last_key: int  # that the first row sees
    is_causal: bool  # each later row sees one key more
    position: int  # of the first row, from which its window reaches back


@dataclass
class _BlockMetadata(PackedMetadata):
    arrivals: Tensor
    blocks: Tensor
    page_table: Tensor
    partials: Tensor


class TritonAttention(GraphableAttention):
    name = "triton"
    pointwise = TritonPointwise()
    is_batch_invariant = True
    long_context = (_NUM_SPLITS + 2) * _CHUNK_TILES * _TILE

    def __init__(self, pool: KVPool) -> None:
        super().__init__(pool)
        self._tilings = [_Tiling.of(spec, pool.page_size) for spec in pool.specs]
        # All layers share a step's blocks and scratch space, so these suit the most demanding layer.
        pairs = list(zip(pool.specs, self._tilings, strict=True))
        self._block_rows = min(tiling.num_lanes // tiling.group_size for tiling in self._tilings)
        self._max_kv_heads = max(spec.num_kv_heads for spec in pool.specs)
        self._split_floats = max(spec.num_heads * (tiling.value_dim + 2) for spec, tiling in pairs)
        self._sinks = [
            upload(np.array(spec.sinks or [-np.inf] * spec.num_heads, np.float32), pool.device)
            for spec in pool.specs
        ]

    @classmethod
    def serves(cls, specs: list[CacheSpec]) -> bool:
        return all(max(spec.head_dim, spec.value_width) <= _MAX_WIDTH for spec in specs)

    def metadata(self, segments: list[Segment], max_keys: int | None = None) -> PackedMetadata:
        pool = self.pool
        packed = self._pack(segments, max_keys or 0)
        if max_keys:
            packed = np.pad(packed, (0, len(segments) * -(-max_keys // pool.page_size)))
        num_blocks = sum(-(-(each.stop - each.start) // self._block_rows) for each in segments)
        return self._upload(packed, self._num_split_blocks(segments), num_blocks, max_keys or 0)

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        assert isinstance(metadata, _BlockMetadata)
        pool, spec, tiling = self.pool, self.pool.specs[layer], self._tilings[layer]
        queries = queries.contiguous()
        output = queries.new_empty(*queries.shape[:2], spec.value_width)
        num_split_blocks = len(metadata.arrivals)
        num_tasks = len(metadata.blocks) + num_split_blocks * (_NUM_SPLITS - 1)
        paged_attention[(num_tasks * spec.num_kv_heads,)](
            output,
            queries,
            pool.keys[layer],
            pool.values[layer],
            metadata.blocks,
            metadata.page_table,
            metadata.arrivals,
            metadata.partials,
            self._sinks[layer],
            num_split_blocks,
            min(spec.window or _NO_WINDOW, _NO_WINDOW),
            float(spec.scale),
            SOFT_CAP=float(spec.soft_cap or 0),
            NUM_KV_HEADS=spec.num_kv_heads,
            GROUP_SIZE=tiling.group_size,
            HEAD_DIM=spec.head_dim,
            PADDED_HEAD_DIM=tiling.head_dim,
            VALUE_DIM=spec.value_width,
            PADDED_DIM=tiling.value_dim,
            PAGE_SIZE=pool.page_size,
            PAGE_STRIDE=pool.keys[layer].stride(0),
            LANES=tiling.num_lanes,
            TILE=tiling.num_keys,
            CHUNK_TILES=_CHUNK_TILES,
            NUM_SPLITS=_NUM_SPLITS,
            num_warps=4,
            num_stages=5,  # looking up the page takes two, which leaves two tiles in flight
            # The compiler could fuse a multiply and an add in one copy of a formula and not in another.
            enable_fp_fusion=False,
        )
        return output

    def attend_range(self, layer: int, pages: Tensor, slots: range, queries: Tensor) -> Tensor:
        blocks = [
            Block(row, min(self._block_rows, len(queries) - row), 0, slots.start, slots.stop - 1, False, 0)
            for row in range(0, len(queries), self._block_rows)
        ]
        metadata = self._upload(np.array(blocks, np.int32).ravel(), 0, len(blocks), 0)
        metadata.page_table = pages.int()
        return self.attend(layer, metadata, queries)

    def _num_split_blocks(self, segments: list[Segment]) -> int:
        num_decodes = sum(segment.stop - segment.start == 1 for segment in segments)
        return min(num_decodes, max(1, _MAX_SPLIT_HEADS // self._max_kv_heads))

    def _pack(self, segments: list[Segment], max_keys: int) -> NDArray[np.int32]:
        """The arrival counters, the blocks, and then the pages in use, with no padding."""
        blocks: list[Block] = []
        pages: list[int] = []
        row = 0
        for segment in segments:
            start, stop = segment.start, segment.stop
            num_pages = -(-stop // self.pool.page_size)
            assert num_pages <= len(segment.pages), "the kernel would read past its pages"
            for at in range(start, stop, self._block_rows):
                num_rows, last_key = min(self._block_rows, stop - at), at if segment.is_causal else stop - 1
                blocks.append(
                    Block(row + at - start, num_rows, len(pages), 0, last_key, segment.is_causal, at)
                )
            pages += segment.pages[:num_pages]
            row += stop - start
        # The longest decodes are the ones to split, and long work that starts first ends sooner.
        blocks.sort(key=lambda block: (block.num_rows > 1, -block.last_key))
        arrivals = [0] * (self._num_split_blocks(segments) * self._max_kv_heads)
        return np.array(arrivals + [field for block in blocks for field in block] + pages, np.int32)

    def _upload(
        self, values: NDArray[np.int32], num_split_blocks: int, num_blocks: int, max_keys: int
    ) -> _BlockMetadata:
        packed = upload(values, self.pool.device)
        num_kv_heads, num_fields = self._max_kv_heads, len(Block._fields)
        sizes = [num_split_blocks * num_kv_heads, num_blocks * num_fields]
        arrivals, blocks, page_table = packed.split([*sizes, len(values) - sum(sizes)])
        return _BlockMetadata(
            gathered=[],
            packed=packed,
            max_keys=max_keys,
            arrivals=arrivals.view(num_split_blocks, num_kv_heads),
            blocks=blocks.view(num_blocks, num_fields),
            page_table=page_table,
            partials=packed.new_empty(
                num_split_blocks * _NUM_SPLITS, self._split_floats, dtype=torch.float32
            ),
        )
