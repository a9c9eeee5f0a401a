"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image keeps its shape, and its tokens have positions on three axes.

All of an image's patches attend to each other, so it is one unit. Its geometry is transformers'
`image_grid_thw`: one frame, then the rows and columns of patches. A token is a small square of patches.
"""

import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_window_index

from ...contract.arrays import Array
from ...contract.images import ImageLayout, ImageSpan, ImageUnit
from ..device.tensors import upload
from .base import Family, VisionFamily, register
from .features import as_rows
from .preprocessor import limit_aspect_ratio, pack_pixels
from .windows import WindowAttention

_MAX_ASPECT_RATIO = 200  # `smart_resize` refuses more
_CHEAPEST_TOKENS = 64  # Qwen3-VL's own minimum. Qwen2.5-VL allows 4, which show next to nothing


@register("qwen2_5_vl")
class Qwen25VL(VisionFamily):
    own_decoder_type: ClassVar[str | None] = "qwen2_5_vl_text"
    image_token = "<|image_pad|>"
    tunable_settings = ("max_pixels", "min_pixels", "size")

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self._patch_size: int = config.vision_config.patch_size
        self._merge_size: int = config.vision_config.spatial_merge_size
        self._token_size = self._patch_size * self._merge_size

    def positions(self, spans: tuple[ImageSpan, ...], prompt_length: int) -> NDArray[np.int64] | None:
        if not spans:
            return None
        positions = np.tile(np.arange(prompt_length, dtype=np.int64), (3, 1))
        for span in spans:
            rows, columns = (side // self._merge_size for side in span.geometry[1:])
            origin = int(positions[0, span.start])
            positions[:, span.start : span.stop] = origin + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, span.stop :] -= span.length - max(rows, columns)
        return positions

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        # Only the processor's resizing is done here. Its patches hold every pixel twice, in float32.
        image = limit_aspect_ratio(image, _MAX_ASPECT_RATIO)
        width, height = self._fit(image.size, cheapest=cheapest)
        pixels = np.asarray(image.resize((width, height), self.preprocessor.setting("resample")))
        grid = (1, height // self._patch_size, width // self._patch_size)
        unit = ImageUnit(pack_pixels(pixels.transpose(2, 0, 1)), grid)
        return self._as_one_span(unit, width * height // self._token_size**2)

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        rows = as_rows(features, self.feature_width)
        length, merge = rows.shape[0], self._merge_size
        if (
            not grid
            or grid[0] != 1
            or grid[1] % merge
            or grid[2] % merge
            or math.prod(grid) != length * merge**2
        ):
            raise ValueError(
                f"expected image_grid_thw [1, rows, columns] with multiples of {merge} whose product is "
                f"{length * merge**2} for {length} rows of features, not {grid and list(grid)}"
            )
        return self._as_one_span(ImageUnit(None, grid, rows), length)

    def costliest_image_size(self) -> tuple[int, int]:
        """The pixel limit is not the answer: rounding can fall short of it, and takes thin images past it."""
        token = self._token_size
        fewest_pixels, most_pixels = self._pixel_limits()
        most_tokens = max(1, most_pixels // token**2)
        # Images that round to a grid within the limit, squarest first.
        sizes = [
            (most_tokens // rows * token, rows * token + token // 2 - 1)
            for rows in range(math.isqrt(most_tokens), 0, -1)
        ]
        # Small images that are scaled up to just over a whole number of rows.
        sizes += [
            (max(1, (height * fewest_pixels - 1) // (rows * token) ** 2), height)
            for height in range(1, 65)
            for rows in range(1, math.isqrt(fewest_pixels) // token + 2)
        ]
        # The thinnest images, which keep one row however few tokens are allowed.
        sizes += [(_MAX_ASPECT_RATIO * height, height) for height in (1, token, 2 * token)]
        sizes = [(min(width, _MAX_ASPECT_RATIO * height), height) for width, height in sizes]
        return max(sizes, key=lambda size: math.prod(self._fit(size, cheapest=False)))

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        visual, grids = model.model.visual, torch.tensor([unit.geometry for unit in units])
        order, boundaries = get_vision_window_index(
            grids, self._merge_size, visual.window_size, self._patch_size
        )
        order = upload(order, visual.patch_embed.proj.weight.device)
        output = self._run_tower(visual, units, window_index=order, cu_window_seqlens=boundaries)
        return self._by_unit(output.pooler_output, units)

    def speed_up(self, model: Any) -> None:
        for block in model.model.visual.blocks:
            block.attn = WindowAttention(block.attn)

    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        return 1, math.prod(unit.geometry)

    def _run_tower(self, visual: Any, units: list[ImageUnit], **windows: Tensor) -> Any:
        like = visual.patch_embed.proj.weight
        patches = torch.cat([self._patches(unit, like) for unit in units])
        grids = torch.tensor([unit.geometry for unit in units])
        # The images' boundaries stay on the host, where every layer reads them.
        return visual(patches, upload(grids, like.device), cu_seqlens=get_vision_cu_seqlens(grids), **windows)

    def _by_unit(self, features: Tensor, units: list[ImageUnit]) -> list[Tensor]:
        return list(features.split([math.prod(unit.geometry) // self._merge_size**2 for unit in units]))

    def _patches(self, unit: ImageUnit, like: Tensor) -> Tensor:
        pixels = self.preprocessor.normalise(unit, like)
        _, rows, columns = unit.geometry
        merge, patch = self._merge_size, self._patch_size
        # The patches of one token follow each other, and a still image fills every frame of a patch.
        patches = pixels.view(3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = patches.permute(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, 3, 1, patch * patch)
        return patches.repeat(1, 1, self.config.vision_config.temporal_patch_size, 1).flatten(1)

    def _fit(self, size: tuple[int, int], *, cheapest: bool) -> tuple[int, int]:
        fewest, most = self._pixel_limits()
        if cheapest:
            most = min(most, _CHEAPEST_TOKENS * self._token_size**2)
            fewest = min(fewest, most)
        height, width = smart_resize(size[1], size[0], self._token_size, fewest, most)
        return width, height

    def _pixel_limits(self) -> tuple[int, int]:
        # The processor's `size` holds areas, whatever its keys say.
        size, overrides = self.preprocessor.setting("size"), self.preprocessor.overrides
        fewest = overrides.get("min_pixels", size["shortest_edge"])
        most = overrides.get("max_pixels", size["longest_edge"])
        if not (isinstance(fewest, int) and isinstance(most, int) and min(fewest, most) > 0):
            raise ValueError(f"min_pixels and max_pixels must be positive integers, not {fewest} and {most}")
        return fewest, most


@register("qwen3_vl")
class Qwen3VL(Qwen25VL):
    """It also adds features from inside the tower to the first decoder layers' output ("deepstack")."""

    own_decoder_type = "qwen3_vl_text"

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self.feature_width *= 1 + len(config.vision_config.deepstack_visual_indexes)

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        output = self._run_tower(model.model.visual, units)
        return self._by_unit(torch.cat([output.pooler_output, *output.deepstack_features], dim=-1), units)


@register("qwen3_5", "qwen3_5_moe")
class Qwen35(Qwen25VL):
    """It has Qwen3-VL's tower, without deepstack."""

    own_decoder_type = None
    text_family = Family

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        return self._by_unit(self._run_tower(model.model.visual, units).pooler_output, units)
