"""Finds the flags under which a model fits its memory, by trying them on its footprint."""

import itertools
import json
import math
import shlex
from typing import Any

from ...engine.planning.config import EngineConfig
from ...engine.planning.footprint import Footprint
from ...engine.planning.sizing import bytes_for_one_request, min_pages
from ..settings.flags import flag_of

Changes = dict[str, Any]

_MIB = 2**20
_SHORTEST_CONTEXT = 2048
_MODEST_PIXELS = 2**21
_SMALL_STEP = {"max_num_seqs": 16, "max_num_batched_tokens": 2048}


def can_start(footprint: Footprint) -> bool:
    return (
        footprint.capacity.num_pages >= min_pages(footprint.capacity) and min(footprint.headroom_bytes) >= 0
    )


def fits(config: EngineConfig) -> bool:
    """Whether it starts, with room for a request of full length."""
    footprint = Footprint.of(config)
    limits = config.settings.limits_within(config.limits, footprint.capacity)
    return can_start(footprint) and footprint.capacity.num_tokens >= limits.max_model_len


def tensor_parallel_sizes(config: EngineConfig) -> list[int]:
    if config.target.trace:  # the general backbone is not split
        return [1]
    num_heads = config.target.shape.num_heads
    return [size for size in range(1, num_heads + 1) if num_heads % size == 0]


def find_cure(config: EngineConfig) -> str | None:
    """Flags that fit: on the fewest cards, and then with the longest context."""
    choices = _more_ranks(config), _narrower(config), _shorter(config), _smaller_steps(config)
    # These change the image processor, which is too slow to build again for every trial.
    bases = [(images, config.changed(**images)) for images in ({}, *_smaller_images(config))]
    for parts in itertools.product(*([{}, *each] for each in choices)):
        changes = {name: value for part in parts for name, value in part.items()}
        for images, base in bases:
            for cache in ({}, *_exact_cache(base.changed(**changes))):
                if fits(base.changed(**changes, **cache)):
                    return " ".join(_as_flag(*change) for change in (changes | images | cache).items())
    return None


def _more_ranks(config: EngineConfig) -> list[Changes]:
    assert config.gpus is not None
    if config.target.is_encoder:
        return []
    current = config.settings.tensor_parallel_size
    most = len(config.gpus.memory_bytes) // (config.num_local_ranks // current)
    return [{"tensor_parallel_size": n} for n in tensor_parallel_sizes(config) if current < n <= most]


def _narrower(config: EngineConfig) -> list[Changes]:
    if config.dtype.itemsize == 2:
        return []
    return [{"dtype": "bfloat16" if config.device == "cpu" else "auto"}]


def _shorter(config: EngineConfig) -> list[Changes]:
    powers = (2**exponent for exponent in reversed(range((config.limits.max_model_len - 1).bit_length())))
    return [{"max_model_len": length} for length in powers if length >= _SHORTEST_CONTEXT]


def _smaller_steps(config: EngineConfig) -> list[Changes]:
    changes = {name: most for name, most in _SMALL_STEP.items() if getattr(config.limits, name) > most}
    if not config.settings.enable_chunked_prefill:
        changes.pop("max_num_batched_tokens", None)  # it would refuse the long prompts that are to fit
    return [changes] if changes else []


def _smaller_images(config: EngineConfig) -> list[Changes]:
    """Qwen's default is over 12 megapixels, for which the tower needs gigabytes."""
    vision = config.target.vision
    if not (vision and config.takes_images and "max_pixels" in vision.tunable_settings):
        return []
    if math.prod(config.target.costliest_image.size) <= _MODEST_PIXELS:
        return []
    return [{"mm_processor_kwargs": config.settings.mm_processor_kwargs | {"max_pixels": _MODEST_PIXELS}}]


def _exact_cache(config: EngineConfig) -> list[Changes]:
    # By default, a card's cache already takes all that --gpu-memory-utilization allows.
    if config.device == "cuda" and not (
        config.settings.kv_cache_memory_bytes or config.settings.kv_cache_tokens
    ):
        return []
    return [{"kv_cache_memory_bytes": math.ceil(bytes_for_one_request(config) / _MIB) * _MIB}]


def _as_flag(name: str, value: Any) -> str:
    if name.endswith("_bytes"):
        value = f"{value // _MIB}MiB"
    return f"{flag_of(name)} {shlex.quote(json.dumps(value)) if isinstance(value, dict) else value}"
