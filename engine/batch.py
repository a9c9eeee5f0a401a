"""Packs a step's chunks into one row of tokens, with no padding."""

import numpy as np
import torch
from torch import Tensor

from ..contract.images import ImageSpan
from .device.forward_batch import CrossSegment, ForwardBatch, Segment, cross_order, cross_segments
from .device.tensors import to_tensor, upload
from .models.model import LanguageModel
from .scheduling.sequence import Sequence
from .scheduling.step import Chunk, Step


def token_ids_of(chunks: list[Chunk]) -> list[int]:
    token_ids: list[int] = []
    for chunk in chunks:
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.stop] + chunk.draft_ids
    return token_ids


def segments_of(chunks: list[Chunk]) -> list[Segment]:
    return [
        Segment(
            each.pages,
            start,
            stop,
            other_pages=each.other_pages,
            state=each.state,
            next_state=each.next_state,
        )
        for each, start, stop in chunks
    ]


def pack(
    model: LanguageModel, step: Step, on_device: dict[str, Tensor], cross_slots_per_image: int
) -> tuple[ForwardBatch, Tensor, Tensor | None]:
    """The arguments of `LanguageModel.run`. `on_device` has the features of recently encoded images."""
    chunks = step.chunks
    token_ids = token_ids_of(chunks)
    inputs = model.embed(token_ids)
    cross: list[CrossSegment] = []
    image_segments: list[Segment] = []
    image_states: list[Tensor] = []
    bidirectional_rows: list[tuple[int, int]] = []
    row = 0
    for sequence, start, stop in chunks:
        spans = sequence.job.image_spans
        if not sequence.cross_attends:
            for span in sequence.spans_within(start, stop):
                first, last = max(start, span.start), min(stop, span.stop)
                rows = slice(first - span.start, last - span.start)
                features = _features(model, on_device, sequence, span, rows, span.length)
                inputs = _widen(inputs, features.shape[1])
                inputs[row + first - start : row + last - start, : features.shape[1]] = features
                if span.is_bidirectional:
                    assert last == span.stop, "the scheduler cut an image whose tokens see each other"
                    bidirectional_rows.append((row + first - start, row + last - start))
        else:
            cross += cross_segments(
                spans, cross_slots_per_image, sequence.cross_pages, row, range(start, stop)
            )
            if not sequence.has_cross_states:
                image_segments.append(Segment(sequence.cross_pages, 0, len(spans) * cross_slots_per_image))
                order = cross_order(spans, cross_slots_per_image)
                image_states += [
                    _features(model, on_device, sequence, *part, cross_slots_per_image) for part in order
                ]
        row += stop - start

    batch = ForwardBatch(
        segments_of(chunks),
        _positions(chunks),
        step.fresh_pages,
        cross,
        image_segments,
        bidirectional_rows=bidirectional_rows,
        token_ids=token_ids,
    )
    states = torch.cat([part.to(inputs.dtype) for part in image_states]) if image_segments else None
    return batch, inputs, states


def _positions(chunks: list[Chunk]) -> list[list[int]]:
    parts = [sequence.positions(start, stop) for sequence, start, stop in chunks]
    num_axes = max(len(part) for part in parts)
    positions: list[list[int]] = np.hstack([part.repeat(num_axes // len(part), 0) for part in parts]).tolist()
    return positions


def _features(
    model: LanguageModel,
    on_device: dict[str, Tensor],
    sequence: Sequence,
    span: ImageSpan,
    rows: slice,
    num_expected: int,
) -> Tensor:
    features = on_device.get(span.key, sequence.images[span.key].features)
    assert features is not None
    # Checked on the host: on a device, a mismatch would fail an assertion and leave the device unusable.
    if features.shape[0] != num_expected:
        raise ValueError(f"an image gave {features.shape[0]} features for {num_expected} placeholders")
    return features[rows] if isinstance(features, Tensor) else upload(to_tensor(features, rows), model.device)


def _widen(inputs: Tensor, width: int) -> Tensor:
    """Make room for per-layer image inputs, which are zero in text rows."""
    return (
        inputs if inputs.shape[1] >= width else torch.nn.functional.pad(inputs, (0, width - inputs.shape[1]))
    )
