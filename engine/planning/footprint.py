"""What each rank will allocate, worked out from configuration files alone.

Weights and pages are counted. Working memory is an estimate, which a CUDA engine replaces by a measurement.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from ...contract.model import Capacity
from ...contract.resources import usable_memory_bytes
from ..kernels.kv_pool import FIRST_CROSS_PAGE, num_pool_pages
from .config import EngineConfig, ModelConfig
from .shape import Shard
from .sizing import bytes_per_slot, capacity_within, cpu_cache_bytes, empty_capacity, kept_copy_bytes

_MIB = 2**20
_CONTEXT_BYTES = 768 * _MIB  # the CUDA context, with cuBLAS and the kernels that it has loaded
_NCCL_BYTES = 512 * _MIB
_GRAPH_BYTES = 512 * _MIB
_LOGIT_COPIES = 10  # log-probabilities, weights, and top_p's sort with its 64-bit indices
_TOWER_COPIES = 24  # of the hidden states: the MLP's, and those of the layers whose features are kept


class RankBytes(NamedTuple):
    layers: int
    embeddings: int  # with the head
    tower: int
    draft: int
    cache: int
    image_cache: int
    working: int

    @property
    def weights(self) -> int:
        return self.layers + self.embeddings + self.tower + self.draft


@dataclass(frozen=True)
class Footprint:
    capacity: Capacity
    ranks: list[RankBytes]  # rank 0, and the largest of the other ranks if there are any
    memory_bytes: int  # of each card, or of the machine
    headroom_bytes: list[int]  # on the cards of `ranks`, or on the machine
    kept_copy_bytes: int  # of the host's memory, for a rank's copy of its kept pages

    @classmethod
    def of(cls, config: EngineConfig) -> "Footprint":
        return _on_cpu(config) if config.device == "cpu" else _on_cuda(config)


def runtime_bytes(config: EngineConfig) -> int:
    """What a CUDA process holds besides its tensors."""
    return _CONTEXT_BYTES + (_NCCL_BYTES if config.settings.tensor_parallel_size > 1 else 0)


def graph_bytes(config: EngineConfig) -> int:
    return 0 if config.settings.enforce_eager or config.target.embedding else _GRAPH_BYTES


def _on_cuda(config: EngineConfig) -> Footprint:
    assert config.gpus is not None
    card_bytes = min(config.gpus.memory_bytes[: config.num_local_ranks])
    leader = _ranks(config, empty_capacity(config))[0]
    left_bytes = int(card_bytes * config.settings.gpu_memory_utilization) - sum(leader)
    capacity = capacity_within(config, config.settings.kv_cache_memory_bytes or left_bytes)
    ranks = _ranks(config, capacity)
    headroom_bytes = [card_bytes - sum(rank) for rank in ranks]
    return Footprint(capacity, ranks, card_bytes, headroom_bytes, _kept_copy(config, ranks[0]))


def _on_cpu(config: EngineConfig) -> Footprint:
    num_ranks = config.settings.tensor_parallel_size

    def one_replica(ranks: list[int]) -> int:
        return ranks[0] + (num_ranks - 1) * ranks[-1]

    # Replicas are forks, and share one copy of the weights.
    weight_bytes = one_replica([rank.weights for rank in _ranks(config, empty_capacity(config))])
    cache_bytes = config.settings.kv_cache_memory_bytes or cpu_cache_bytes(config, weight_bytes)
    capacity = capacity_within(config, cache_bytes)
    ranks = _ranks(config, capacity)
    own_bytes = one_replica([sum(rank) - rank.weights + _kept_copy(config, rank) for rank in ranks])
    memory_bytes = usable_memory_bytes()
    headroom_bytes = memory_bytes - weight_bytes - own_bytes * (config.num_local_ranks // num_ranks)
    return Footprint(capacity, ranks, memory_bytes, [headroom_bytes], _kept_copy(config, ranks[0]))


def _kept_copy(config: EngineConfig, rank: RankBytes) -> int:
    return (
        min(kept_copy_bytes(config) or 0, rank.cache + rank.image_cache) if config.settings.keeps_pages else 0
    )


def _ranks(config: EngineConfig, capacity: Capacity) -> list[RankBytes]:
    last = config.settings.tensor_parallel_size - 1
    return [_rank(config, capacity, rank) for rank in sorted({0, last})]


def _rank(config: EngineConfig, capacity: Capacity, rank: int) -> RankBytes:
    target, draft = config.target, config.draft
    shard = Shard(target.shape, rank, config.settings.tensor_parallel_size)
    token_bytes, image_row_bytes = bytes_per_slot(config, rank)
    follower = RankBytes(
        layers=_layer_bytes(config, target, shard),
        embeddings=0,
        tower=0,
        draft=0,
        cache=num_pool_pages(capacity) * capacity.page_size * token_bytes,
        image_cache=(FIRST_CROSS_PAGE + capacity.num_cross_pages) * capacity.page_size * image_row_bytes,
        working=_working_bytes(config, shard),
    )
    if rank > 0:
        return follower
    if target.is_encoder:
        table_bytes = target.counts.embeddings * _module_itemsize(config)
        return follower._replace(layers=_encoder_bytes(config), embeddings=table_bytes)
    return follower._replace(
        embeddings=_embedding_bytes(config, target),
        tower=_tower_bytes(config, target) if config.takes_images else 0,
        draft=_draft_bytes(config, draft) if draft else 0,
    )


def _matrix_itemsize(config: EngineConfig, model: ModelConfig) -> int:
    itemsize = config.dtype.itemsize
    return min(model.stored_dtype.itemsize, itemsize) if config.device == "cpu" else itemsize


def _layer_bytes(config: EngineConfig, model: ModelConfig, shard: Shard) -> int:
    if model.trace:
        matrices, _, others = model.trace.counts
        other_bytes = others * (4 if config.device == "cpu" else config.dtype.itemsize)
        return (matrices - model.counts.head) * _matrix_itemsize(config, model) + other_bytes
    norms = 2 * model.shape.hidden_size * config.dtype.itemsize
    one_layer = shard.num_layer_weights * _matrix_itemsize(config, model) + norms
    return one_layer * (shard.shape.num_layers + shard.shape.num_cross_layers)


def _embedding_bytes(config: EngineConfig, model: ModelConfig) -> int:
    counts = model.counts
    head = counts.head * _matrix_itemsize(config, model)
    tables = model.trace.counts.tables if model.trace else counts.embeddings
    if config.device == "cpu":
        return head + (tables - counts.embeddings * counts.is_tied) * model.stored_dtype.itemsize
    return tables * config.dtype.itemsize + (0 if counts.is_tied else head)


def _module_itemsize(config: EngineConfig) -> int:
    """Of a tower's or an encoder's weights that are not matrices."""
    return 4 if config.device == "cpu" else config.dtype.itemsize


def _encoder_bytes(config: EngineConfig) -> int:
    """All but the table of tokens."""
    skeleton = config.target.skeleton
    matrices: int = sum(module.weight.numel() for module in skeleton.modules() if type(module) is nn.Linear)
    rest: int = skeleton.num_parameters() - matrices - config.target.counts.embeddings
    return matrices * _matrix_itemsize(config, config.target) + rest * _module_itemsize(config)


def _tower_bytes(config: EngineConfig, model: ModelConfig) -> int:
    matrices = model.counts.tower_matrices * _matrix_itemsize(config, model)
    return matrices + model.counts.tower_rest * _module_itemsize(config)


def _draft_bytes(config: EngineConfig, draft: ModelConfig) -> int:
    """A draft reads no images, so neither its tower nor its cross-attention layers are loaded."""
    shape = replace(draft.shape, num_cross_layers=0)
    return _layer_bytes(config, draft, Shard(shape)) + _embedding_bytes(config, draft)


def _working_bytes(config: EngineConfig, shard: Shard) -> int:
    """The tower, the decoder and the sampler take turns, so the largest of them counts."""
    target, itemsize = config.target, config.dtype.itemsize
    row_width = 6 * target.shape.hidden_size + 3 * (shard.columns.stop - shard.columns.start)
    # An encoder takes its longest input in one step.
    num_rows = max(config.limits.max_num_batched_tokens, config.limits.max_model_len * target.is_encoder)
    peaks = [num_rows * row_width * itemsize]
    if shard.rank == 0:
        num_logits = target.counts.head // target.shape.hidden_size
        peaks.append(config.max_sampled_rows * num_logits * 4 * _LOGIT_COPIES)
    if shard.rank == 0 and target.vision and config.takes_images:
        count, length = target.costliest_image.encoder_shape
        peaks.append(count * length * target.vision.tower_width * _TOWER_COPIES * itemsize)
    if config.device == "cpu":
        return max(peaks)
    return max(peaks) + runtime_bytes(config) + graph_bytes(config)
