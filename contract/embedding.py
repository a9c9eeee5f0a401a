"""How an embedding model turns a text into one vector, as its sentence-transformers files describe it.

The guards and both engines read this. It needs the model's JSON files and nothing else.
"""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from .errors import StartupError, shown
from .settings import Settings

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_Parsed = TypeVar("_Parsed")
_MODULES = "modules.json"
# Older files have a switch for each mode. Several modes are concatenated in this order.
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Normalize(msgspec.Struct, frozen=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class Dense(msgspec.Struct, frozen=True):
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    weights: str = ""  # the file, within the model's folder

    @property
    def activation(self) -> str:
        """A class in `torch.nn`."""
        return self.activation_function.rpartition(".")[2]


class EmbeddingConfig(msgspec.Struct, frozen=True, kw_only=True):
    hidden_size: int
    is_causal: bool  # a decoder; in an encoder, every token sees the whole input
    modes: tuple[PoolingMode, ...]
    modules: tuple[Dense | Normalize, ...]  # applied in order to the pooled vector
    max_seq_length: int | None = None
    lowercases: bool = False
    prompt: str = ""  # goes before every text
    truncate_dim: int | None = None

    @property
    def full_size(self) -> int:
        sizes = [module.out_features for module in self.modules if isinstance(module, Dense)]
        return sizes[-1] if sizes else self.hidden_size * len(self.modes)

    @property
    def default_size(self) -> int:
        return min(self.full_size, self.truncate_dim or self.full_size)

    @property
    def is_normalized(self) -> bool:
        return bool(self.modules) and isinstance(self.modules[-1], Normalize)

    @property
    def needs_every_token(self) -> bool:
        """If so, a cached prefix is of no use: the cache keeps no hidden states."""
        return self.modes != ("lasttoken",)

    def describe(self) -> str:
        return ", ".join([f"{' and '.join(self.modes)} pooling", *(type(m).__name__ for m in self.modules)])


class _Module(msgspec.Struct):
    type: str
    path: str

    @property
    def kind(self) -> str:
        """The library has moved its classes between packages, so only their names count."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _PoolingFile(msgspec.Struct):
    pooling_mode: PoolingMode | tuple[PoolingMode, ...] = ()
    include_prompt: bool = True


class _TransformerFile(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    # These must not change how the model is called, since they are not applied.
    modality_config: dict[Literal["text"], Any] = {}
    processing_kwargs: dict[str, Any] | None = None
    config_args: dict[str, Any] | None = None


class _ModelFile(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _TokenizerFile(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 stands for no limit


def read_embedding_config(folder: Path, config: Any, settings: Settings) -> EmbeddingConfig | None:
    """None if the model is to generate text. `config` is transformers'. Raises StartupError."""
    has_modules = (folder / _MODULES).is_file()
    if settings.runner == "generate" or (settings.runner == "auto" and not has_modules and _has_head(config)):
        return None
    hidden_size, is_causal = config.get_text_config().hidden_size, _is_causal(config)
    longest = _read(folder / "tokenizer_config.json", _TokenizerFile).model_max_length
    plain = EmbeddingConfig(
        hidden_size=hidden_size,
        is_causal=is_causal,
        modes=("lasttoken" if is_causal else "mean",),
        modules=(Normalize(),),
        max_seq_length=int(longest) if longest else None,
    )
    return _with_modules(folder, plain) if has_modules else plain


def module_files(folder: Path) -> list[Path]:
    """The JSON files of the modules, which are in folders of their own."""
    if not (folder / _MODULES).is_file():
        return []
    return [folder / _MODULES, *(folder / module.path / "config.json" for module in _list_modules(folder))]


def module_weights(folder: Path) -> list[str]:
    modules = _list_modules(folder) if (folder / _MODULES).is_file() else []
    return [_weights_of(module) for module in modules if module.kind == "Dense"]


def _has_head(config: Any) -> bool:
    """Whether the checkpoint can generate. A bare one has a name such as BertModel."""
    name = (config.architectures or [""])[0]
    is_bare = name == type(config).__name__.removesuffix("Config") + "Model"
    has_own_head = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return has_own_head or not (is_bare or name.endswith("ForMaskedLM"))


def _is_causal(config: Any) -> bool:
    """Configurations have no flag for it, but only decoders group their key and value heads."""
    text, name = config.get_text_config(), (config.architectures or [""])[0]
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False):
        return False
    return hasattr(text, "num_key_value_heads") or name.endswith(("ForCausalLM", "LMHeadModel"))


