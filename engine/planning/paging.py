"""Divides a model's attention layers into groups, so that those with a window can give back their pages.

All pages are of one size, whichever group or recurrent state they serve. So one pool, one prefix cache and
one index of kept pages hold them all.
"""

from functools import lru_cache
from itertools import accumulate

from msgspec.structs import replace

from ...contract.model import PageLayout
from ..kernels.kv_pool import CacheSpec, in_groups, page_elements
from ..kernels.state_pages import num_state_pages
from .config import EngineConfig

_MAX_GROUPS = 8  # each costs a page table, and the metadata of attention in every step


def page_layout(config: EngineConfig) -> PageLayout:
    target, limits = config.target, config.limits
    layout = PageLayout()
    # A draft model's cache uses the same page numbers, and has windows of its own or none.
    if target.trace and not config.draft:
        layout = group_layers(tuple(target.trace.cache_specs), limits.max_model_len)
    elif target.text_config.model_type == "mistral" and not config.draft and not target.embedding:
        window = target.text_config.sliding_window  # the fused decoder has one page table for all its layers
        layout = PageLayout((window if window and window < limits.max_model_len else None,))
    if any(layout.windows):
        layout = replace(layout, lookahead=limits.max_num_batched_tokens, max_length=limits.max_model_len)
    if not target.trace:
        return layout
    elements = page_elements(in_groups(target.trace.cache_specs, layout), config.page_size)
    return replace(
        layout, state_pages=num_state_pages(target.trace.state_size, elements * config.dtype.itemsize)
    )


@lru_cache(maxsize=64)
def group_layers(specs: tuple[CacheSpec, ...], max_length: int) -> PageLayout:
    """The groups that leave the least of their pages empty. A group's layers all have the same window."""
    windows = [_window_kept(specs, layer, max_length) for layer in range(len(specs))]
    if not any(windows):
        return PageLayout()
    sizes = [spec.token_elements for spec in specs]
    page_sizes = {
        total
        for window in set(windows)
        for total in accumulate(size for size, own in zip(sizes, windows, strict=True) if own == window)
        if total >= max(sizes)
    }
    layouts = {size: _fill_groups(specs, windows, size) for size in page_sizes}
    costs = [(size * len(each.windows), len(each.windows), size) for size, each in layouts.items()]
    best = min((cost for cost in costs if cost[1] <= _MAX_GROUPS), default=None)
    return layouts[best[2]] if best else PageLayout()


def _window_kept(specs: tuple[CacheSpec, ...], layer: int, max_length: int) -> int | None:
    """How far back this layer's keys are read, by itself or by the layers that share them."""
    readers = [spec for other, spec in enumerate(specs) if layer in (other, spec.shares)]
    window = max(spec.window or max_length for spec in readers)
    return window if window < max_length else None


def _fill_groups(specs: tuple[CacheSpec, ...], windows: list[int | None], group_size: int) -> PageLayout:
    """Each layer joins the first group with its window that has room for its keys and values."""
    group_windows: list[int | None] = []
    room: list[int] = []
    layer_groups: list[int] = []
    for spec, window in zip(specs, windows, strict=True):
        if spec.shares is not None:
            layer_groups.append(layer_groups[spec.shares])
            continue
        fitting = (
            at for at, own in enumerate(group_windows) if own == window and room[at] >= spec.token_elements
        )
        group = next(fitting, len(room))
        if group == len(room):
            group_windows.append(window)
            room.append(group_size)
        room[group] -= spec.token_elements
        layer_groups.append(group)
    return PageLayout(tuple(group_windows), tuple(layer_groups))
