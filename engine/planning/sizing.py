"""How large the cache is."""

from ...contract.model import Capacity
from ...contract.resources import usable_memory_bytes
from .config import Blueprint
from .shape import Shape, Share

MIN_PAGES = 2  # the parity check crosses from one page to another
_CPU_CACHE_CAP_BYTES = 2 * 2**30


def cpu_cache_bytes(blueprint: Blueprint, weight_bytes: int) -> int:
    """For each rank: a quarter of what the weights leave, and modest even on a large machine."""
    whole = min(_CPU_CACHE_CAP_BYTES, (usable_memory_bytes() - weight_bytes) // 4)
    return whole // blueprint.num_local_ranks


def bytes_per_slot(blueprint: Blueprint, rank: int = 0) -> tuple[int, int]:
    """What one token costs a rank, and what one row of an image does. Rank 0, with the draft, pays most."""

    def per_layer(shape: Shape, num_ranks: int) -> int:
        return 2 * len(Share(shape, 0, num_ranks).kv_heads) * shape.head_dim * blueprint.dtype.itemsize

    shape, draft = blueprint.target.shape, blueprint.draft
    layer = per_layer(shape, blueprint.settings.tensor_parallel_size)
    drafting = per_layer(draft.shape, 1) * draft.shape.num_layers if draft and rank == 0 else 0
    return layer * shape.num_layers + drafting, layer * shape.num_cross_layers


def empty_capacity(blueprint: Blueprint) -> Capacity:
    return Capacity(blueprint.page_size, 0, 0, blueprint.cross_slots_per_image)


def bytes_for_one_request(blueprint: Blueprint) -> int:
    """The least cache that holds a request of full length, with an image if there is a pool for them."""
    empty = empty_capacity(blueprint)
    token_bytes, image_row_bytes = bytes_per_slot(blueprint)
    num_pages = max(MIN_PAGES, empty.pages_for(blueprint.limits.max_model_len))
    num_cross_pages = empty.cross_pages_for(1) if blueprint.takes_images else 0
    return blueprint.page_size * (num_pages * token_bytes + num_cross_pages * image_row_bytes)


def capacity_within(blueprint: Blueprint, num_bytes: int) -> Capacity:
    """Divide memory between the pools, giving neither more than a full batch could use."""
    limits, page_size = blueprint.limits, blueprint.page_size
    page_bytes, cross_page_bytes = (page_size * cost for cost in bytes_per_slot(blueprint))
    empty = empty_capacity(blueprint)
    num_cross_pages = 0
    if cross_page_bytes and blueprint.takes_images:
        one_image = empty.cross_pages_for(1)
        wanted = max(limits.max_num_seqs, blueprint.settings.max_images) * one_image
        num_cross_pages = min(wanted, max(one_image, num_bytes // 2 // cross_page_bytes))
        # Images get up to half, but not the room that would just let a request of full length fit.
        if (spare_bytes := num_bytes - bytes_for_one_request(blueprint)) >= 0:
            num_cross_pages = min(num_cross_pages, one_image + spare_bytes // cross_page_bytes)
    num_pages = min(
        (num_bytes - num_cross_pages * cross_page_bytes) // page_bytes,
        max(MIN_PAGES, limits.max_num_seqs * empty.pages_for(limits.max_model_len)),
    )
    return Capacity(page_size, max(0, num_pages), num_cross_pages, blueprint.cross_slots_per_image)
