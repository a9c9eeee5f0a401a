"""The check, at first start, that our paged forward pass gives the same answer as transformers'."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..device.forward_batch import CrossSegment, ForwardBatch, Segment
from ..kernels.attention_check import relative_error
from ..kernels.kv_pool import CANARY_PAGE, FIRST_CROSS_PAGE, FIRST_JOB_PAGE
from ..models.model import LanguageModel

_DEPTH = 4  # reaches Llama 3.2 Vision's first cross-attention layer
_NUM_IMAGE_SLOTS = 8


class ParityError(Exception):
    """Our forward pass differs from transformers' by more than rounding."""


def check_parity(model: LanguageModel, checkpoint: Any) -> None:
    """Compare on a prompt that crosses a page, computed as two chunks and then a single token."""
    length = model.page_size + 12
    inputs = model.embed([(100 + 37 * index) % model.num_logits for index in range(length)])
    cross = model.cache.cross_attention
    has_images = cross is not None and cross.pool.num_pages > FIRST_CROSS_PAGE
    image_states = inputs[:_NUM_IMAGE_SLOTS].flip(1) if has_images else None

    pages, image_pages = [FIRST_JOB_PAGE, CANARY_PAGE], [FIRST_CROSS_PAGE]
    parts = []
    for start, stop in ((0, length - 15), (length - 15, length - 1), (length - 1, length)):
        is_first = start == 0
        batch = ForwardBatch(
            segments=[Segment(pages, start, stop)],
            positions=[list(range(start, stop))],
            fresh_pages=pages if is_first else [],
            cross_segments=[CrossSegment(0, stop - start, image_pages, 0, _NUM_IMAGE_SLOTS, False)]
            if has_images
            else [],
            image_segments=[Segment(image_pages, 0, _NUM_IMAGE_SLOTS)] if has_images and is_first else [],
            depth=_DEPTH,
        )
        parts.append(model.run(batch, inputs[start:stop], image_states if is_first else None))

    reference = partial(_reference, checkpoint.get_decoder(), inputs, image_states)
    exact = reference(torch.float32)
    error = relative_error(torch.cat(parts), exact)
    if error <= (1e-3 if model.dtype == torch.float32 else 0.1):
        return
    # Where attention scores are huge, transformers' own half-precision error exceeds that tolerance.
    if not error <= 2 * relative_error(reference(model.dtype), exact):
        raise ParityError(f"hidden states differ from transformers' by {error:.2%}")


def _reference(text_model: Any, inputs: Tensor, image_states: Tensor | None, dtype: torch.dtype) -> Tensor:
    """transformers' answer, on the CPU."""
    extra = {}
    if image_states is not None:
        # Without a mask, transformers' SDPA would attend to the image causally.
        mask = torch.zeros(1, 1, len(inputs), len(image_states), dtype=dtype)
        extra = {"cross_attention_states": image_states.to("cpu", dtype)[None], "cross_attention_mask": mask}
    with _first_layers_in(dtype, text_model):
        output = text_model(inputs_embeds=inputs.to("cpu", dtype)[None], use_cache=False, **extra)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


@contextmanager
def _first_layers_in(dtype: torch.dtype, text_model: Any) -> Iterator[None]:
    """Convert each layer only while it runs, so that there is never a second copy of the model."""
    originals: dict[nn.Parameter, Tensor] = {}

    def convert(module: nn.Module, _: object) -> None:
        for parameter in module.parameters():
            originals[parameter] = parameter.data
            parameter.data = parameter.data.to(dtype)

    def restore(*_: object) -> None:
        while originals:
            parameter, data = originals.popitem()
            parameter.data = data

    layers = text_model.layers
    text_model.layers = layers[:_DEPTH]
    modules = [*text_model.layers, text_model.norm]
    hooks = [module.register_forward_pre_hook(convert) for module in modules]
    hooks += [module.register_forward_hook(restore) for module in modules]
    try:
        yield
    finally:
        text_model.layers = layers
        for hook in hooks:
            hook.remove()
