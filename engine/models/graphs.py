"""Decode steps replayed as CUDA graphs, which spares the host thousands of launches a step.

A graph holds fixed addresses and shapes. So there is one for each of a few batch sizes, a step is copied into
the buffers of the smallest that holds it, and the rows left over read and write the null page. Every rank
gets the same layout, so all replay the same graph, and the sums between them are part of it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..device.forward_batch import CrossSegment, ForwardBatch, Segment
from ..device.tensors import upload, upload_into
from ..kernels.attention_check import KernelError, relative_error
from ..kernels.cuda.attention import VarlenCache
from ..kernels.fallback import KernelChecks
from ..kernels.kv_pool import CANARY_PAGE, NULL_PAGE
from .cross_attention import CrossContext
from .decoder import Decoder
from .layers import ForwardContext

Compute = Callable[[], Tensor]

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_ROWS_A_READ = 8  # a token with its drafts. Each row becomes a read of its own, so prompts would be slow
_PADDING = Segment([NULL_PAGE], 0, 1)


class GraphCapturer:
    """Captures graphs that share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, compute: Compute) -> Compute:
        graph = torch.cuda.CUDAGraph()
        # A capture that fails would leave its own stream current. And NCCL's watchdog thread makes calls
        # meanwhile that the default mode forbids.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
        ):
            output = compute()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class PaddedPass:
    """A pass over a fixed number of rows, each a read of its own, in buffers that never move."""

    replay: Compute

    def __init__(self, decoder: Decoder, num_rows: int, max_keys: int, max_image_keys: int) -> None:
        """With `max_image_keys` of 0, it skips cross-attention."""
        assert isinstance(decoder.cache, VarlenCache)
        self._decoder, self._cache = decoder, decoder.cache
        self._padding = [_PADDING] * num_rows
        self._inputs = torch.zeros(
            num_rows, decoder.share.shape.hidden_size, dtype=decoder.dtype, device=decoder.device
        )
        self._slots = self._cache.locate(self._padding)
        self._rotation = decoder.rotation([[0] * num_rows])
        self._plan = self._cache.plan(self._padding, max_keys)
        self._cross = None
        if max_image_keys:
            assert isinstance(decoder.cross_cache, VarlenCache)
            self._cross_cache = decoder.cross_cache
            self._cross_plan = self._cross_cache.plan(self._padding, max_image_keys)
            self._gates = torch.zeros(2, num_rows, 1, dtype=torch.bool, device=decoder.device)
            rows = torch.arange(num_rows, device=decoder.device)
            attention_gate, mlp_gate = self._gates
            self._cross = CrossContext(
                self._cross_cache, rows, attention_gate, mlp_gate, num_rows, self._cross_plan, []
            )

    def compute(self) -> Tensor:
        context = ForwardContext(
            self._cache, self._plan, self._slots.unbind(), self._rotation, self._decoder.all_reduce
        )
        return self._decoder.compute(self._inputs, context, self._cross)

    def capture(self, capturer: GraphCapturer) -> None:
        self.replay = capturer.record(self.compute)

    def run(self, layout: ForwardBatch, inputs: Tensor) -> Tensor:
        count = len(inputs)
        reads = [
            Segment(read.pages, at, at + 1) for read in layout.reads for at in range(read.start, read.stop)
        ]
        reads += self._padding[count:]
        self._inputs[:count] = inputs
        self._inputs[count:] = 0  # an earlier step's rows may hold NaN, which would spoil the null page
        self._rotation[:count] = self._decoder.rotation(layout.positions)
        upload_into(self._slots, self._cache.slots_of(reads))
        upload_into(self._plan.packed, self._cache.pack(reads, self._plan.max_keys))
        if self._cross:
            self._load_cross_segments(layout.cross_segments)
        # The next replay, of this graph or of another in its pool, overwrites the output.
        return self.replay()[:count].clone()

    def _load_cross_segments(self, cross_segments: list[CrossSegment]) -> None:
        """Rows of jobs without images cannot be left out, so their gates are shut."""
        reads = list(self._padding)
        gates = np.zeros(self._gates.shape, bool)
        for read in cross_segments:
            rows = slice(read.first_row, read.first_row + read.num_rows)
            reads[rows] = [Segment(read.pages, read.stop - 1, read.stop)] * read.num_rows
            gates[0, rows], gates[1, rows] = True, not read.precedes_images
        upload_into(self._gates, gates)
        upload_into(self._cross_plan.packed, self._cross_cache.pack(reads, self._cross_plan.max_keys))


