"""A request's images: decoded, tiled and counted before they reach the engine."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ...contract.checks import Attempting
from ...contract.errors import Code, Refusal
from ...contract.images import (
    AnyImageLayout,
    ImageLayout,
    ImagePlanner,
    ImageSpan,
    ImageUnit,
    WholeImageLayout,
)
from ..apis.openai import Part
from .decoding import decode_base64, open_image
from .embeds import read_embeds

Announce = Callable[[Attempting], None]

_IMAGE_TIMEOUT_S = 60
_COSTLY_PIXELS = 2**24


class Attachment(NamedTuple):
    param: str
    part: Part

    @property
    def remote_url(self) -> str | None:
        url = self.part.image_url.url.strip() if self.part.image_url else ""
        return url if url[:8].lower().startswith(("http://", "https://")) else None


class MissingImages(Exception):
    def __init__(self, params_by_url: dict[str, str]) -> None:
        self.params_by_url = params_by_url


def lay_out(
    attachment: Attachment, planner: ImagePlanner, fetched: dict[str, bytes], announce: Announce
) -> AnyImageLayout:
    param, part = attachment
    attempt = Attempting("decoding the image", Code.INVALID_IMAGE, param, _IMAGE_TIMEOUT_S)

    def announce_if_large(num_pixels: int) -> None:
        if num_pixels > _COSTLY_PIXELS:
            announce(msgspec.structs.replace(attempt, is_costly=True))

    announce(attempt)
    try:
        if part.image_url is None:
            assert part.image_embeds is not None
            return planner.lay_out_features(*read_embeds(part.image_embeds, param))
        url = attachment.remote_url
        data = fetched[url] if url else decode_base64(part.image_url.url, param)
        image = open_image(data, param, announce_if_large)
        return planner.lay_out(image, cheapest=part.image_url.detail == "low")
    except ValueError as error:
        raise Refusal(Code.INVALID_IMAGE, f"{param} does not suit this model: {error}", param) from error


def place(
    layouts: list[AnyImageLayout], token_ids: list[int], placeholder_id: int
) -> tuple[list[int], tuple[ImageSpan, ...], dict[str, ImageUnit]]:
    """The prompt's tokens, spans and units. User text is escaped, so every placeholder is the template's."""
    positions = [position for position, token_id in enumerate(token_ids) if token_id == placeholder_id]
    if whole := [layout for layout in layouts if isinstance(layout, WholeImageLayout)]:
        return _expand_whole(whole, token_ids, positions)
    assert len(positions) == sum(sum(layout.lengths) for layout in layouts)
    spans: list[ImageSpan] = []
    units: dict[str, ImageUnit] = {}
    taken = 0
    for layout in layouts:
        assert isinstance(layout, ImageLayout)
        for unit, length in zip(layout.units, layout.lengths, strict=True):
            key = _key_of(unit)
            assert positions[taken + length - 1] == positions[taken] + length - 1
            spans.append(
                ImageSpan(
                    key, positions[taken], length, unit.geometry, is_bidirectional=layout.is_bidirectional
                )
            )
            units[key] = unit
            taken += length
    return token_ids, tuple(spans), units


def _expand_whole(
    layouts: list[WholeImageLayout], token_ids: list[int], positions: list[int]
) -> tuple[list[int], tuple[ImageSpan, ...], dict[str, ImageUnit]]:
    """Each image token gives way to its image's tokens, and the span records it for the engine."""
    expanded: list[int] = []
    spans: list[ImageSpan] = []
    units: dict[str, ImageUnit] = {}
    taken = 0
    for layout, position in zip(layouts, positions, strict=True):
        (unit,) = layout.units
        key = _key_of(unit)
        units[key] = unit
        expanded += token_ids[taken:position]
        spans.append(
            ImageSpan(key, len(expanded), len(layout.token_ids), placeholder_ids=(token_ids[position],))
        )
        expanded += layout.token_ids
        taken = position + 1
    return expanded + token_ids[taken:], tuple(spans), units


def _key_of(unit: ImageUnit) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(unit)).hexdigest()
