"""Idefics3 and SmolVLM: a grid of tiles, then an overview of the whole image. Each is a unit of its own."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ...contract.arrays import Array
from ...contract.images import ImageLayout, ImageUnit
from .base import VisionFamily, register
from .features import as_tiles
from .preprocessor import limit_aspect_ratio, pack_pixels

_FENCE = "<fake_token_around_image>"


@register("idefics3", "smolvlm")
class Idefics3(VisionFamily):
    image_token = "<image>"
    tunable_settings = ("do_image_splitting", "size")

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self._tile_size: int = config.vision_config.image_size
        self._num_patches: int = (self._tile_size // config.vision_config.patch_size) ** 2
        self._tile_length: int = self._num_patches // config.scale_factor**2

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        output = self.preprocessor.run(
            # The processor can round a strip that it has made one pixel thick down to nothing.
            limit_aspect_ratio(image, max(1, self._longest_edge() // 2)),
            max_image_size={"longest_edge": self._tile_size},
            do_pad=False,
            return_row_col_info=True,
            **({"do_image_splitting": False} if cheapest else {}),
        )
        units = [ImageUnit(pack_pixels(tile)) for tile in output["pixel_values"][0]]
        return self._arrange(units, output["rows"][0][0], output["cols"][0][0])

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        tiles = as_tiles(features, self._tile_length, self.feature_width)
        frames, rows, columns = grid or (1, 0, 0)
        if frames != 1 or rows * columns + 1 != len(tiles):
            raise ValueError(
                f"expected the overview tile alone, or rows x columns tiles and then the overview with "
                f"image_grid_thw [1, rows, columns], not {len(tiles)} tiles with {grid and list(grid)}"
            )
        return self._arrange([ImageUnit(None, features=tile) for tile in tiles], rows, columns)

    def costliest_image_size(self) -> tuple[int, int]:
        return self._longest_edge(), self._longest_edge()

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        vision_model = model.model.vision_model
        like = vision_model.embeddings.patch_embedding.weight
        pixels = torch.stack([self.preprocessor.normalise(unit, like) for unit in units])
        # The patches then come out as contiguous rows, which no layer has to copy.
        batch = pixels.contiguous(memory_format=torch.channels_last)
        features: Tensor = model.model.connector(vision_model(batch).last_hidden_state)
        return list(features)

    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        return 1, self._num_patches

    def _longest_edge(self) -> int:
        return int(self.preprocessor.setting("size")["longest_edge"])

    def _arrange(self, units: list[ImageUnit], rows: int, columns: int) -> ImageLayout:
        tile = self.image_token * self._tile_length
        lines = [
            "".join(f"{_FENCE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        overview = f"{_FENCE}<global-img>{tile}{_FENCE}"
        text = "".join(lines) + "\n" + overview if lines else overview
        return ImageLayout(text, units, [self._tile_length] * len(units))
