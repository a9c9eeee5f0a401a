"""Images as the guards hand them to the engine: cut into units of encoder work."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from .arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageUnit(msgspec.Struct, frozen=True):
    """What the vision tower handles in one go: a tile or a whole image, as the model family defines it."""

    pixels: Array | None  # uint8, a quarter the size of normalised pixels; the engine normalises
    geometry: tuple[int, ...] = ()  # whatever else the family needs, such as a patch grid
    features: Array | None = None  # the tower's output [rows, width], when it is already known

    @property
    def num_bytes(self) -> int:
        return sum(len(array.data) for array in (self.pixels, self.features) if array)


class ImageSpan(msgspec.Struct, frozen=True):
    """The prompt positions that stand for one unit. The engine never searches for placeholder ids."""

    key: str  # a hash of the unit's content
    start: int
    length: int
    geometry: tuple[int, ...] = ()
    # For an engine that runs the model's processor itself: the tokens that the processor expanded into this
    # span. The span is then all of that expansion, and its unit is the whole image, [height, width, 3].
    placeholder_ids: tuple[int, ...] = ()
    # Its tokens also attend to its later ones, so a step that computes any of them must reach its end.
    is_bidirectional: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.length


class ImageLayout(NamedTuple):
    """One image in a prompt. `text` holds the placeholder `sum(lengths)` times, in the units' order."""

    text: str
    units: list[ImageUnit]
    lengths: list[int]
    is_bidirectional: bool = False  # as in `ImageSpan`


class WholeImageLayout(NamedTuple):
    """An image that the engine's own processor will cut up. `text` is the image token alone."""

    text: str
    units: list[ImageUnit]  # just one
    token_ids: tuple[int, ...]  # what the processor makes of `text`

    @property
    def lengths(self) -> list[int]:
        return [len(self.token_ids)]


AnyImageLayout = ImageLayout | WholeImageLayout


class ImagePlanner(Protocol):
    """Cuts images into units and counts their tokens, for the guards. It needs no weights and no device."""

    image_token: str  # what the chat template writes for an image
    placeholder_token: str  # what stands for a row of features in a layout. Most models use the image token

    def lay_out(self, image: "Image", *, cheapest: bool) -> AnyImageLayout:
        """Tile an RGB image of any size; `cheapest` asks for the fewest tokens that the model allows."""

    def lay_out_features(self, features: Array, grid: tuple[int, ...] | None) -> ImageLayout:
        """Place precomputed features. Raises ValueError, saying what is expected, if they cannot be."""
