"""How large the cache is."""

from msgspec.structs import replace

from ...contract.model import Capacity
from ...contract.resources import usable_memory_bytes
from ..kernels.kv_pool import in_groups, page_elements
from .config import EngineConfig, ModelConfig
from .paging import page_layout
from .shape import Shard


def cpu_cache_bytes(config: EngineConfig, weight_bytes: int) -> int:
    """A quarter of the memory that the weights leave each rank, or up to half if one request needs it."""
    left = (usable_memory_bytes() - weight_bytes) // config.num_local_ranks
    return min(max(left // 4, bytes_for_one_request(config)), left // 2)


def kept_copy_bytes(config: EngineConfig) -> int | None:
    """The most host memory for one rank's copy of its kept pages. None if they are kept in place."""
    if asked := config.settings.kept_pages_memory_bytes:
        return asked
    return None if config.device == "cpu" else usable_memory_bytes() // 4 // config.num_local_ranks


def bytes_per_slot(config: EngineConfig, rank: int = 0) -> tuple[int, int]:
    """A rank's cache bytes for a token in a page, and for an image row. Rank 0's include the draft's."""
    if config.target.is_encoder:
        return 0, 0

    def layer_elements(model: ModelConfig, num_ranks: int) -> int:
        return 2 * len(Shard(model.shape, 0, num_ranks).kv_heads) * model.shape.head_dim

    def token_elements(model: ModelConfig, num_ranks: int) -> int:
        if model.trace:
            return page_elements(in_groups(model.trace.cache_specs, page_layout(config)), 1)
        return layer_elements(model, num_ranks) * model.shape.num_layers

    target, draft, num_ranks = config.target, config.draft, config.settings.tensor_parallel_size
    token = token_elements(target, num_ranks) + (token_elements(draft, 1) if draft and rank == 0 else 0)
    image_row = layer_elements(target, num_ranks) * target.shape.num_cross_layers
    return token * config.dtype.itemsize, image_row * config.dtype.itemsize


def empty_capacity(config: EngineConfig) -> Capacity:
    return Capacity(config.page_size, 0, 0, config.cross_slots_per_image, layout=page_layout(config))


def min_pages(capacity: Capacity) -> int:
    """The parity check crosses from one page of tokens to another."""
    return capacity.pages_held(2 * capacity.page_size)


def bytes_for_one_request(config: EngineConfig) -> int:
    """The least cache that holds a request of full length, with an image if there is a pool for them."""
    empty = empty_capacity(config)
    token_bytes, image_row_bytes = bytes_per_slot(config)
    num_pages = max(min_pages(empty), empty.pages_held(config.limits.max_model_len))
    num_cross_pages = empty.cross_pages_for(1) if config.takes_images else 0
    return config.page_size * (num_pages * token_bytes + num_cross_pages * image_row_bytes)


def capacity_within(config: EngineConfig, num_bytes: int) -> Capacity:
    """Divide memory between the pools, giving neither more than a full batch could use.

    --kv-cache-tokens fixes the size of the tokens' pool instead.
    """
    limits, page_size = config.limits, config.page_size
    page_bytes, cross_page_bytes = (page_size * cost for cost in bytes_per_slot(config))
    empty = empty_capacity(config)
    # The pages that a sequence has given back, and two checkpoints of its state, serve its next turn.
    own_pages = (
        len(empty.layout.windows) * empty.pages_for(limits.max_model_len) + 4 * empty.layout.state_pages
    )
    most_pages = max(min_pages(empty), limits.max_num_seqs * own_pages)
    if config.target.is_encoder:  # it has no cache, so none limits it
        return Capacity(page_size, most_pages)
    num_cross_pages = 0
    if cross_page_bytes and config.takes_images:
        one_image = empty.cross_pages_for(1)
        wanted = max(limits.max_num_seqs, config.settings.max_images) * one_image
        num_cross_pages = min(wanted, max(one_image, num_bytes // 2 // cross_page_bytes))
        # Images get up to half, or less if that lets a request of full length fit.
        if (spare_bytes := num_bytes - bytes_for_one_request(config)) >= 0:
            num_cross_pages = min(num_cross_pages, one_image + spare_bytes // cross_page_bytes)
    num_pages = min((num_bytes - num_cross_pages * cross_page_bytes) // page_bytes, most_pages)
    if num_tokens := config.settings.fixed_cache_tokens:
        token_pages = len(empty.layout.windows) * empty.pages_for(num_tokens)
        num_pages = max(min_pages(empty), token_pages + 2 * empty.layout.state_pages)
    return replace(empty, num_pages=max(0, num_pages), num_cross_pages=num_cross_pages)
