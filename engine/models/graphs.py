"""Decode steps replayed as CUDA graphs, which saves the host thousands of kernel launches a step.

A graph holds fixed addresses and shapes. So there is one for each of a few batch sizes, a step is copied into
the buffers of the smallest that holds it, and the rows left over read and write the null page. Every rank
gets the same batch, so all replay the same graph, which includes their all-reduces.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...contract.messages import Baseline
from ...contract.model import Capacity
from ..device.forward_batch import CrossSegment, ForwardBatch, Segment
from ..device.tensors import upload, upload_into
from ..kernels.attention_check import KernelError, relative_error
from ..kernels.checks import KernelChecks
from ..kernels.cuda.graphs import Compute, GraphCapturer
from ..kernels.graphable import GraphableAttention
from ..kernels.kv_pool import CANARY_PAGE, FIRST_CROSS_PAGE, NULL_PAGE
from ..planning.config import EngineConfig
from .cross_attention import CrossContext
from .fused_decoder import FusedDecoder
from .layers import ForwardContext
from .model import LanguageModel, Models

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_SEGMENT_ROWS = 8  # a token with its drafts. Each row attends on its own, which would be slow for prompts
_PADDING = Segment([NULL_PAGE], 0, 1)


def capture_graphs(
    config: EngineConfig, models: Models, capacity: Capacity, checks: KernelChecks, baseline: Baseline | None
) -> Models | None:
    """The same models running by graphs, or None if either cannot. Every rank must call this.

    A later engine does as the first one did. It captures each graph when a step first needs it, so that
    streams resume without waiting for them all.
    """
    target, draft = models
    if config.settings.enforce_eager or not isinstance(target.cache.attention, GraphableAttention):
        return None
    if not all(isinstance(model.backbone, FusedDecoder) for model in models if model):
        return None  # transformers' modules may wait for the device, which a graph cannot hold
    if baseline and not baseline.has_cuda_graphs:
        return None
    max_keys = min(config.limits.max_model_len, capacity.num_tokens)
    max_image_keys = min(
        config.settings.max_images * capacity.cross_slots_per_image,
        capacity.num_cross_pages * capacity.page_size,
    )
    graphs = DecodeGraphs(target, config.max_sampled_rows, max_keys, max_image_keys)
    if not (baseline or graphs.capture(checks)):
        return None
    # Only rank 0 has the draft, but every rank must learn whether its graphs work.
    is_complete = True
    if draft:
        draft_graphs = DecodeGraphs(draft, config.max_sampled_rows, max_keys, 0)
        is_complete = baseline is not None or draft_graphs.capture(KernelChecks(checks.device))
        draft = draft.with_run(draft_graphs.run)
    return Models(target.with_run(graphs.run), draft) if checks.min_over_ranks(int(is_complete)) else None


class PaddedBatch:
    """A fixed number of rows, each a segment of its own, in buffers that never move."""

    def __init__(self, model: LanguageModel, num_rows: int, max_keys: int, max_image_keys: int) -> None:
        """With `max_image_keys` of 0, it skips cross-attention."""
        attention, cross_attention = model.cache
        assert isinstance(model.backbone, FusedDecoder)
        assert isinstance(attention, GraphableAttention)
        self._decoder, self._attention = model.backbone, attention
        self._padding = [_PADDING] * num_rows
        self._inputs = torch.zeros(num_rows, model.shape.hidden_size, dtype=model.dtype, device=model.device)
        self._slots = attention.pool.locate(self._padding)
        self._rotation = self._decoder.rotation([[0] * num_rows])
        self._metadata = attention.metadata(self._padding, max_keys)
        self._context = ForwardContext(
            attention, self._metadata, self._slots.unbind(), self._rotation, model.all_reduce
        )
        self._cross = None
        if max_image_keys:
            assert isinstance(cross_attention, GraphableAttention)
            self._cross_attention = cross_attention
            self._cross_metadata = cross_attention.metadata(self._padding, max_image_keys)
            self._gates = torch.zeros(2, num_rows, 1, dtype=torch.bool, device=model.device)
            rows = torch.arange(num_rows, device=model.device)
            attention_gate, mlp_gate = self._gates
            self._cross = CrossContext(
                cross_attention, rows, attention_gate, mlp_gate, num_rows, self._cross_metadata, []
            )

    def compute(self) -> Tensor:
        return self._decoder.run_layers(self._inputs, self._context, self._cross)

    def fill(self, batch: ForwardBatch, inputs: Tensor) -> None:
        count = len(inputs)
        segments = [
            Segment(each.pages, at, at + 1) for each in batch.segments for at in range(each.start, each.stop)
        ]
        segments += self._padding[count:]
        self._inputs[:count] = inputs
        self._inputs[count:] = 0  # an earlier step's rows may hold NaN, which would spoil the null page
        self._rotation[:count] = self._decoder.rotation(batch.positions)
        upload_into(self._slots, self._attention.pool.slots_of(segments))
        self._attention.refill(self._metadata, segments)
        if self._cross:
            self._fill_cross(batch.cross_segments)

    def _fill_cross(self, cross_segments: list[CrossSegment]) -> None:
        """A graph cannot skip the rows that have no image, so their gates are closed instead."""
        segments = list(self._padding)
        gates = np.zeros(self._gates.shape, bool)
        for segment in cross_segments:
            rows = slice(segment.first_row, segment.first_row + segment.num_rows)
            segments[rows] = [Segment(segment.pages, segment.stop - 1, segment.stop)] * segment.num_rows
            gates[0, rows], gates[1, rows] = True, not segment.precedes_images
        upload_into(self._gates, gates)
        self._cross_attention.refill(self._cross_metadata, segments)


class DecodeGraphs:
    """Runs a batch by a graph if one fits it, and otherwise as the given model does.

    A graph that `capture` did not make is captured at its first use, with no check.
    """

    def __init__(self, eager: LanguageModel, max_rows: int, max_keys: int, max_image_keys: int) -> None:
        assert isinstance(eager.backbone, FusedDecoder)
        self._eager, self._decoder = eager, eager.backbone
        self._buckets = [size for size in _BUCKETS if size < max_rows] + [min(max_rows, _BUCKETS[-1])]
        self._max_keys = max(max_keys, eager.page_size)  # the check fills a page
        self._max_image_keys = max_image_keys if eager.cache.cross_attention else 0
        # By the number of rows, and whether any of them has an image.
        self._graphs: dict[tuple[int, bool], tuple[PaddedBatch, Compute]] = {}
        self._capturer = GraphCapturer()
        self._has_failed = False

    def capture(self, checks: KernelChecks) -> bool:
        """Capture and check every graph, or keep none. It overwrites pages, so it comes before any job."""
        # Largest first, so that the others fit in the memory that it took.
        for size in reversed(self._buckets):
            for has_images in sorted({False, self._max_image_keys > 0}):
                key = size, has_images
                steps = partial(self._capture, key, self._warm_up(*key)), partial(self._check, *key)
                if not all(checks.passes("CUDA graphs", step) for step in steps):
                    self._graphs.clear()
                    self._has_failed = True
                    return False
        return True

    def run(self, batch: ForwardBatch, inputs: Tensor, image_states: Tensor | None = None) -> Tensor:
        if not self._fits(batch, inputs):
            return self._eager.run(batch, inputs, image_states)
        self._decoder.prepare_cache(self._eager.cache, batch, image_states)
        size = next(size for size in self._buckets if size >= len(inputs))
        if (key := (size, bool(batch.cross_segments))) not in self._graphs:
            self._capture(key, self._warm_up(*key))
        padded, replay = self._graphs[key]
        padded.fill(batch, inputs)
        # A copy, since the next replay of any graph in the same memory pool overwrites the output.
        return replay()[: len(inputs)].clone()

    def _warm_up(self, size: int, has_images: bool) -> PaddedBatch:
        """Lazy initialisation cannot happen during a capture. This pass writes only the null page."""
        padded = PaddedBatch(self._eager, size, self._max_keys, self._max_image_keys if has_images else 0)
        padded.compute()
        return padded

    def _capture(self, key: tuple[int, bool], padded: PaddedBatch) -> None:
        self._graphs[key] = padded, self._capturer.capture(padded.compute)

    def _fits(self, batch: ForwardBatch, inputs: Tensor) -> bool:
        return (
            not self._has_failed
            and batch.depth is None
            and not batch.bidirectional_rows
            and len(inputs) <= self._buckets[-1]
            and inputs.shape[1] == self._eager.shape.hidden_size
            and all(
                s.stop - s.start <= _MAX_SEGMENT_ROWS and s.stop <= self._max_keys for s in batch.segments
            )
            and all(s.start == 0 and s.stop <= self._max_image_keys for s in batch.cross_segments)
        )

    def _check(self, size: int, has_images: bool) -> None:
        """Give the graph other inputs than it was captured with, and compare it with the eager pass."""
        model = self._eager
        noise = torch.randn(size, model.shape.hidden_size, generator=torch.Generator().manual_seed(0))
        # It has only one page, so later rows repeat earlier ones, and write the same keys again.
        positions = [row % model.page_size for row in range(size)]
        inputs = upload(noise[positions].to(model.dtype), model.device)
        count, image_pages = min(size, model.page_size, self._max_image_keys), [FIRST_CROSS_PAGE]
        batch = ForwardBatch(
            segments=[Segment([CANARY_PAGE], position, position + 1) for position in positions],
            positions=[positions],
            fresh_pages=[CANARY_PAGE],
            cross_segments=[
                CrossSegment(row, 1, image_pages, 0, count, False) for row in range(size) if has_images
            ],
            image_segments=[Segment(image_pages, 0, count)] if has_images else [],
        )
        image_states = inputs[:count].flip(1) if has_images else None
        replayed, eager = self.run(batch, inputs, image_states), model.run(batch, inputs, image_states)
        if not (error := relative_error(replayed, eager)) <= 0.1:
            raise KernelError(f"a replay of {size} rows differs from the eager pass by {error:.0%}")
