"""Gemma 4: an image keeps its shape, and is scaled to as many tokens as `max_soft_tokens` allows.

It is one unit of patches, whose geometry is their rows and columns. A token is a small square of patches.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn
from transformers import Gemma4ImageProcessorPil

from ...contract.arrays import Array
from ...contract.images import ImageLayout, ImageUnit
from ..device.tensors import upload
from .base import Family, VisionFamily, register
from .features import as_rows
from .preprocessor import pack_pixels

_CHEAPEST_TOKENS = 70  # the least that the processor allows


class Gemma4Text(Family):
    unused_weights = ("model.audio_tower.", "model.embed_audio.")

    @property
    def replaced_ids(self) -> dict[int, int]:
        """Placeholders are read as padding. That shows even under an image, in the per-layer embeddings."""
        config = self.config
        placeholders = (config.image_token_id, config.video_token_id, config.audio_token_id)
        return dict.fromkeys(placeholders, config.text_config.pad_token_id)


@register("gemma4")
class Gemma4(Gemma4Text, VisionFamily):
    image_token = "<|image|>"
    text_family = Gemma4Text
    tunable_settings = ("max_soft_tokens",)

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self._patch_size: int = config.vision_config.patch_size
        self._pooling_size: int = config.vision_config.pooling_kernel_size
        text = config.text_config
        if (
            text.use_bidirectional_attention == "vision"
        ):  # the larger models, and only in layers with a window
            self.bidirectional_layers = frozenset(
                layer for layer, kind in enumerate(text.layer_types) if kind == "sliding_attention"
            )
            self.max_bidirectional_tokens = self.preprocessor.setting("max_soft_tokens")

    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout:
        size = self._patch_size
        output = self.preprocessor.run(
            image,
            do_resize=True,
            patch_size=size,
            pooling_kernel_size=self._pooling_size,
            **({"max_soft_tokens": _CHEAPEST_TOKENS} if cheapest else {}),
        )
        columns, rows = (int(last) + 1 for last in output["image_position_ids"][0].max(0))
        # The processor's padding is masked in the tower, so it can be left out.
        patches = output["pixel_values"][0][: rows * columns].reshape(-1, size, size, 3)
        unit = ImageUnit(pack_pixels(patches.transpose(0, 3, 1, 2)), (rows, columns))
        return self._as_one_span(unit, rows * columns // self._pooling_size**2)

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        rows = as_rows(features, self.feature_width)
        return self._as_one_span(ImageUnit(None, features=rows), rows.shape[0])

    def costliest_image_size(self) -> tuple[int, int]:
        """The squarest grid of tokens that loses none to rounding."""
        most, token_size = self.preprocessor.setting("max_soft_tokens"), self._patch_size * self._pooling_size
        rows = max(rows for rows in range(1, math.isqrt(most) + 1) if most % rows == 0)
        return most // rows * token_size, rows * token_size

    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        """One by one, since a batch would need padding and a mask that grows with its square."""
        like = next(self.tower(model).parameters())
        features = []
        for unit in units:
            patches = self.preprocessor.normalise(unit, like).permute(0, 2, 3, 1).flatten(1)
            positions = upload(np.indices(unit.geometry)[::-1].reshape(2, -1).T.copy(), like.device)  # x, y
            features.append(self._run_tower(model.model, patches[None], positions[None]))
        return features

    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        return 1, math.prod(unit.geometry)

    def tower(self, model: Any) -> nn.Module:
        """Without the audio tower, which is never loaded."""
        return nn.ModuleList([model.model.vision_tower, model.model.embed_vision])

    def _run_tower(self, model: Any, patches: Tensor, positions: Tensor) -> Tensor:
        features: Tensor = model.embed_vision(model.vision_tower(patches, positions).last_hidden_state)
        return features

    def _as_one_span(self, unit: ImageUnit, length: int) -> ImageLayout:
        text = f"<|image>{self.image_token * length}<image|>"
        return ImageLayout(text, [unit], [length], is_bidirectional=bool(self.bidirectional_layers))


@register("gemma4_unified")
class Gemma4Unified(Gemma4):
    """It has no tower to speak of: each token's square of pixels is projected straight into the decoder.

    Its image mask is Gemma 4's, as in vLLM. transformers agrees only when it generates with a static cache.
    """

    # Its own needs torchvision. Gemma 4's gives the same patches when each is a whole token.
    processor_class = Gemma4ImageProcessorPil

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self._patch_size, self._pooling_size = config.vision_config.model_patch_size, 1

    @property
    def tower_width(self) -> int:
        return int(self.config.vision_config.mm_embed_dim)

    def tower(self, model: Any) -> nn.Module:
        tower: nn.Module = model.model.embed_vision
        return tower

    def _run_tower(self, model: Any, patches: Tensor, positions: Tensor) -> Tensor:
        features: Tensor = model.embed_vision(patches, positions, return_dict=True).pooler_output[0]
        return features
