"""Copies transformers' modules with their weights in another form, and leaves the originals as they are.

A model is copied for three uses: to trace it without weights, to serve it, and to check what is served.
"""

import copy
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, activations
from transformers.pytorch_utils import Conv1D

from ..kernels.linear import Linear

_RECORDING_OPTIONS = ("output_attentions", "output_hidden_states", "output_router_logits")
_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
# The activations that have kernels of ours.
ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def decoder_of(model: Any) -> Any:
    """The language model without its head, also where it is part of a vision model."""
    return model.base_model.get_decoder()


def layers_of(decoder: nn.Module) -> nn.ModuleList:
    """Its largest list of modules, under whichever name."""
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: len(list(layers.modules())))


def activation_of(experts: Any) -> Callable[[Tensor], Tensor]:
    """What lies between an expert's two products."""
    activation: Callable[[Tensor], Tensor] = experts._apply_gate if experts.has_gate else experts.act_fn
    return activation


@contextmanager
def first_layers(decoder: Any, depth: int | None) -> Iterator[None]:
    """Meanwhile a copied decoder has only so many layers."""
    if depth is None:
        yield
        return
    layers, options = layers_of(decoder), vars(decoder.config)
    modules, whole_options = layers._modules, options.copy()
    layers._modules = dict(list(modules.items())[:depth])
    if options.get("layer_types"):  # some models zip the two lists
        options["layer_types"] = options["layer_types"][:depth]
    try:
        yield
    finally:
        layers._modules = modules
        options.update(whole_options)


class Function(nn.Module):
    """A function in a module's place."""

    def __init__(self, function: Callable[..., Any], weight: Tensor | None = None) -> None:
        super().__init__()
        self.forward = function
        self.weight = weight  # models read its dtype, device and shape

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skips nn.Module's search for hooks, which would take as long as a small kernel does."""
        return self.forward(*args, **kwargs)


