"""Image costs for any model, from its own processor. For an engine that is given whole images."""

import functools
import math
from pathlib import Path
from typing import Any
from unittest.mock import patch

import PIL.Image
from PIL.Image import Image
from transformers import AutoProcessor, ProcessorMixin

from ...contract.arrays import Array
from ...contract.errors import StartupError
from ...contract.images import ImageLayout, ImageUnit, WholeImageLayout
from ...contract.settings import Settings

# Images stay in the journal undivided, at three bytes a pixel. No common processor keeps more than this.
_MAX_PIXELS = 2**24
_LOW_DETAIL_PIXELS = 512**2
# Some processors scale a strip's short side up, which would take gigabytes in the engine.
_MAX_ASPECT_RATIO = 200
_TRIAL_SIZE = (224, 224)


class ProcessorPlanner:
    """An `ImagePlanner` that leaves an image whole, and asks the processor which tokens it becomes."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._options = settings.mm_processor_kwargs
        self._tokens_for = functools.lru_cache(maxsize=64)(self._run_processor)
        try:
            self._processor = _load_processor(folder, settings)
            self.image_token: str = self._processor.image_token
            self.placeholder_token = self.image_token
            self._tokens_for(_TRIAL_SIZE)
        except Exception as error:  # transformers raises many types
            reason = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
            cure = (
                "Correct --mm-processor-kwargs" if self._options else "Install what it lacks beside Selfright"
            )
            raise StartupError(
                f"The model's processor cannot count an image's tokens ({reason}). "
                f"{cure}, or serve only text with --language-model-only."
            ) from error

    def lay_out(self, image: Image, *, cheapest: bool) -> WholeImageLayout:
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(
                f"it is {image.width}x{image.height}, and one side may be at most {_MAX_ASPECT_RATIO} times "
                "the other. Crop or pad it."
            )
        image = _shrunk(image, _LOW_DETAIL_PIXELS if cheapest else _MAX_PIXELS)
        try:
            token_ids = self._tokens_for(image.size)
        except MemoryError:
            raise
        except Exception as error:  # a processor has no one type for a size that it cannot take
            raise ValueError(
                f"its processor refuses {image.width}x{image.height} pixels ({error})."
            ) from error
        unit = ImageUnit(Array("uint8", (image.height, image.width, 3), image.tobytes()))
        return WholeImageLayout(self.image_token, [unit], token_ids)

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        raise ValueError("only the native engine takes image_embeds. Send the image as an image_url part.")

    def _run_processor(self, size: tuple[int, int]) -> tuple[int, ...]:
        """The tokens depend only on the size, so a blank image stands for every image of that size."""
        output = self._processor(
            text=[self.image_token],
            images=[[PIL.Image.new("RGB", size)]],
            add_special_tokens=False,
            **self._options,
        )
        return tuple(map(int, output["input_ids"][0]))


def _load_processor(folder: Path, settings: Settings) -> Any:
    # Many processors insist on a video processor, which needs torchvision. No video is served, so they
    # get an empty dict, and their check of its class is off while they load.
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return AutoProcessor.from_pretrained(
            folder,
            trust_remote_code=settings.trust_remote_code,
            video_processor={},
            **settings.mm_processor_kwargs,
        )


def _shrunk(image: Image, max_pixels: int) -> Image:
    scale = math.sqrt(max_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    return image.resize((int(image.width * scale), int(image.height * scale)), PIL.Image.Resampling.BICUBIC)
