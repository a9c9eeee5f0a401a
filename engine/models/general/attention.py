"""The attention function that transformers' layers call. `planning/tracing.py` has read its arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from ...device.forward_batch import ForwardBatch
from ...kernels.attention_step import AttentionStep
from .recurrent import RecurrentStep

NAME = "selfright"  # it has no mask function, so transformers builds no masks


class ForwardPass(NamedTuple):
    """What our modules need inside transformers' model, which does not hand arguments down reliably."""

    batch: ForwardBatch
    attention: AttentionStep
    recurrence: RecurrentStep
    calls: Iterator[int]  # numbers the calls of attention, which are the cache's layers


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")


@contextmanager
def forward_pass(batch: ForwardBatch, attention: AttentionStep, recurrence: RecurrentStep) -> Iterator[None]:
    token = current_pass.set(ForwardPass(batch, attention, recurrence, count()))
    try:
        yield
    finally:
        current_pass.reset(token)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head_dim], and gives [1, rows, heads, head_dim]."""
    current = current_pass.get()
    by_row = (each[0].transpose(0, 1) for each in (query, key, value))
    return current.attention.attend(next(current.calls), *by_row)[None], None


AttentionInterface.register(NAME, _attend)
