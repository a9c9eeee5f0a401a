"""Gemma 3: an image becomes one square for a SigLIP tower. With pan and scan, squares of its parts follow."""

import math
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ...contract.arrays import Array
from ...contract.images import ImageLayout, ImageUnit
from .base import Family, VisionFamily, register
from .features import as_tiles
from .preprocessor import pack_pixels

# Gemma3Processor's, which it puts before those of the image processor's file.
_PAN_AND_SCAN = {
    "do_pan_and_scan": False,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


@register("gemma3")
class Gemma3(VisionFamily):
    image_token = "<start_of_image>"
    text_family = Family
    tunable_settings = tuple(_PAN_AND_SCAN)

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self.placeholder_token = "<image_soft_token>"
        self.bidirectional_layers = frozenset(range(config.text_config.num_hidden_layers))
        self._tile_size: int = config.vision_config.image_size
        self._tile_length: int = config.mm_tokens_per_image
        self.max_bidirectional_tokens = self._tile_length
        self._settings = _PAN_AND_SCAN | processor_kwargs

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        settings = self._settings | ({"do_pan_and_scan": False} if cheapest else {})
        size = {"height": self._tile_size, "width": self._tile_size}
        tiles = self.preprocessor.run(image, do_resize=True, size=size, **settings)["pixel_values"]
        return self._arrange([ImageUnit(pack_pixels(tile)) for tile in tiles])

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        tiles = as_tiles(features, self._tile_length, self.feature_width)
        return self._arrange([ImageUnit(None, features=tile) for tile in tiles])

    def costliest_image_size(self) -> tuple[int, int]:
        settings = self._settings
        if not settings["do_pan_and_scan"]:
            return self._tile_size, self._tile_size
        side = int(settings["pan_and_scan_min_crop_size"])
        ratio = max(settings["pan_and_scan_max_num_crops"], settings["pan_and_scan_min_ratio_to_activate"])
        return math.ceil(ratio) * side, side

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        like = model.model.vision_tower.embeddings.patch_embedding.weight
        pixels = torch.stack([self.preprocessor.normalise(unit, like) for unit in units])
        return list(model.model.get_image_features(pixels).pooler_output)

    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        return 1, (self._tile_size // self.config.vision_config.patch_size) ** 2

    def _arrange(self, units: list[ImageUnit]) -> ImageLayout:
        text = tile = f"\n\n{self.image_token}{self.placeholder_token * self._tile_length}<end_of_image>\n\n"
        if len(units) > 1:  # the wording with which the model was trained
            crops = " ".join([tile] * (len(units) - 1))
            text = f"Here is the original image {tile} and here are some crops to help you see better {crops}"
        return ImageLayout(text, units, [self._tile_length] * len(units), is_bidirectional=True)
