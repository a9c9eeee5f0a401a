"""Finds out what a transformers model asks of attention, and counts its weights, by a run without them.

Architectures state their windows, scales and shared keys in many ways, but all pass them to one attention
function. So ours is registered under a name, records each call, and refuses what it does not know.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..device.diagnosis import first_line
from ..kernels.kv_pool import CacheSpec
from ..kernels.linear import Linear
from .invariance import InvarianceAudit
from .module_copy import ACTIVATIONS, Function, ModuleCopier, SplitModel, activation_of, decoder_of
from .recurrence import LayerState, PackedLayer, StateShapes, TracedLayer, is_recurrent
from .shape import DecoderShape

_NAME = "selfright_trace"
_NUM_ROWS = 3
_FAR_POSITION = 2**24
_NO_LIMIT = (0, math.inf)
_RECURRENT_TYPES = {"linear_attention", "conv", "hybrid"}
_LAYER_TYPES = {"full_attention", "sliding_attention", "mlp", "moe", *_RECURRENT_TYPES}
_NOT_CAUSAL = "has attention that is neither causal nor a causal sliding window"
# transformers hands these down to every attention function, and they change no result.
_IGNORED_ARGUMENTS = {
    *("cache", "use_cache", "position_ids", "position_embeddings", "dropout", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class UnsupportedModelError(Exception):
    """Its text continues a sentence that begins with the model's name."""


class WeightCounts(NamedTuple):
    """Of the language model, by the form in which they are loaded."""

    matrices: int  # with the head's and all experts'
    tables: int
    others: int


class Trace(NamedTuple):
    cache_specs: list[CacheSpec]  # one for each call of attention, in their order
    shape: DecoderShape
    counts: WeightCounts
    audit: InvarianceAudit
    state_shapes: list[StateShapes]  # one for each call of a recurrent layer

    @property
    def state_size(self) -> int:
        return sum(math.prod(shape) for layer in self.state_shapes for shape in layer.values())


def trace_model(model: Any) -> Trace:
    """`model` may be a skeleton, whose sinks then read as zeros. Raises UnsupportedModelError."""
    _refuse_unknown_layers(model)
    copier, recorder = _CountingCopier(), _Recorder()
    audit = InvarianceAudit(copier.matrices)
    token = _recorder.set(recorder)
    try:
        with torch.inference_mode():
            parts, ids = SplitModel(model, copier), torch.arange(_NUM_ROWS)
            with audit:
                hidden = parts.run(ids, parts.embed(ids), ids[None])
                num_active, width = copier.num_used_weights, copier.widest_output
                parts.logits(hidden)
    except UnsupportedModelError:
        raise
    except Exception as error:  # from the model's own code
        raise UnsupportedModelError(
            f"does not run on a packed row of tokens ({type(error).__name__}: {first_line(error)})"
        ) from error
    finally:
        _recorder.reset(token)
    if not (specs := recorder.specs):
        raise UnsupportedModelError("does not call transformers' attention interface")
    _refuse_unused_window(model.config.get_text_config(), specs)
    first = specs[0]
    shape = DecoderShape(
        hidden.shape[1], width, first.num_heads, first.num_kv_heads, first.head_dim, len(specs), 0, num_active
    )
    counts = WeightCounts(*(copier.counts[kind] for kind in WeightCounts._fields))
    return Trace(specs, shape, counts, audit, copier.state_shapes)


def _refuse_unknown_layers(model: Any) -> None:
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if unknown := sorted(layer_types - _LAYER_TYPES):
        raise UnsupportedModelError(f"has layers of type {unknown[0]}")
    modules = list(decoder_of(model).modules())
    recurrent = [module for module in modules if is_recurrent(module)]
    convolutions = {module for module in modules if isinstance(module, nn.Conv1d)}
    if convolutions.difference(*(each.children() for each in recurrent)) or (
        layer_types & _RECURRENT_TYPES and not recurrent
    ):
        raise UnsupportedModelError("has an unknown kind of recurrent layer")
    if any(hasattr(module, "x_proj") or hasattr(module, "x_proj_weight") for module in recurrent):
        raise UnsupportedModelError("has Mamba-1 layers, whose scan cannot go on from a saved state")
    # A replay computes a reply as a prompt, and would get other logits.
    if any(tuple(getattr(module, "time_step_limit", None) or _NO_LIMIT) != _NO_LIMIT for module in recurrent):
        raise UnsupportedModelError("has a time_step_limit that transformers applies only to prompts")
    if getattr(config, "cross_attention_layers", None):
        raise UnsupportedModelError("has cross-attention layers")
    if not getattr(config, "max_position_embeddings", None):
        raise UnsupportedModelError("states no max_position_embeddings")
    if (
        getattr(config, "recurrent_kv_cache_mode", None) == "last_loop"
    ):  # a forward pass differs from `generate`
        raise UnsupportedModelError("has looped layers that share one cache")
    # It counts positions by the length of transformers' cache, and only past 8,191, where no check reaches.
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedModelError("scales its queries by attn_temperature_tuning")


def _refuse_unused_window(config: Any, specs: list[CacheSpec]) -> None:
    """`generate` would drop old keys from its cache, although a forward pass attends to them."""
    window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    if window and window < config.max_position_embeddings and not any(spec.window for spec in specs):
        raise UnsupportedModelError("has a sliding_window that its attention masks leave out")


