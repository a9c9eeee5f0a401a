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
_NO_WINDOW = 2**30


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
        self._tile = min(_TILE, pool.page_size)
        assert pool.page_size % self._tile == 0
        first = pool.specs[0]
        self._num_heads, self._num_kv_heads = first.num_heads, first.num_kv_heads
        self._group_size = self._num_heads // self._num_kv_heads
        self._padded_dim = max(16, next_power_of_2(first.head_dim))  # the least that `tl.dot` takes
        self._num_lanes = max(64 if self._padded_dim <= 128 else 32, next_power_of_2(self._group_size))
        self._block_rows = self._num_lanes // self._group_size
        sinks = [spec.sinks or [-np.inf] * self._num_heads for spec in pool.specs]
        self._sinks = list(upload(np.array(sinks, np.float32), pool.device))

    @classmethod
    def serves(cls, specs: list[CacheSpec]) -> bool:
        """All layers share a step's blocks, which are cut for one shape of heads."""
        shapes = {(spec.num_heads, spec.num_kv_heads, spec.head_dim) for spec in specs}
        return len(shapes) == 1 and all(spec.value_width == spec.head_dim for spec in specs)

    def metadata(self, segments: list[Segment], max_keys: int | None = None) -> PackedMetadata:
        pool = self.pool
        packed = self._pack(segments, max_keys or 0)
        if max_keys:
            packed = np.pad(packed, (0, len(segments) * -(-max_keys // pool.page_size)))
        num_blocks = sum(-(-(each.stop - each.start) // self._block_rows) for each in segments)
        return self._upload(packed, self._num_split_blocks(segments), num_blocks, max_keys or 0)

    def attend(self, layer: int, metadata: AttentionMetadata, queries: Tensor) -> Tensor:
        assert isinstance(metadata, _BlockMetadata)
        pool, spec = self.pool, self.pool.specs[layer]
        queries = queries.contiguous()
        output = torch.empty_like(queries)
        num_split_blocks = len(metadata.arrivals)
        num_tasks = len(metadata.blocks) + num_split_blocks * (_NUM_SPLITS - 1)
        paged_attention[(num_tasks * self._num_kv_heads,)](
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
            NUM_KV_HEADS=self._num_kv_heads,
            GROUP_SIZE=self._group_size,
            HEAD_DIM=spec.head_dim,
            PADDED_DIM=self._padded_dim,
            PAGE_SIZE=pool.page_size,
            PAGE_STRIDE=pool.keys[layer].stride(0),
            LANES=self._num_lanes,
            TILE=self._tile,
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
        return min(num_decodes, max(1, _MAX_SPLIT_HEADS // self._num_kv_heads))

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
        arrivals = [0] * (self._num_split_blocks(segments) * self._num_kv_heads)
        return np.array(arrivals + [field for block in blocks for field in block] + pages, np.int32)

    def _upload(
        self, values: NDArray[np.int32], num_split_blocks: int, num_blocks: int, max_keys: int
    ) -> _BlockMetadata:
        packed = upload(values, self.pool.device)
        num_kv_heads, num_fields = self._num_kv_heads, len(Block._fields)
        sizes = [num_split_blocks * num_kv_heads, num_blocks * num_fields]
        arrivals, blocks, page_table = packed.split([*sizes, len(values) - sum(sizes)])
        num_states = num_split_blocks * _NUM_SPLITS * self._num_heads
        return _BlockMetadata(
            gathered=[],
            packed=packed,
            max_keys=max_keys,
            arrivals=arrivals.view(num_split_blocks, num_kv_heads),
            blocks=blocks.view(num_blocks, num_fields),
            page_table=page_table,
            partials=packed.new_empty(num_states, self._padded_dim + 2, dtype=torch.float32),
        )
