"""The interface of a model family. Every family's language model is a Llama-type decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from ...contract.arrays import Array
from ...contract.images import ImageLayout, ImageSpan, ImageUnit
from .preprocessor import Preprocessor

FAMILIES: dict[str, type["Family"]] = {}  # by the `model_type` in config.json

_F = TypeVar("_F", bound=type["Family"])


def register(*model_types: str) -> Callable[[_F], _F]:
    """Serve these model types with the decorated class."""

    def add(family: _F) -> _F:
        FAMILIES.update(dict.fromkeys(model_types, family))
        return family

    return add


@register("llama", "mistral", "qwen2", "qwen3")
class Family:
    """A text model. A family is built from configuration files alone; `model` arguments bring the weights."""

    auto_class: ClassVar[Any] = AutoModelForCausalLM
    unused_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of those that a checkpoint may lack
    # The `model_type` of its language model, if that exists only inside this family.
    own_decoder_type: ClassVar[str | None] = None
    bidirectional_layers: frozenset[int] = frozenset()  # where an image's tokens also see its later ones

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        self.config = config

    @property
    def replaced_ids(self) -> dict[int, int]:
        """Token ids in whose place the language model reads another."""
        return {}

    def positions(self, spans: tuple[ImageSpan, ...], prompt_length: int) -> NDArray[np.int64] | None:
        """The prompt's rotary positions [3, length] for multimodal RoPE; None if they are 0, 1, 2...

        Generated tokens count on from the prompt's highest position.
        """
        return None


class VisionFamily(Family, ABC):
    """A vision-language model. The guards call its `lay_out` methods, and the engine calls `encode`."""

    auto_class = AutoModelForImageTextToText

    image_token: str
    placeholder_token: str
    processor_class: ClassVar[Any] = None  # in place of the image processor that the checkpoint names
    # What serves a checkpoint that was saved without its tower or image processor. With None it is refused.
    text_family: ClassVar[type[Family] | None] = None
    max_bidirectional_tokens = 0  # of a unit whose tokens attend to each other, and so need one step
    # A whole multiple of the hidden size. The first block replaces the placeholders' embeddings,
    # and block n + 1 is added to their rows after decoder layer n.
    feature_width: int
    # Not zero if the decoder reads images by cross-attention instead: then a unit has this many feature rows,
    # its span is one token long, and the span's `geometry[0]` counts the leading rows that are not padding.
    cross_slots_per_image = 0
    # What `--mm-processor-kwargs` may change besides colours and resampling. The weights fix the rest.
    tunable_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Path, config: Any, processor_kwargs: dict[str, Any]) -> None:
        super().__init__(folder, config, processor_kwargs)
        self.preprocessor = Preprocessor(
            folder, config, processor_kwargs, self.tunable_settings, self.processor_class
        )
        self.placeholder_token = self.image_token
        self.feature_width = config.text_config.hidden_size

    @abstractmethod
    def lay_out(self, image: Image, *, cheapest: bool) -> ImageLayout: ...

    @abstractmethod
    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout: ...

    @abstractmethod
    def costliest_image_size(self) -> tuple[int, int]:
        """The width and height of an image that takes the most tokens."""

    @abstractmethod
    def encode(self, model: Any, units: list[ImageUnit]) -> list[Tensor]:
        """Run the vision tower on the units' pixels. Gives [rows, feature_width] for each, on its device."""

    @abstractmethod
    def encoder_shape(self, unit: ImageUnit) -> tuple[int, int]:
        """How many sequences the tower runs for this unit, and their length in patches."""

    @property
    def tower_width(self) -> int:
        return int(self.config.vision_config.hidden_size)

    def costliest_layout(self) -> ImageLayout:
        return self.lay_out(PIL.Image.new("RGB", self.costliest_image_size()), cheapest=False)

    def speed_up(self, model: Any) -> None:
        """Replace parts of transformers' tower by quicker ones that give the same result."""

    def tower(self, model: Any) -> nn.Module:
        """The module whose children and own parameters, but for the language model, are all `encode` uses."""
        tower: nn.Module = model.model
        return tower

    def _as_one_span(self, unit: ImageUnit, length: int) -> ImageLayout:
        return ImageLayout(self.image_token * length, [unit], [length])