class _CountingCopier(ModuleCopier):
    """Its matrices and tables hold nothing and give zeros."""

    def __init__(self) -> None:
        super().__init__(_NAME, torch.device("cpu"), torch.float32)
        self.counts: Counter[str] = Counter()
        self.num_used_weights = 0  # that one token has met so far
        self.widest_output = 0
        self.state_shapes: list[StateShapes] = []

    def convert(self, module: Any) -> nn.Module:
        converted = nn.Identity() if type(module) in ACTIVATIONS else super().convert(module)

        def record_state(hidden_states: Tensor, **_: Any) -> Any:
            if PackedLayer.fits(converted):
                traced = TracedLayer(converted)
                self.state_shapes.append(traced.shapes)
                return traced(hidden_states)
            state = LayerState({})
            output = converted(hidden_states, cache=state)
            self.state_shapes.append({name: tuple(each.shape[1:]) for name, each in state.tensors.items()})
            return output

        return Function(record_state) if is_recurrent(module) else converted

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        self.counts["matrices"] += weight.numel()
        self.counts["others"] += 0 if bias is None else bias.numel()

        def multiply(rows: Tensor) -> Tensor:
            self._note_use(weight.numel(), len(weight))
            return rows.new_zeros(len(rows), len(weight))

        return multiply

    def table(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        self.counts["tables"] += weight.numel()
        return lambda ids: torch.zeros(len(ids), weight.shape[1])

    def experts(self, module: Any) -> nn.Module:
        num_weights = sum(weight.numel() for weight in module.parameters() if weight.ndim > 2)
        self.counts["matrices"] += num_weights
        between = self.between_products(module)
        up = module.gate_up_proj if module.has_gate else module.up_proj

        def mix(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            top_k, width = top_k_index.shape[1], up.shape[2 if module.is_transposed else 1]
            self._note_use(num_weights // len(up) * top_k, top_k * max(width // 2, hidden_states.shape[1]))
            activation_of(between)(torch.zeros(_NUM_ROWS, width))  # for the audit
            if module.has_post_expert_norm:
                between._apply_post_expert_norm(hidden_states, top_k_index[:, 0])
            return torch.zeros_like(hidden_states)

        return Function(mix)

    def tensor(self, weight: Tensor) -> Tensor:
        self.counts["others"] += weight.numel()
        dtype = self.dtype if weight.is_floating_point() else weight.dtype
        is_read = weight.ndim <= 1 and not weight.is_meta
        return weight.detach().to(dtype) if is_read else torch.zeros((), dtype=dtype).expand(weight.shape)

    def buffer(self, buffer: Tensor) -> Tensor:
        return super().buffer(torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer)

    def _note_use(self, num_weights: int, width: int) -> None:
        self.num_used_weights += num_weights
        self.widest_output = max(self.widest_output, width)


@dataclass
class _Recorder:
    specs: list[CacheSpec] = field(default_factory=list)
    keys: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # with the values, of each call
    masks: list[tuple[Tensor, int | None]] = field(
        default_factory=list
    )  # the causal ones, with their windows

    def window_of(self, given: Tensor | None) -> int | None:
        for mask, window in self.masks:
            if (
                given is not None and given.data_ptr() == mask.data_ptr() and not given.any()
            ):  # or a view of it
                return window
        raise UnsupportedModelError(_NOT_CAUSAL)


_recorder: ContextVar[_Recorder] = ContextVar("recorder")


def _record_mask(
    *, mask_function: Any, q_length: int, kv_length: int, local_size: int | None = None, **_: Any
) -> Tensor:
    """The mask states a layer's window, as some models pass none to attention. Any other mask is left out."""
    query = 2 * local_size if local_size else _FAR_POSITION
    oldest = query - local_size + 1 if local_size else 0
    keys = torch.tensor([query + 1, query, oldest, oldest - 1 if local_size else query + 1])
    zero = torch.tensor(0)
    mask = torch.zeros(1, 1, q_length, kv_length)
    if mask_function(zero, zero, torch.tensor(query), keys).tolist() == [False, True, True, False]:
        _recorder.get().masks.append((mask, local_size))
    return mask


def _record_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,  # only flash attention reads it, and the mask says the same
    **others: Any,
) -> tuple[Tensor, None]:
    recorder = _recorder.get()
    if unknown := sorted(others.keys() - _IGNORED_ARGUMENTS):
        raise UnsupportedModelError(f"passes attention the unknown argument {unknown[0]}")
    if is_causal is False:
        raise UnsupportedModelError(_NOT_CAUSAL)
    if {(len(each), each.shape[2]) for each in (query, key, value)} != {(1, _NUM_ROWS)}:
        raise UnsupportedModelError("attends to other keys than one for each token")
    (_, num_heads, _, head_dim), value_dim = query.shape, value.shape[3]
    spec = CacheSpec(
        num_heads,
        key.shape[1],
        head_dim,
        head_dim**-0.5 if scaling is None else float(scaling),
        window=recorder.window_of(attention_mask),
        soft_cap=softcap,
        sinks=None if s_aux is None else tuple(s_aux.flatten().tolist()),
        value_dim=None if value_dim == head_dim else value_dim,
        shares=next((call for call, pair in enumerate(recorder.keys) if _are_same(pair, (key, value))), None),
    )
    recorder.specs.append(spec)
    recorder.keys.append((key, value))
    return query.new_zeros(1, _NUM_ROWS, num_heads, value_dim), None


def _are_same(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> bool:
    return first[0] is second[0] and first[1] is second[1]


AttentionInterface.register(_NAME, _record_attention)
AttentionMaskInterface.register(_NAME, _record_mask)
