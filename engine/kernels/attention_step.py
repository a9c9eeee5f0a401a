"""One forward pass's use of the KV cache, for a backbone that works out its own queries, keys and values."""

from torch import Tensor

from ..device.forward_batch import ForwardBatch
from .attention import AttentionBackend


class AttentionStep:
    def __init__(self, backend: AttentionBackend, batch: ForwardBatch) -> None:
        """Zeroes the batch's new pages."""
        backend.pool.clear(batch.fresh_pages)
        self._backend = backend
        self._slots = backend.pool.locate(batch.segments).unbind()
        self._metadata = backend.metadata(batch.segments)
        self._image_metadata = (
            backend.metadata(batch.split_segments()) if batch.bidirectional_rows else self._metadata
        )

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Cache the keys and values, unless the layer shares another's. All are [rows, heads, width]."""
        pool = self._backend.pool
        if pool.specs[layer].shares is None:
            pool.write(layer, self._slots, keys, values)
        metadata = self._image_metadata if pool.specs[layer].has_bidirectional_images else self._metadata
        return self._backend.attend(layer, metadata, queries)
