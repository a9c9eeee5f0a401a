"""Llama 3.2 Vision: an image is one prompt token, and the decoder reads its features by cross-attention.

An image's tiles attend to each other, so it is one unit. Its geometry is the number of feature rows that are
not padding, then the id of the tiles' arrangement.
"""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from ...contract.arrays import Array
from ...contract.images import ImageLayout, ImageUnit
from .base import VisionFamily, register
from .features import as_tiles
from .preprocessor import pack_pixels


@register("mllama")
class Mllama(VisionFamily):
    own_decoder_type = "mllama_text_model"
    image_token = "<|image|>"

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        vision = config.vision_config
        self._tile_size: int = vision.image_size
        self._tile_rows: int = (vision.image_size // vision.patch_size) ** 2 + 1
        self._max_tiles: int = vision.max_num_tiles
        self.cross_slots_per_image = self._max_tiles * self._tile_rows

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        output = self.preprocessor.run(
            image,
            size={"height": self._tile_size, "width": self._tile_size},
            max_image_tiles=1 if cheapest else self._max_tiles,
        )
        num_tiles = output["num_tiles"][0][0]
        geometry = (num_tiles * self._tile_rows, int(output["aspect_ratio_ids"][0, 0]))
        return self._as_one_span(
            ImageUnit(pack_pixels(output["pixel_values"][0, 0, :num_tiles]), geometry), 1
        )

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        """Takes the projector's output. A grid says how many tiles are real, if padding tiles follow them."""
        num_tiles = len(as_tiles(features, self._tile_rows, self.feature_width))
        if num_tiles > self._max_tiles:
            raise ValueError(f"expected at most {self._max_tiles} tiles, not {num_tiles}")
        if grid and (grid[0] != 1 or math.prod(grid) > num_tiles):
            raise ValueError(
                f"expected image_grid_thw [1, rows, columns] of at most {num_tiles} tiles, not {list(grid)}"
            )
        data = features.data.ljust(len(features.data) // num_tiles * self._max_tiles, b"\0")
        padded = Array(features.dtype, (self.cross_slots_per_image, self.feature_width), data)
        num_real_tiles = math.prod(grid) if grid else num_tiles
        return self._as_one_span(ImageUnit(None, (num_real_tiles * self._tile_rows,), padded), 1)

    def costliest_image_size(self) -> tuple[int, int]:
        return self._max_tiles * self._tile_size, self._tile_size

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        """One by one: each has thousands of patches, and a mask that grows with their square."""
        return [self._encode_one(model, unit) for unit in units]

    def _encode_one(self, model: Any, unit: ImageUnit) -> Tensor:
        vision_model = model.model.vision_model
        tiles = self.preprocessor.normalise(unit, like=vision_model.patch_embedding.weight)
        # The padding tiles cannot be left out: the tower's mask lets the real ones attend to them.
        padded = F.pad(tiles, (0, 0, 0, 0, 0, 0, 0, self._max_tiles - len(tiles)))
        is_real = torch.arange(self._max_tiles, device=tiles.device) < len(tiles)
        states = vision_model(
            pixel_values=padded[None, None],
            aspect_ratio_ids=torch.tensor([[unit.geometry[1]]], device=tiles.device),
            aspect_ratio_mask=is_real.long()[None, None],
        ).last_hidden_state
        features: Tensor = model.model.multi_modal_projector(states.flatten(0, -2))
        return features

    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        return 1, self._max_tiles * math.ceil(self._tile_rows / 8) * 8  # the tower pads each tile
