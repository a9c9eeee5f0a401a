"""From an input's hidden states to its vector: pooling, then the Dense and Normalize modules, in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from ...contract.embedding import Dense, EmbeddingConfig, PoolingMode
from ...contract.errors import StartupError
from ..sampling.outcomes import NoToken
from ..scheduling.sequence import Sequence
from ..scheduling.step import Chunk, ChunkResult

_normalize = partial(F.normalize, dim=-1)


@dataclass(frozen=True)
class EmbeddingHead:
    """All that follows the transformer. Its weights are copies in memory, so that an engine needs no file."""

    config: EmbeddingConfig
    weights: dict[Dense, dict[str, Tensor]]

    @classmethod
    def read(cls, folder: Path, config: EmbeddingConfig) -> "EmbeddingHead":
        weights, size = {}, config.hidden_size * len(config.modes)
        for dense in (module for module in config.modules if isinstance(module, Dense)):
            weights[dense], size = _read_weights(folder / dense.weights, dense, size), dense.out_features
        return cls(config, weights)


class Pooler:
    def __init__(self, head: EmbeddingHead, device: torch.device) -> None:
        self._config = head.config
        self._modules: list[Callable[[Tensor], Tensor]] = [
            _dense(module, head.weights[module], device) if isinstance(module, Dense) else _normalize
            for module in head.config.modules
        ]
        # A decoder may compute an input over several steps. These are its totals, by the chunk's end.
        self._totals: WeakKeyDictionary[Sequence, dict[int, Tensor]] = WeakKeyDictionary()

    def __call__(self, chunks: list[Chunk], own_rows: tuple[Tensor, ...]) -> list[ChunkResult]:
        """`own_rows` are each chunk's hidden states. A chunk that ends its input gets the vector."""
        totals = [self._add(chunk, rows.float()) for chunk, rows in zip(chunks, own_rows, strict=True)]
        # Unfinished inputs go through too, to learn whether they are finite so far.
        vectors = self._finish(torch.stack(totals), [chunk.stop for chunk in chunks]).cpu()
        results = []
        for (sequence, _, stop), vector in zip(chunks, vectors, strict=True):
            if not vector.isfinite().all():
                results.append(ChunkResult(error=NoToken.NOT_FINITE))
            elif stop < len(sequence):
                results.append(ChunkResult())
            else:
                results.append(ChunkResult(embedding=self._encode(vector, sequence.job.embedding_size)))
        return results

    def _add(self, chunk: Chunk, rows: Tensor) -> Tensor:
        """Each mode's total over the input up to this chunk's end: [modes, hidden_size]."""
        sequence, start, stop = chunk
        earlier = self._totals.get(sequence, {}).get(start)
        # Only the last token's state can be pooled after a prefix that came from the cache.
        assert earlier is not None or start == 0 or not self._config.needs_every_token
        totals = torch.stack(
            [
                _total(mode, rows, start, None if earlier is None else earlier[index])
                for index, mode in enumerate(self._config.modes)
            ]
        )
        if stop < len(sequence):
            # The earlier totals stay too, since a step that runs out of memory is repeated.
            self._totals[sequence] = {stop: totals} | ({} if earlier is None else {start: earlier})
        return totals

    def _finish(self, totals: Tensor, lengths: list[int]) -> Tensor:
        divisors = [[_divisor(mode, length) for mode in self._config.modes] for length in lengths]
        vectors = (totals / totals.new_tensor(divisors)[:, :, None]).flatten(1)
        for module in self._modules:
            vectors = module(vectors)
        # An activation such as tanh would hide an overflow.
        return vectors.where(totals.flatten(1).isfinite().all(1, keepdim=True), torch.nan)

    def _encode(self, vector: Tensor, size: int | None) -> bytes:
        if size and size < len(vector):
            vector = _normalize(vector[:size]) if self._config.is_normalized else vector[:size]
        return vector.numpy().astype("<f4").tobytes()


def _total(mode: PoolingMode, rows: Tensor, start: int, earlier: Tensor | None) -> Tensor:
    match mode:
        case "cls":
            return rows[0] if earlier is None else earlier
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0) if earlier is None else torch.maximum(rows.amax(0), earlier)
        case "weightedmean":
            rows = rows * torch.arange(start + 1, start + 1 + len(rows), device=rows.device)[:, None]
    return rows.sum(0) if earlier is None else rows.sum(0) + earlier


def _divisor(mode: PoolingMode, length: int) -> float:
    sums = {"mean": length, "mean_sqrt_len_tokens": length**0.5, "weightedmean": length * (length + 1) / 2}
    return float(sums.get(mode, 1))


def _dense(dense: Dense, stored: dict[str, Tensor], device: torch.device) -> Callable[[Tensor], Tensor]:
    weights = {name: tensor.to(device, torch.float32) for name, tensor in stored.items()}
    activation: Callable[[Tensor], Tensor] = getattr(torch.nn, dense.activation)()

    def apply(vectors: Tensor) -> Tensor:
        output = activation(F.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not dense.use_residual:
            return output
        residual = weights.get("residual.weight")
        return output + (vectors if residual is None else F.linear(vectors, residual))

    return apply


def _read_weights(path: Path, dense: Dense, input_size: int) -> dict[str, Tensor]:
    try:
        weights = load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} does not load ({error}); download or copy it again.") from error
    wanted: dict[str, tuple[int, ...]] = {"linear.weight": (dense.out_features, input_size)}
    if dense.bias:
        wanted["linear.bias"] = (dense.out_features,)
    if dense.use_residual and input_size != dense.out_features:
        wanted["residual.weight"] = (dense.out_features, input_size)
    if {name: tuple(tensor.shape) for name, tensor in weights.items()} != wanted:
        raise StartupError(f"{path} does not hold the weights {wanted}; download or copy it again.")
    return weights
