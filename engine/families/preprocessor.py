"""transformers' image processor, in two halves: a guard resizes and tiles, and the device normalises.

Pixels stay uint8 in between. The first half uses no torch, so it starts no threads in a process that forks.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL.Image import Image, Resampling
from torch import Tensor
from transformers import AutoImageProcessor

from ...contract.arrays import Array
from ...contract.errors import StartupError
from ...contract.images import ImageUnit
from ..device.tensors import to_tensor, upload

_ALWAYS_TUNABLE = ("do_normalize", "do_rescale", "image_mean", "image_std", "resample", "rescale_factor")
_MAX_STRIP_LENGTH = 8192


class Preprocessor:
    def __init__(
        self,
        folder: Path,
        config: Any,
        overrides: dict[str, Any],
        tunable: tuple[str, ...],
        processor_class: Any,
    ) -> None:
        allowed = sorted(tunable + _ALWAYS_TUNABLE)
        if unknown := sorted(overrides.keys() - allowed):
            raise StartupError(
                f"--mm-processor-kwargs cannot set {', '.join(unknown)} for a {config.model_type} model. "
                f"It can set {', '.join(allowed)}."
            )
        try:
            # Always PIL, so that the output does not depend on whether torchvision is installed.
            self._processor = (
                processor_class.from_pretrained(folder)
                if processor_class
                else AutoImageProcessor.from_pretrained(
                    folder, config=config, backend="pil", trust_remote_code=False
                )
            )
        except (OSError, ValueError) as error:
            raise StartupError(
                f"{folder} has no usable preprocessor_config.json. Copy it from the original model."
            ) from error
        self.overrides = overrides
        self._colours = self._read_colours()

    def setting(self, name: str) -> Any:
        return self.overrides.get(name, getattr(self._processor, name, None))

    def run(self, image: Image, **settings: Any) -> Any:
        """Resize, crop and tile one image."""
        settings = self.overrides | settings | {"do_rescale": False, "do_normalize": False}
        return self._processor([limit_aspect_ratio(image, _MAX_STRIP_LENGTH)], **settings)

    def normalise(self, unit: ImageUnit, like: Tensor) -> Tensor:
        """The unit's pixels [..., 3, height, width] as the tower takes them, placed and typed as `like`."""
        assert unit.pixels is not None
        scale, mean, std = upload(self._colours, like.device)[..., None, None]
        pixels = upload(to_tensor(unit.pixels), like.device).float()
        return pixels.mul_(scale).sub_(mean).div_(std).to(like.dtype)

    def _read_colours(self) -> np.ndarray:
        """Rows of scale, mean and standard deviation, with a column for each channel."""
        colours = np.array([[1] * 3, [0] * 3, [1] * 3], np.float32)
        message = (
            "The image processor's rescale_factor and image_std must be positive, and they and image_mean "
            "one number or three. Correct --mm-processor-kwargs or preprocessor_config.json."
        )
        try:
            if self.setting("do_rescale"):
                colours[0] = self.setting("rescale_factor")
            if self.setting("do_normalize"):
                colours[1], colours[2] = self.setting("image_mean"), self.setting("image_std")
        except (TypeError, ValueError) as error:
            raise StartupError(message) from error
        if not np.isfinite(colours).all() or colours[::2].min() <= 0:
            raise StartupError(message)
        return colours


def pack_pixels(pixels: ArrayLike) -> Array:
    packed = np.asarray(pixels, np.uint8)
    return Array("uint8", packed.shape, packed.tobytes())


def limit_aspect_ratio(image: Image, limit: int) -> Image:
    """Thicken a strip that is more than `limit` times as long as it is wide."""
    if max(image.size) <= limit * min(image.size):
        return image
    # A resampling filter's table grows with the length of its input; a whole-number reduction has none.
    across, down = (math.ceil(side / _MAX_STRIP_LENGTH) for side in image.size)
    image = image.reduce((across, down))
    thickness = math.ceil(max(image.size) / limit)
    return image.resize((max(image.width, thickness), max(image.height, thickness)), Resampling.BILINEAR)
