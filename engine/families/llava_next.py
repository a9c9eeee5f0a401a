"""LLaVA-NeXT (1.6): an overview, then the image on a canvas of tiles, read line by line without its padding.

The lines run across tiles, so the whole image is one unit. Its geometry is the image's height and width.
"""

from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution

from ...contract.errors import StartupError
from ...contract.images import ImageLayout, ImageUnit
from .base import register
from .llava import Llava
from .preprocessor import pack_pixels


@register("llava_next")
class LlavaNext(Llava):
    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        if self._keeps_class_token:
            raise StartupError(
                'A llava_next model with a CLIP tower needs vision_feature_select_strategy "default", '
                'not "full". Correct its config.json.'
            )
        self._canvases: list[Any] = config.image_grid_pinpoints

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        canvases = [[self._tile_size, self._tile_size]] if cheapest else self._canvases
        output = self.preprocessor.run(image, image_grid_pinpoints=canvases)
        tiles, (height, width) = output["pixel_values"][0], output["image_sizes"][0]
        if cheapest:  # the overview alone, which the model closes with one newline
            return self._as_one_span(ImageUnit(pack_pixels(tiles[:1])), self._tile_length + 1)
        return self._as_one_span(ImageUnit(pack_pixels(tiles), (height, width)), self._length(height, width))

    def costliest_image_size(self) -> tuple[int, int]:
        # An image that fills its canvas loses no padding.
        height, width = max(self._canvases, key=lambda canvas: self._length(*canvas))
        return width, height

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        packed, _ = model.model.pack_image_features(
            self._encode_tiles(model, units),
            [unit.geometry for unit in units],
            "default",
            model.model.image_newline,
        )
        return list(packed)

    def _length(self, height: int, width: int) -> int:
        """The number of rows that `pack_image_features` gives, rounded as it rounds."""
        canvas = select_best_resolution((height, width), self._canvases)
        lines, columns = (int(side) // self._tile_size * self._patches_per_side for side in canvas)
        if width / height > columns / lines:
            lines -= (lines - int(round(height * (columns / width), 7))) // 2 * 2
        else:
            columns -= (columns - int(round(width * (lines / height), 7))) // 2 * 2
        return self._tile_length + lines * (columns + 1)
