"""The check, at first start, that our paged forward pass gives transformers' logits for the same ids."""

import re
from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from ..device.forward_batch import CrossSegment, ForwardBatch, Segment
from ..kernels.attention_check import relative_error
from ..kernels.kv_pool import CANARY_PAGE, FIRST_CROSS_PAGE, FIRST_JOB_PAGE
from ..kernels.linear import Linear
from ..models.backbone import Backbone
from ..models.model import LanguageModel
from ..planning.module_copy import ModuleCopier, decoder_of, first_layers, layers_of

_MIN_DEPTH = 4
_NUM_COMPARED_ROWS = 32
_MAX_CHUNK_ROWS = 512
_MAX_FLOPS = 1.5e12  # for a prompt that is longer than a window: about ten seconds of two cores
_NUM_IMAGE_SLOTS = 8
_BLOCK_ROWS = 4096  # of a matrix, converted at a time
_LAYER_NUMBER = re.compile(r"idx|index|(layer|block)_(id|num)")


class ParityError(Exception):
    """Our forward pass differs from transformers' by more than rounding."""


def check_parity(model: LanguageModel, checkpoint: Any) -> None:
    """Compare on a prompt that crosses a page and a window, computed in chunks and then as a single token."""
    depth = _depth(model.backbone, checkpoint)
    length = _length(model, checkpoint, depth)
    try:
        _compare(model, checkpoint, _prompt(model, checkpoint, length, seed=0), depth)
    except ParityError:
        # Rounding can tip a near-tie between two experts. A mistake shows on any prompt.
        _compare(model, checkpoint, _prompt(model, checkpoint, length, seed=1), depth)


def release_unchecked_experts(backbone: Backbone, checkpoint: Any) -> None:
    """transformers stacks experts that a file stores apart, so unlike mapped weights they take memory."""
    for module in layers_of(decoder_of(checkpoint))[_depth(backbone, checkpoint) :].modules():
        for name, weight in module._parameters.items():
            if hasattr(module, "has_gate") and weight is not None:
                module._parameters[name] = nn.Parameter(weight.to("meta"), requires_grad=False)


def _compare(model: LanguageModel, checkpoint: Any, token_ids: list[int], depth: int) -> None:
    cross = model.cache.cross_attention
    has_images = cross is not None and cross.pool.num_pages > FIRST_CROSS_PAGE
    image_states = model.embed(token_ids[:_NUM_IMAGE_SLOTS]).flip(1) if has_images else None
    ours = _paged(model, token_ids, image_states, depth)[-_NUM_COMPARED_ROWS:]
    has_head = checkpoint.get_output_embeddings() is not None  # an embedding model has none
    ours = _centred(model.logits(ours)) if has_head else ours

    # SDPA, which is transformers' default, leaves out a soft cap.
    attention = "eager" if any(spec.soft_cap for spec in model.backbone.cache_specs) else None
    reference = partial(_reference, checkpoint, token_ids, image_states, depth, attention)
    exact = reference(torch.float32)
    error = relative_error(ours, exact)
    if error <= (1e-3 if model.dtype == torch.float32 else 0.1):
        return
    # Huge attention scores, or a change of experts, take transformers' own half precision past that too.
    if not error <= 2 * relative_error(reference(model.dtype), exact):
        raise ParityError(
            f"its {'logits' if has_head else 'outputs'} differ from transformers' by {error:.2%}"
        )


def _depth(backbone: Backbone, checkpoint: Any) -> int:
    """How many layers it takes to meet one of each kind."""
    kinds = [_kind_of(layer) for layer in layers_of(decoder_of(checkpoint))]
    if len(backbone.cache_specs) > len(kinds):  # layers that run in a loop cannot be left out
        return len(kinds)
    layer_types = getattr(checkpoint.config.get_text_config(), "layer_types", None) or []
    return max(_MIN_DEPTH, *(1 + each.index(kind) for each in (kinds, layer_types) for kind in set(each)))


def _kind_of(layer: nn.Module) -> str:
    """Its modules, their weights' shapes, and options such as a window or whether RoPE is used."""
    options = [
        (type(module).__name__, name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | str) and not name.startswith("_") and not _LAYER_NUMBER.search(name)
    ]
    return repr((options, [weight.shape for weight in layer.parameters()]))


def _length(model: LanguageModel, checkpoint: Any, depth: int) -> int:
    """Past the longest window that the cache, the context and the time allow."""
    num_layers = len(layers_of(decoder_of(checkpoint)))
    num_pages = model.cache.attention.pool.num_pages - FIRST_JOB_PAGE - 2 * model.num_state_pages
    most = min(
        num_pages // model.num_groups * model.page_size,
        checkpoint.config.get_text_config().max_position_embeddings,
        _MAX_FLOPS / (2 * model.shape.num_weights * min(1, depth / num_layers)),
    )
    lengths = [spec.window + _NUM_COMPARED_ROWS for spec in model.backbone.cache_specs if spec.window]
    return max([model.page_size + 12, *(length for length in lengths if length <= most)])


