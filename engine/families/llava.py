"""LLaVA 1.5: every image becomes one square for a CLIP tower, and so costs the same."""

from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor

from ...contract.arrays import Array
from ...contract.errors import StartupError
from ...contract.images import ImageLayout, ImageUnit
from .base import VisionFamily, register
from .features import as_rows
from .preprocessor import limit_aspect_ratio, pack_pixels

_MAX_ASPECT_RATIO = 16
_MAX_PADDED_SIDE = 4096


@register("llava")
class Llava(VisionFamily):
    image_token = "<image>"

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        vision = config.vision_config
        if vision.model_type != "clip_vision_model":
            raise StartupError(
                f"This {config.model_type} model has a vision tower of type {vision.model_type}, "
                "which is not supported. Use --engine vllm, or one with a CLIP tower, as in LLaVA 1.5."
            )
        super().__init__(folder, config, processor_kwargs)
        self._tile_size: int = vision.image_size
        self._patches_per_side: int = vision.image_size // vision.patch_size
        self._keeps_class_token: bool = config.vision_feature_select_strategy == "full"
        self._tile_length: int = self._patches_per_side**2 + self._keeps_class_token

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        pixels = self.preprocessor.run(self._bounded(image))["pixel_values"]
        return self._as_one_span(ImageUnit(pack_pixels(pixels)), self._tile_length)

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        # Any number of rows will do, since callers prune and merge them.
        rows = as_rows(features, self.feature_width)
        return self._as_one_span(ImageUnit(None, features=rows), rows.shape[0])

    def costliest_image_size(self) -> tuple[int, int]:
        return self._tile_size, self._tile_size

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        return [tiles[0] for tiles in self._encode_tiles(model, units)]

    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        assert unit.pixels is not None
        return unit.pixels.shape[0], self._patches_per_side**2 + 1

    def _encode_tiles(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        """Gives [tiles, tile length, feature_width] for each unit."""
        clip = model.model.vision_tower
        pixels = [self.preprocessor.normalise(unit, clip.embeddings.patch_embedding.weight) for unit in units]
        chosen = self.config.vision_feature_layer
        layers = [chosen] if isinstance(chosen, int) else chosen
        states = clip(torch.cat(pixels), output_hidden_states=layers).hidden_states
        patches = torch.cat([states[layer] for layer in layers], dim=-1)
        features: Tensor = model.model.multi_modal_projector(
            patches if self._keeps_class_token else patches[:, 1:]
        )
        return list(features.split([len(tiles) for tiles in pixels]))

    def _bounded(self, image: Image) -> Image:
        """The processor scales a strip's short side up, or pads it to a square. Either can take gigabytes."""
        if self.preprocessor.setting("do_pad"):
            if max(image.size) <= _MAX_PADDED_SIDE:
                return image
            image = limit_aspect_ratio(image, _MAX_PADDED_SIDE)
            return ImageOps.contain(image, (_MAX_PADDED_SIDE, _MAX_PADDED_SIDE))
        if not self.preprocessor.setting("size").shortest_edge:
            return image
        # Only the central square is kept in the end, so the ends of a strip can go now.
        left, top = (max(0, side - _MAX_ASPECT_RATIO * min(image.size)) // 2 for side in image.size)
        return image.crop((left, top, image.width - left, image.height - top)) if left or top else image
