"""A forward pass described in integers, so that rank 0 can send it to the others."""

from bisect import bisect_left, bisect_right
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from ...contract.images import ImageSpan


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """One sequence's consecutive rows of the batch: positions `start` to `stop`, cached in `pages`."""

    pages: list[int]
    start: int
    stop: int
    is_causal: bool = True  # if not, every row sees the keys up to `stop`. Its window begins where it would
    other_pages: list[list[int]] = []  # `pages` are those of the first group of layers, and these the others'
    state: list[int] = []  # the pages of its recurrent state at `start`, which are read unless that is 0
    next_state: list[int] = []  # and those to write it to at `stop`

    def in_group(self, group: int) -> "Segment":
        return replace(self, pages=self.other_pages[group - 1]) if group else self


class CrossSegment(msgspec.Struct, frozen=True, array_like=True):
    """Rows of the batch that all attend to slots `start` to `stop` of these cross-attention pages."""

    first_row: int
    num_rows: int
    pages: list[int]
    start: int
    stop: int
    precedes_images: bool


class ForwardBatch(msgspec.Struct, frozen=True):
    segments: list[Segment]
    positions: list[list[int]]  # RoPE's positions: one list, or one for each axis of multimodal RoPE
    fresh_pages: list[int] = []  # newly allocated, and to be zeroed first
    cross_segments: list[CrossSegment] = []
    image_segments: list[Segment] = []  # where this batch's image states go in the cross-attention pool
    depth: int | None = None  # stop after so many layers
    bidirectional_rows: list[tuple[int, int]] = []  # each such image's first row, and its last + 1
    token_ids: list[int] = []  # for a model whose layers read more of a token than its embedding

    def split_segments(self) -> list[Segment]:
        """The same rows for a layer in which images are bidirectional: each image is a segment of its own."""
        stop_by_row = dict(self.bidirectional_rows)
        borders = sorted({*stop_by_row, *stop_by_row.values()})
        parts: list[Segment] = []
        row = 0
        for segment in self.segments:
            end, shift = row + segment.stop - segment.start, segment.start - row
            inner = borders[bisect_right(borders, row) : bisect_left(borders, end)]
            parts += [
                replace(segment, start=first + shift, stop=last + shift, is_causal=first not in stop_by_row)
                for first, last in pairwise([row, *inner, end])
            ]
            row = end
        return parts


def cross_order(spans: tuple[ImageSpan, ...], slots_per_image: int) -> list[tuple[ImageSpan, slice]]:
    """The order of a job's image rows in its cross-attention pages: last image first, padding at the end.

    Whatever a token attends to is then one range of slots, and for generated tokens it begins at 0.
    """
    real = [(span, slice(0, span.geometry[0])) for span in reversed(spans)]
    padding = [(span, slice(span.geometry[0], slots_per_image)) for span in spans]
    return [(span, rows) for span, rows in real + padding if rows.start < rows.stop]


def cross_segments(
    spans: tuple[ImageSpan, ...], slots_per_image: int, pages: list[int], first_row: int, chunk: range
) -> list[CrossSegment]:
    """A token attends to the latest run of adjacent images. One before them all attends to everything."""
    ranges = []  # (first position, first slot, last slot + 1), from the end of the prompt backwards
    slot = run_start = 0
    for index in reversed(range(len(spans))):
        slot += spans[index].geometry[0]
        # Inside a run, an image's token sees the images up to its own.
        own = slot - spans[index].geometry[0]
        ranges.append([spans[index].start, own, slot])
        for each in ranges[run_start:]:
            each[2] = slot
        if index == 0 or spans[index - 1].stop != spans[index].start:
            run_start = len(ranges)
    ranges.append([0, 0, len(spans) * slots_per_image])

    segments = []
    stop = chunk.stop
    for number, (position, first_slot, slot_stop) in enumerate(ranges):
        start = max(position, chunk.start)
        if start < stop:
            row = first_row + start - chunk.start
            segments.append(
                CrossSegment(row, stop - start, pages, first_slot, slot_stop, number == len(spans))
            )
            stop = start
    return segments