class DecodeGraphs:
    """Stands in for `Decoder.run`, which still gets the steps that no graph holds."""

    def __init__(self, decoder: Decoder, max_rows: int, max_keys: int, max_image_keys: int) -> None:
        self._decoder = decoder
        self._buckets = [size for size in _BUCKETS if size < max_rows] + [min(max_rows, _BUCKETS[-1])]
        self._max_keys = max(max_keys, self._buckets[-1])  # the check fills as many slots as it has rows
        self._max_image_keys = max_image_keys if decoder.cross_cache else 0
        self._passes: dict[tuple[int, bool], PaddedPass] = {}  # by rows, and whether any has an image

    def capture(self, checks: KernelChecks) -> bool:
        """Capture and check every graph, or keep none. It overwrites pages, so it comes before any job."""
        capturer = GraphCapturer()
        # Largest first, so that the others fit in the memory that it took.
        for size in reversed(self._buckets):
            for image_keys in sorted({0, self._max_image_keys}):
                padded = PaddedPass(self._decoder, size, self._max_keys, image_keys)
                padded.compute()  # whatever is set up on first use must be, before a capture
                self._passes[size, image_keys > 0] = padded
                steps = partial(padded.capture, capturer), partial(self._check, size, image_keys > 0)
                if not all(checks.passes("CUDA graphs", step) for step in steps):
                    self._passes.clear()
                    return False
        return True

    def run(self, layout: ForwardBatch, inputs: Tensor, image_states: Tensor | None = None) -> Tensor:
        if not self._holds(layout, inputs):
            return self._decoder.run(layout, inputs, image_states)
        self._decoder.prepare(layout, image_states)
        size = next(size for size in self._buckets if size >= len(inputs))
        return self._passes[size, bool(layout.cross_segments)].run(layout, inputs)

    def _holds(self, layout: ForwardBatch, inputs: Tensor) -> bool:
        return (
            bool(self._passes)
            and layout.depth is None
            and len(inputs) <= self._buckets[-1]
            and inputs.shape[1] == self._decoder.share.shape.hidden_size
            and all(r.stop - r.start <= _MAX_ROWS_A_READ and r.stop <= self._max_keys for r in layout.reads)
            and all(read.start == 0 and read.stop <= self._max_image_keys for read in layout.cross_segments)
        )

    def _check(self, size: int, has_images: bool) -> None:
        """Give the graph other inputs than it was captured with, and hold it to the eager pass."""
        decoder = self._decoder
        noise = torch.randn(size, decoder.share.shape.hidden_size, generator=torch.Generator().manual_seed(0))
        inputs = upload(noise.to(decoder.dtype), decoder.device)
        count = min(size, self._max_image_keys)
        layout = ForwardBatch(
            reads=[Segment([CANARY_PAGE], row, row + 1) for row in range(size)],
            positions=[list(range(size))],
            fresh_pages=[CANARY_PAGE],
            cross_segments=[CrossSegment(row, 1, [1], 0, count, False) for row in range(size) if has_images],
            image_segments=[Segment([1], 0, count)] if has_images else [],
        )
        image_states = inputs[:count].flip(1) if has_images else None
        replayed, eager = self.run(layout, inputs, image_states), decoder.run(layout, inputs, image_states)
        if not (error := relative_error(replayed, eager)) <= 0.1:
            raise KernelError(f"a replay of {size} rows differs from the eager pass by {error:.0%}")
