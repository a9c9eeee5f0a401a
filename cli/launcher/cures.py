"""Finds the flags under which a model fits its memory, by trying them on its footprint."""

import itertools
import json
import math
import shlex
from typing import Any

from ...engine.planning.config import Blueprint
from ...engine.planning.footprint import Footprint
from ...engine.planning.sizing import MIN_PAGES, bytes_for_one_request
from ..settings.flags import flag_of

Changes = dict[str, Any]

_MIB = 2**20
_SHORTEST_CONTEXT = 2048
_MODEST_PIXELS = 2**21
_SMALL_STEP = {"max_num_seqs": 16, "max_num_batched_tokens": 2048}


def can_start(footprint: Footprint) -> bool:
    return footprint.capacity.num_pages >= MIN_PAGES and min(footprint.headroom_bytes) >= 0


def fits(blueprint: Blueprint) -> bool:
    """Whether it starts, with room for a request of full length."""
    footprint = Footprint.of(blueprint)
    limits = blueprint.settings.limits_within(blueprint.limits, footprint.capacity)
    return can_start(footprint) and footprint.capacity.num_tokens >= limits.max_model_len


def tensor_parallel_sizes(blueprint: Blueprint) -> list[int]:
    num_heads = blueprint.target.shape.num_heads
    return [size for size in range(1, num_heads + 1) if num_heads % size == 0]


def find_cure(blueprint: Blueprint) -> str | None:
    """Flags that fit: on the fewest cards, and then with the longest context."""
    choices = _more_ranks(blueprint), _narrower(blueprint), _shorter(blueprint), _smaller_steps(blueprint)
    # These change the image processor, which is too slow to build again for every trial.
    bases = [(images, blueprint.changed(**images)) for images in ({}, *_smaller_images(blueprint))]
    for parts in itertools.product(*([{}, *each] for each in choices)):
        changes = {name: value for part in parts for name, value in part.items()}
        for images, base in bases:
            for cache in ({}, *_exact_cache(base.changed(**changes))):
                if fits(base.changed(**changes, **cache)):
                    return " ".join(_as_flag(*change) for change in (changes | images | cache).items())
    return None


def _more_ranks(blueprint: Blueprint) -> list[Changes]:
    assert blueprint.gpus is not None
    current = blueprint.settings.tensor_parallel_size
    most = len(blueprint.gpus.memory_bytes) // (blueprint.num_local_ranks // current)
    return [{"tensor_parallel_size": n} for n in tensor_parallel_sizes(blueprint) if current < n <= most]


def _narrower(blueprint: Blueprint) -> list[Changes]:
    if blueprint.dtype.itemsize == 2:
        return []
    return [{"dtype": "bfloat16" if blueprint.device == "cpu" else "auto"}]


def _shorter(blueprint: Blueprint) -> list[Changes]:
    powers = (2**exponent for exponent in reversed(range((blueprint.limits.max_model_len - 1).bit_length())))
    return [{"max_model_len": length} for length in powers if length >= _SHORTEST_CONTEXT]


def _smaller_steps(blueprint: Blueprint) -> list[Changes]:
    changes = {name: most for name, most in _SMALL_STEP.items() if getattr(blueprint.limits, name) > most}
    if not blueprint.settings.enable_chunked_prefill:
        changes.pop("max_num_batched_tokens", None)  # it would refuse the long prompts that are to fit
    return [changes] if changes else []


def _smaller_images(blueprint: Blueprint) -> list[Changes]:
    """Qwen's default is over 12 megapixels, for which the tower needs gigabytes."""
    vision = blueprint.target.vision
    if not (vision and blueprint.takes_images and "max_pixels" in vision.tunable_settings):
        return []
    if math.prod(blueprint.target.costliest_image.size) <= _MODEST_PIXELS:
        return []
    return [{"mm_processor_kwargs": blueprint.settings.mm_processor_kwargs | {"max_pixels": _MODEST_PIXELS}}]


def _exact_cache(blueprint: Blueprint) -> list[Changes]:
    # Left to itself, a card's cache already takes all that --gpu-memory-utilization allows.
    if blueprint.device == "cuda" and blueprint.settings.kv_cache_memory_bytes is None:
        return []
    return [{"kv_cache_memory_bytes": math.ceil(bytes_for_one_request(blueprint) / _MIB) * _MIB}]


def _as_flag(name: str, value: Any) -> str:
    if name.endswith("_bytes"):
        value = f"{value // _MIB}MiB"
    return f"{flag_of(name)} {shlex.quote(json.dumps(value)) if isinstance(value, dict) else value}"
