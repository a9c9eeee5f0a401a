"""What a CUDA graph needs of an attention back end. It imports no kernel."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..device.forward_batch import Segment
from ..device.tensors import upload_into
from .attention import AttentionBackend, AttentionMetadata


@dataclass
class PackedMetadata(AttentionMetadata):
    packed: Tensor  # int32. All that changes from step to step is a view of it, so one copy sets it all
    max_keys: int


class GraphableAttention(AttentionBackend, ABC):
    """It serves a step in one launch, which reads the step's description from the device's memory."""

    @abstractmethod
    def metadata(self, segments: list[Segment], max_keys: int | None = None) -> PackedMetadata:
        """With `max_keys`, it has room for as many segments of up to that length."""

    def refill(self, metadata: PackedMetadata, segments: list[Segment]) -> None:
        """Describe other segments in the same memory. They must be as many, and all have one row."""
        packed = self._pack(segments, metadata.max_keys)
        upload_into(metadata.packed[: len(packed)], packed)

    @abstractmethod
    def _pack(self, segments: list[Segment], max_keys: int) -> NDArray[np.int32]: ...