class ModuleCopier(ABC):
    """A subclass says what becomes of each kind of weight."""

    def __init__(self, attention: str | None, device: torch.device, dtype: torch.dtype) -> None:
        """The copies call the attention function of that name. With None, they keep their own."""
        self.device, self.dtype = device, dtype
        self.matrices: set[Tensor] = set()  # of the copies, those that their modules multiply by themselves
        self._attention = attention
        self._configs: dict[int, Any] = {}
        self._copies: dict[nn.Module, nn.Module] = {}

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear: ...

    @abstractmethod
    def table(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Looks up rows of an embedding table, in any precision."""

    @abstractmethod
    def experts(self, module: Any) -> nn.Module: ...

    @abstractmethod
    def tensor(self, weight: Tensor) -> Tensor:
        """Any other parameter."""

    def substitute(self, module: nn.Module, substitute: nn.Module) -> None:
        """In the copies that are made from now on."""
        self._copies[module] = substitute

    def copy(self, module: nn.Module) -> Any:
        if module not in self._copies:
            self._copies[module] = self.convert(module)
        return self._copies[module]

    def convert(self, module: Any) -> nn.Module:
        if type(module) is nn.Linear or type(module).__name__ == "FalconLinear":
            return self._as_module(module.weight, module.bias)
        if type(module) is Conv1D:  # GPT-2's name for a linear layer with a transposed weight
            return self._as_module(module.weight.T, module.bias)
        if type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding"):
            return self._embedding(module)
        if hasattr(module, "has_gate"):  # transformers marks the experts that have its standard layout
            return self.experts(module)
        clone: nn.Module = self.clone(module, self.tensor)
        self.matrices.update(
            each for each in clone._parameters.values() if each is not None and each.ndim == 2
        )
        return clone

    def between_products(self, experts: Any) -> Any:
        """A copy of the experts without their matrices and biases."""
        left_out = {getattr(experts, name + end, None) for name in _EXPERT_MATRICES for end in ("", "_bias")}
        return self.clone(experts, lambda each: (self.placeholder if each in left_out else self.tensor)(each))

    def clone(self, module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
        """A module of the same class, with its own parameters converted and its children copied."""
        clone = copy.copy(module)
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(clone)[name] = self._config(value)
            elif isinstance(value, OrderedDict):  # hooks
                vars(clone)[name] = value.copy()
        vars(clone).update(
            training=False,
            _parameters=_mapped(convert, module._parameters),
            _buffers=_mapped(self.buffer, module._buffers),
            _modules=_mapped(self.copy, module._modules),
        )
        return clone

    def buffer(self, buffer: Tensor) -> Tensor:
        # Rotary frequencies are in float32 whatever the weights are, and must stay so.
        is_half = buffer.is_floating_point() and buffer.itemsize == 2
        return buffer.to(self.device, self.dtype if is_half else buffer.dtype, copy=True)

    def placeholder(self, weight: Tensor) -> Tensor:
        """It takes no memory. A model that computes with it gives NaN, which the parity check refuses."""
        return torch.full((), torch.nan, dtype=self.dtype, device=self.device).expand(weight.shape)

    def _as_module(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        linear, width = self.linear(weight, bias), len(weight)

        def multiply(rows: Tensor) -> Tensor:
            *leading, depth = rows.shape
            return linear(rows.reshape(-1, depth).contiguous()).view(*leading, width)

        return Function(multiply, self.placeholder(weight))

    def _embedding(self, module: Any) -> nn.Module:
        """Converts only the rows that are looked up, and runs the module on those."""
        rows_of, clone = self.table(module.weight), self.clone(module, self.placeholder)
        clone.padding_idx = None
        if hasattr(module, "scalar_embed_scale"):  # the buffer was rounded to the checkpoint's precision
            clone.embed_scale = torch.tensor(module.scalar_embed_scale, device=self.device)

        def look_up(ids: Tensor) -> Any:
            clone._parameters["weight"] = rows_of(ids.flatten()).to(self.dtype)
            return clone(torch.arange(ids.numel(), device=self.device).view(ids.shape))

        return Function(look_up, self.placeholder(module.weight))

    def _config(self, original: Any) -> Any:
        config = copy.deepcopy(original, self._configs)
        for option in _RECORDING_OPTIONS:
            if getattr(config, option, False):
                setattr(config, option, False)
        if self._attention:
            config._attn_implementation = self._attention
        return config


def _mapped(convert: Callable[[Any], Any], named: dict[str, Any]) -> dict[str, Any]:
    return {name: None if value is None else convert(value) for name, value in named.items()}


class _Output:
    """What a decoder returns, with only its hidden states set."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class SplitModel:
    """A copy of a text model in the three parts that an engine runs apart: embedding, decoder and head.

    Each is the model's own code, so its scales, soft caps and extra norms need no special case.
    """

    def __init__(self, model: Any, copier: ModuleCopier) -> None:
        decoder, embedding = decoder_of(model), model.get_input_embeddings()
        self.embed = copier.copy(embedding)
        self._given = torch.empty(0)
        # The decoder gets the ids too, since some models look up more than this one table.
        copier.substitute(embedding, Function(lambda *_: self._given, self.embed.weight))
        self.decoder = copier.copy(decoder)
        # Leaving out all of a vision model's body also leaves out its towers.
        body = decoder if model.config.get_text_config() is model.config else model.base_model
        stand_in = Function(lambda *_, **__: _Output(self._given))
        # Falcon-H1's head reads its scale from the body.
        vars(stand_in).update({name: each for name, each in vars(body).items() if isinstance(each, float)})
        copier.substitute(body, stand_in)
        self._head = copier.copy(model)

    def run(self, token_ids: Tensor, inputs: Tensor, position_ids: Tensor, **arguments: Any) -> Tensor:
        """The final hidden states [rows, hidden_size], from the rows' ids and embeddings."""
        self._given = inputs[None]
        output = self.decoder(
            input_ids=token_ids[None], position_ids=position_ids, use_cache=False, **arguments
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        self._given = hidden[None]
        logits: Tensor = self._head(inputs_embeds=self._given).logits[0]
        return logits
