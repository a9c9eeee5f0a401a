"""One forward pass's use of the KV cache, for a backbone that works out its own queries, keys and values."""

from torch import Tensor

from ..device.forward_batch import ForwardBatch
from .attention import AttentionBackend, AttentionMetadata
from .kv_pool import Slots


class AttentionStep:
    def __init__(self, backend: AttentionBackend, batch: ForwardBatch) -> None:
        """Zeroes the batch's new pages."""
        backend.pool.clear(batch.fresh_pages)
        self._backend, self._batch = backend, batch
        self._slots: dict[int, Slots] = {}  # by group of layers
        self._metadata: dict[tuple[int, bool], AttentionMetadata] = {}  # and by whether images are split off

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Cache the keys and values, unless the layer shares another's. All are [rows, heads, width]."""
        pool, batch = self._backend.pool, self._batch
        spec = pool.specs[layer]
        group, splits = spec.group, spec.has_bidirectional_images and bool(batch.bidirectional_rows)
        if group not in self._slots:
            self._slots[group] = pool.locate([each.in_group(group) for each in batch.segments]).unbind()
        if (group, splits) not in self._metadata:
            segments = batch.split_segments() if splits else batch.segments
            self._metadata[group, splits] = self._backend.metadata(
                [each.in_group(group) for each in segments]
            )
        if spec.shares is None:
            pool.write(layer, self._slots[group], keys, values)
        return self._backend.attend(layer, self._metadata[group, splits], queries)