def _prompt(model: LanguageModel, checkpoint: Any, length: int, seed: int) -> list[int]:
    """It has no image placeholders and no padding, which some models treat apart."""
    options = [*vars(checkpoint.config).items(), *vars(checkpoint.config.get_text_config()).items()]
    special = [value for name, value in options if name.endswith(("_token_id", "_token_index"))]
    drawn = torch.randint(model.num_logits, [2 * length], generator=torch.Generator().manual_seed(seed))
    return [token_id for token_id in drawn.tolist() if token_id not in special][:length]


def _paged(model: LanguageModel, token_ids: list[int], image_states: Tensor | None, depth: int) -> Tensor:
    length, has_images = len(token_ids), image_states is not None
    # The pages are out of order, so that a kernel which ignores the table is found out.
    pages = chain(
        [FIRST_JOB_PAGE, CANARY_PAGE], range(FIRST_JOB_PAGE + 1, model.cache.attention.pool.num_pages)
    )
    segment = model.new_segment(pages, 0, length)
    image_pages = [FIRST_CROSS_PAGE]
    parts = []
    for start, stop in pairwise([*range(0, length - 15, _MAX_CHUNK_ROWS), length - 15, length - 1, length]):
        is_first = start == 0
        segment = replace(segment, start=start, stop=stop, state=segment.next_state, next_state=segment.state)
        batch = ForwardBatch(
            segments=[segment],
            positions=[list(range(start, stop))],
            fresh_pages=[*chain(segment.pages, *segment.other_pages)] if is_first else [],
            cross_segments=[CrossSegment(0, stop - start, image_pages, 0, _NUM_IMAGE_SLOTS, False)]
            if has_images
            else [],
            image_segments=[Segment(image_pages, 0, _NUM_IMAGE_SLOTS)] if has_images and is_first else [],
            depth=depth,
            token_ids=token_ids[start:stop],
        )
        parts.append(model.run(batch, model.embed(batch.token_ids), image_states if is_first else None))
    return torch.cat(parts)


def _reference(
    checkpoint: Any,
    token_ids: list[int],
    image_states: Tensor | None,
    depth: int,
    attention: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """transformers' answer for the last rows, in one pass on the CPU."""
    copier, decoder = _LazyCopier(attention, torch.device("cpu"), dtype), decoder_of(checkpoint)
    if checkpoint.config.get_text_config() is not checkpoint.config:
        for part in checkpoint.base_model.children():
            if part is not decoder:
                copier.substitute(part, part)  # a tower, which a text prompt does not reach
    model, decoder = copier.copy(checkpoint), copier.copy(decoder)
    if image_states is not None:
        # Without a mask, transformers' SDPA would attend to the image causally.
        mask = torch.zeros(1, 1, len(token_ids), len(image_states), dtype=dtype)
        extra = {"cross_attention_states": image_states.to("cpu", dtype)[None], "cross_attention_mask": mask}
        decoder.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | extra), with_kwargs=True)
    if head := model.get_output_embeddings():
        on_all_rows = head.forward
        head.forward = lambda hidden: on_all_rows(hidden[:, -_NUM_COMPARED_ROWS:])
    with first_layers(decoder, depth):
        output: Tensor = model(input_ids=torch.tensor([token_ids]), use_cache=False)[0]
    return _centred(output[0]) if head else output[0, -_NUM_COMPARED_ROWS:]


def _centred(logits: Tensor) -> Tensor:
    """An offset that all logits share means nothing, and a large one would hide an error."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


class _LazyStack:
    def __init__(self, weights: Tensor, dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype

    def __getitem__(self, expert: Any) -> Tensor:
        return self._weights[expert].to(self._dtype)


class _LazyCopier(ModuleCopier):
    """Converts a matrix only while it is used, so that there is never a second copy of the model."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        def multiply(rows: Tensor) -> Tensor:
            product = torch.cat(
                [F.linear(rows, part.to(self.dtype)) for part in weight.split(_BLOCK_ROWS)], 1
            )
            return product if bias is None else product + self.tensor(bias)

        return multiply

    def table(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(weight.index_select, 0)

    def experts(self, module: Any) -> nn.Module:
        experts = self.clone(module, lambda each: each if each.ndim > 2 else self.tensor(each))
        experts.config._experts_implementation = "eager"  # it takes one expert at a time
        vars(experts).update(
            {name: _LazyStack(each, self.dtype) for name, each in module._parameters.items() if each.ndim > 2}
        )
        lazy: nn.Module = experts
        return lazy

    def tensor(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype) if weight.is_floating_point() else weight