def _with_modules(folder: Path, plain: EmbeddingConfig) -> EmbeddingConfig:
    modules = [module for module in _list_modules(folder) if module.kind != "Dropout"]  # only for training
    for index, module in enumerate(modules):
        if module.kind not in ({0: ("Transformer",), 1: ("Pooling",)}.get(index) or ("Dense", "Normalize")):
            raise StartupError(
                f"Module {index} in {folder / _MODULES} is {shown(module.type)}. Selfright runs a "
                "Transformer, a Pooling, and then only Dense and Normalize; choose a model made of those."
            )
    if len(modules) < 2:
        raise StartupError(f"{folder / _MODULES} names no Pooling; choose a model that gives one vector.")
    names = sorted(folder.glob("sentence_*_config.json"), key=lambda path: "_bert_" not in path.name)
    transformer = _read(names[0], _TransformerFile) if names else _TransformerFile()
    if transformer.processing_kwargs or transformer.config_args:
        raise StartupError(
            f"{names[0]} sets processing_kwargs or config_args, which Selfright does not apply; "
            "move them into the tokenizer's files or config.json."
        )
    model = _read(folder / "config_sentence_transformers.json", _ModelFile)
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    return msgspec.structs.replace(
        plain,
        modes=_read_modes(folder / modules[1].path / "config.json", has_prompt=bool(prompt)),
        modules=tuple(_read_module(folder, module) for module in modules[2:]),
        max_seq_length=transformer.max_seq_length or plain.max_seq_length,
        lowercases=transformer.do_lower_case,
        prompt=prompt,
        truncate_dim=model.truncate_dim,
    )


def _list_modules(folder: Path) -> list[_Module]:
    modules = _read(folder / _MODULES, list[_Module], is_required=True)
    if any(Path(module.path).is_absolute() or ".." in Path(module.path).parts for module in modules):
        raise StartupError(f"{folder / _MODULES} names a path outside the folder; download or copy it again.")
    return modules


def _read_modes(path: Path, *, has_prompt: bool) -> tuple[PoolingMode, ...]:
    pooling, switches = _read(path, _PoolingFile, is_required=True), _read(path, dict[str, Any])
    if has_prompt and not pooling.include_prompt:
        raise StartupError(
            f"{path} leaves the default prompt out of the pooling, which Selfright cannot do; "
            "choose another model."
        )
    if named := pooling.pooling_mode:
        return (named,) if isinstance(named, str) else named
    return tuple(mode for name, mode in _MODE_SWITCHES.items() if switches.get(name)) or ("mean",)


def _read_module(folder: Path, module: _Module) -> Dense | Normalize:
    path = folder / module.path / "config.json"
    if module.kind == "Normalize":
        return _read(path, Normalize)
    dense = _read(path, Dense, is_required=True)
    if not dense.activation_function.startswith("torch.nn.") or dense.activation not in _ACTIVATIONS:
        raise StartupError(
            f"{path} has the activation {shown(dense.activation_function)}; "
            f"choose a model with one of torch's {', '.join(_ACTIVATIONS)}."
        )
    return msgspec.structs.replace(dense, weights=_weights_of(module))


def _weights_of(module: _Module) -> str:
    return str(Path(module.path, "model.safetensors"))


def _read(path: Path, kind: type[_Parsed], *, is_required: bool = False) -> _Parsed:
    try:
        return msgspec.json.decode(path.read_bytes() if is_required or path.is_file() else b"{}", type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(
            f"{path} is damaged, or asks for what Selfright cannot do ({error}); "
            "copy it again, or choose another model."
        ) from error
