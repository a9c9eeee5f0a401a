"""Settings that do not suit the model, the machine or each other, each with the change that cures it."""

from collections.abc import Iterator
from typing import NamedTuple

from .blueprint import Blueprint


class Conflict(NamedTuple):
    message: str
    is_fatal: bool = True  # otherwise the server starts, but refuses some requests


def find_conflicts(blueprint: Blueprint) -> list[Conflict]:
    return list(_image_budget(blueprint))


def _image_budget(blueprint: Blueprint) -> Iterator[Conflict]:
    settings, budget = blueprint.settings, blueprint.limits.max_num_batched_tokens
    if settings.enable_chunked_prefill or not settings.max_images or not blueprint.target.vision:
        return
    cost = sum(blueprint.target.vision.costliest_layout().lengths)
    if cost > budget:
        yield Conflict(
            f"An image can cost {cost} tokens, and without chunked prefill a prompt must fit one step of "
            f"{budget}, so large images will be refused. Pass --enable-chunked-prefill, or raise "
            "--max-num-batched-tokens.",
            is_fatal=False,
        )
