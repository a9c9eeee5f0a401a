"""Runs vLLM's image processor, away from the steps.

Each image is processed alone and placed by its span. vLLM never searches a prompt for placeholders, so a
reply that holds the image token can be replayed.
"""

import math
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from PIL import Image
from torch import Tensor
from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.cache import processor_only_cache_from_config
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.multimodal.processing import ProcessorInputs, TimingContext

from ...contract.errors import Code, Refusal
from ...contract.images import ImageSpan, ImageUnit
from ..device.diagnosis import first_line
from ..sampling.grammar import GrammarError, GrammarRuntime
from ..scheduling.intake import JobIntake
from ..scheduling.sequence import ImageInput, Sequence

_IMAGE_TIMEOUT_S = 120  # the guards have already processed each image, in much less time
_VALUES_A_PATCH = 3 * 14 * 14  # of the usual vision tower


class ProcessedImage(NamedTuple):
    inputs: MultiModalKwargsItem
    token_ids: list[int]  # that stand for it
    placeholder: PlaceholderRange


class ImageProcessor:
    def __init__(self, config: VllmConfig) -> None:
        self._processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
        self._cache = processor_only_cache_from_config(config)

    def process(self, span: ImageSpan, unit: ImageUnit) -> ProcessedImage:
        assert unit.pixels is not None
        height, width, _ = unit.pixels.shape
        image = Image.frombytes("RGB", (width, height), unit.pixels.data)
        items = self._processor.info.parse_mm_data({"image": [image]})
        inputs = ProcessorInputs(list(span.placeholder_ids), items, {"image": [span.key]}, cache=self._cache)
        processed = self._processor.apply(inputs, TimingContext(enabled=False))
        (placeholder,) = processed["mm_placeholders"]["image"]
        token_ids = processed["prompt_token_ids"][placeholder.offset :][: placeholder.length]
        return ProcessedImage(processed["mm_kwargs"]["image"][0], token_ids, placeholder)


class ImageIntake(JobIntake):
    """Also holds a sequence back until its images are processed."""

    def __init__(self, grammars: GrammarRuntime | None, processor: ImageProcessor | None) -> None:
        super().__init__(lambda spans, length: None, grammars, cross_attends=False)
        self._processor = processor
        self._thread = ThreadPoolExecutor(1, "images")
        self._processing: WeakKeyDictionary[ImageInput, Future[ProcessedImage]] = WeakKeyDictionary()
        self._held: dict[Sequence, list[Future[ProcessedImage]]] = {}
        self._features: dict[Sequence, list[MultiModalFeatureSpec]] = {}
        self._retries = count()
        self._image_began_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._held) or super().is_busy

    def __len__(self) -> int:
        return len(self._held) + super().__len__()

    def discard(self, sequence: Sequence) -> None:
        self._held.pop(sequence, None)
        self._features.pop(sequence, None)
        super().discard(sequence)

    def take_ready(self) -> Iterator[tuple[Sequence, GrammarError | Refusal | None]]:
        for sequence, error in super().take_ready():
            if error or sequence.finish_reason or not sequence.job.image_spans:
                yield sequence, error
            else:
                self._held[sequence] = [self._process(sequence, span) for span in sequence.job.image_spans]
        for sequence, futures in list(self._held.items()):
            if all(future.done() for future in futures):
                del self._held[sequence]
                yield sequence, self._place_images(sequence, futures)
        if self._held and time.monotonic() - self._image_began_at > _IMAGE_TIMEOUT_S:
            raise TimeoutError("the thread that processes images has stopped")

    def features_of(self, sequence: Sequence) -> list[MultiModalFeatureSpec]:
        features = self._features.get(sequence, [])
        if sequence.may_reuse_pages:
            return list(features)
        # After a NaN the encoder's cached output is suspect too, and a new name misses that cache.
        return [replace(each, identifier=f"{each.identifier}#{next(self._retries)}") for each in features]

    def _process(self, sequence: Sequence, span: ImageSpan) -> Future[ProcessedImage]:
        image = sequence.images[span.key]
        if image not in self._processing:
            if not self._held:
                self._image_began_at = time.monotonic()
            future = self._processing[image] = self._thread.submit(self._run, span, image.unit)
            weakref.finalize(image, future.cancel)  # when no job wants it any more
        return self._processing[image]

    def _run(self, span: ImageSpan, unit: ImageUnit) -> ProcessedImage:
        assert self._processor is not None
        self._image_began_at = time.monotonic()
        return self._processor.process(span, unit)

    def _place_images(self, sequence: Sequence, futures: list[Future[ProcessedImage]]) -> Refusal | None:
        features = []
        for number, (span, future) in enumerate(zip(sequence.job.image_spans, futures, strict=True), 1):
            if error := future.exception():
                return Refusal(Code.INVALID_IMAGE, f"vLLM cannot process image {number}: {first_line(error)}")
            inputs, token_ids, placeholder = future.result()
            starts = range(span.start, span.stop - len(token_ids) + 1)
            start = next(
                (at for at in starts if sequence.token_ids[at : at + len(token_ids)] == token_ids), None
            )
            if start is None:
                return Refusal(
                    Code.INTERNAL_ERROR,
                    f"vLLM's {len(token_ids)} tokens for image {number} are not among the {span.length} that "
                    "transformers' processor gives; please report it, with the model's name.",
                )
            # An adapter may change the tower too, so its images are cached apart.
            name = f"{sequence.job.adapter}:{span.key}"
            features.append(
                MultiModalFeatureSpec(
                    data=inputs,
                    modality="image",
                    identifier=name,
                    mm_position=replace(placeholder, offset=start),
                )
            )
        self._features[sequence] = features
        return None


def count_patches(image: MultiModalFeatureSpec) -> int:
    """Roughly, for a step's deadline."""
    sizes = [field.data.numel() for field in image.data.values() if isinstance(field.data, Tensor)]
    return math.ceil(max(sizes, default=0) / _VALUES_A_PATCH)
