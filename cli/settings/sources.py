"""Settings from their sources. A flag beats a SELFRIGHT_* variable, which beats the --config file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from ...contract.errors import StartupError, shown
from ...contract.settings import Settings
from .engine_args import arguments_for, check_raw_arguments, is_for_vllm
from .flags import FIELDS, UnknownFlag, flag_of, likely_meant, suggestion
from .values import TypedObject, convert, read_count, read_vllm_value, unfold_speculative_config, with_member
from .vllm_flags import (
    VLLM_OBJECTS,
    VLLM_SWITCHES,
    VLLM_VALUES,
    is_unknown_parser,
    notice_for,
    our_settings_for,
)

_PREFIX = "SELFRIGHT_"
_VLLM_BLOCK_SIZE = 16
_NAMES = (*FIELDS, "speculative_config", *VLLM_SWITCHES, *VLLM_VALUES)
_OBJECTS = (*(name for name, field in FIELDS.items() if field.is_object), "speculative_config", *VLLM_OBJECTS)
# Kubernetes makes such variables for every Service whose name begins with ours.
_SERVICE_LINK = re.compile(r"\w*(_SERVICE_(HOST|PORT\w*)|_PORT_\d+_(TCP|UDP)\w*)=.*|\w*_PORT=(tcp|udp)://.*")
_YAML_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace its no-break spaces with plain ones",
    "```": "remove the ``` lines",
}


class Given(NamedTuple):
    """A value as it was typed."""

    value: Any
    origin: str  # its flag, variable or line, for messages


def read_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and notices for whoever gave them."""
    notices: list[str] = []
    config = flags.get("config") or environment.get(f"{_PREFIX}CONFIG")
    document = _read_yaml(Path(config)) if config else {}
    engine = flags.get("engine") or environment.get(f"{_PREFIX}ENGINE") or document.get("engine")
    is_vllm = (engine or document.get("--engine")) == "vllm"
    layers = [
        _from_file(Path(config), document, notices, is_vllm) if config else {},
        _from_environment(environment, notices, is_vllm),
        _from_flags(flags, is_vllm),
    ]
    engine_args = _take_engine_args(layers) if is_vllm else []
    _convert_blocks_to_tokens(layers)
    values: dict[str, Any] = {}
    for layer in map(_fold_members, layers):
        values |= _read_layer(layer, notices)
    if values.get("kv_cache_tokens") and values.get("kv_cache_memory_bytes"):
        notices.append(
            "--kv-cache-tokens and --num-gpu-blocks-override have no effect beside --kv-cache-memory-bytes"
        )
    _refuse_model_read_as_value(flags, has_model="model" in values)
    settings = msgspec.convert(values, Settings)
    _check_engine_settings(settings)
    return msgspec.structs.replace(settings, engine_args=(*settings.engine_args, *engine_args)), notices


def _read_layer(layer: dict[str, Given], notices: list[str]) -> dict[str, Any]:
    if folded := layer.pop("speculative_config", None):
        unfolded = unfold_speculative_config(folded.value, folded.origin)
        layer.update({name: Given(value, folded.origin) for name, value in unfolded.items()} | layer)
    _unfold_reasoning_parser(layer)
    values: dict[str, Any] = {}
    for name, (value, origin) in layer.items():
        if is_unknown_parser(name, value):
            values[name] = None
            notices.append(f"{flag_of(name)} {shown(value)} is not known here, so the chat template decides")
            continue
        if name in FIELDS:
            values[name] = convert(FIELDS[name], value, origin)
            continue
        value = read_vllm_value(name, value, origin)
        if ours := our_settings_for(name, value):
            values |= {each: ours[each] for each in ours.keys() - layer.keys()}
        else:
            notices.append(notice_for(name, value))
    return values


def _unfold_reasoning_parser(layer: dict[str, Given]) -> None:
    """vLLM also takes it as a member of --structured-outputs-config."""
    name = "structured_outputs_config"
    if given := layer.get(name):
        config = TypedObject(read_vllm_value(name, *given))
        if parser := config.pop("reasoning_parser", None):
            layer.setdefault("reasoning_parser", Given(parser, given.origin))
            del layer[name]
            layer.update({name: Given(config, given.origin)} if config else {})


def _take_engine_args(layers: list[dict[str, Given]]) -> list[str]:
    """Moves vLLM's flags out of the layers. The strongest source that names a flag gives all of it."""
    flags: dict[str, dict[str, Given]] = {}
    for layer in layers:
        found: dict[str, dict[str, Given]] = {}
        for name in list(filter(is_for_vllm, layer)):
            found.setdefault(name.partition(".")[0], {})[name] = layer.pop(name)
        flags |= found
    arguments = []
    for name, given in flags.items():
        # vLLM would drop the whole object for its dotted members.
        parts = _fold_members(given, objects=[name]) if name in given else given
        values = {dotted: each.value for dotted, each in parts.items()}
        arguments += arguments_for(name, values, next(iter(parts.values())).origin)
    return arguments


def _check_engine_settings(settings: Settings) -> None:
    for name in ("engine_python", "engine_args", "lora_modules"):
        if getattr(settings, name) and settings.engine != "vllm":
            raise StartupError(f"{flag_of(name)} is not for the native engine; add --engine vllm.")
    if taken := settings.lora_modules.keys() & set(settings.model_names):
        raise StartupError(f"{shown(taken.pop())} names both the model and an adapter; rename the adapter.")
    check_raw_arguments(settings.engine_args)


def _convert_blocks_to_tokens(layers: list[dict[str, Given]]) -> None:
    """vLLM counts its cache in blocks. Their size may come from another source than their number."""
    counted = [layer for layer in layers if "num_gpu_blocks_override" in layer]
    if not counted:
        return
    sizes = [read_count(*layer.pop("block_size")) for layer in layers if "block_size" in layer]
    block_size = sizes[-1] if sizes else _VLLM_BLOCK_SIZE
    for layer in counted:
        value, origin = layer.pop("num_gpu_blocks_override")
        layer.setdefault("kv_cache_tokens", Given(read_count(value, origin) * block_size, origin))


def _is_known(name: str) -> bool:
    """A name may have a path after it, as in `limit_mm_per_prompt.image`."""
    return name.partition(".")[0] in _NAMES


def _may_be_vllms(name: str) -> bool:
    """vLLM's parser is the judge of a name that is neither ours nor a typo of ours."""
    head = name.partition(".")[0]
    return bool(re.fullmatch(r"[a-z][a-z\d_]*", head)) and not likely_meant(head, FIELDS)


def _fold_members(layer: dict[str, Given], objects: Sequence[str] = _OBJECTS) -> dict[str, Given]:
    """Puts each dotted name into its object, on top of what the same source gave for the whole."""
    folded = {name: given for name, given in layer.items() if "." not in name}
    for dotted, (value, origin) in layer.items():
        name, is_dotted, path = dotted.partition(".")
        if not is_dotted:
            continue
        if name not in objects:
            raise StartupError(f"{flag_of(name)} is no JSON object, so drop the dot and what follows it.")
        whole = folded.get(name, Given({}, origin))
        try:
            folded[name] = Given(with_member(whole.value, path, value), whole.origin)
        except ValueError as error:
            raise StartupError(f"{origin} cannot be set: {error}.") from None
    return folded


def _from_flags(flags: Mapping[str, Any], is_vllm: bool) -> dict[str, Given]:
    layer = {name: Given(value, flag_of(name)) for name, value in flags.items() if _is_known(name)}
    for name, value in flags.get("unlisted_flags", {}).items():
        if not is_vllm:
            raise UnknownFlag(
                f"there is no flag {flag_of(name.partition('.')[0])}; --help lists what there is. "
                "If it is vLLM's, add --engine vllm."
            )
        layer[name] = Given(value, flag_of(name))
    if (model := flags.get("model_argument")) is not None:
        if model.lower() in ("true", "false"):
            raise StartupError(
                f"A switch takes no value: drop {model!r}, and write --no-FLAG to turn one off."
            )
        if flags.get("model", model) != model:
            raise StartupError("The model is given twice, as MODEL and as --model; give it once.")
        layer["model"] = Given(model, "MODEL")
    return layer


def _from_environment(environment: Mapping[str, str], notices: list[str], is_vllm: bool) -> dict[str, Given]:
    layer = {}
    if key := environment.get(
        "VLLM_API_KEY"
    ):  # ignoring it would leave a server migrated from vLLM without a key
        layer["api_key"] = Given([key], "VLLM_API_KEY")
    for variable, value in environment.items():
        name = variable.removeprefix(_PREFIX).lower()
        if (
            not variable.startswith(_PREFIX)
            or name == "config"
            or _SERVICE_LINK.fullmatch(f"{variable}={value}")
        ):
            continue
        if not (_is_known(name) or (is_vllm and _may_be_vllms(name))):
            known = [_PREFIX + each.upper() for each in FIELDS]
            notices.append(f"{variable} is no setting; {suggestion(variable, known)}")
        elif value:
            layer[name] = Given(value, variable)
    return layer


def _from_file(path: Path, document: dict[str, Any], notices: list[str], is_vllm: bool) -> dict[str, Given]:
    layer = {}
    for key, value in document.items():
        head, dot, members = key.lstrip("-").partition(".")
        name = head.replace("-", "_") + dot + members
        if not (_is_known(name) or (is_vllm and _may_be_vllms(name))):
            known = [each.replace("_", "-") for each in FIELDS]
            word = re.split(r"[\s:=.]", key)[0]  # the rest may be an API key
            hint = " If it is vLLM's, add --engine vllm." if _may_be_vllms(name) else ""
            raise StartupError(
                f"{path} sets {shown(word)}, which is no setting; {suggestion(word, known)}{hint}"
            )
        if dot or value not in ("", "null", "~"):
            layer[name] = Given(value, f"{key} in {path}")
        elif name == "api_key":  # YAML reads a key that begins with #, ! or & as nothing
            raise StartupError(f"{key} in {path} is empty; put the key in quotes, or remove the line.")
    if not layer:
        notices.append(f"{path} sets nothing")
    return layer


class _TextLoader(yaml.BaseLoader):
    """Every scalar stays text, as on a command line: YAML would make 0123 a number and `no` false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).lstrip("-").replace("-", "_")) in seen:
                raise yaml.MarkedYAMLError(problem="this name was set before", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = path.expanduser().read_bytes()
        document = yaml.load(content, _TextLoader) or {}
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read ({error.strerror}); check the path.") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML{_describe_yaml_error(error, content)}.") from None
    if not isinstance(document, dict):
        raise StartupError(f"{path} must hold lines such as `max-model-len: 8192`.")
    return document


def _describe_yaml_error(error: yaml.YAMLError, content: bytes) -> str:
    """Not YAML's own message, which quotes the line and so might show an API key."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return ": save it as UTF-8 text"
    problem = re.sub(r" '[^']{3,}'", "", error.problem or "")
    hints = [hint for text, hint in _YAML_HINTS.items() if text.encode() in content]
    return "; ".join([f" at line {error.problem_mark.line + 1}: {problem}", *hints])


def _refuse_model_read_as_value(flags: Mapping[str, Any], *, has_model: bool) -> None:
    """In `--api-key KEY owner/model`, the model would become a second key, and one that anyone can guess."""
    if "model" in flags or "model_argument" in flags:
        return
    if _looks_like_model(flags.get("hf_token", "")):
        raise StartupError(
            "--hf-token takes what follows as its value; give MODEL before it, or use --model."
        )
    for name, values in flags.items():
        if not isinstance(values, list) or len(values) < 2:
            continue
        is_likely = _looks_like_model(values[-1])
        if (is_likely or not has_model) if name == "api_key" else (is_likely and not has_model):
            raise StartupError(
                f"{flag_of(name)} takes several values, so give MODEL before it, or use --model."
            )


def _looks_like_model(text: str) -> bool:
    return ("/" in text and "://" not in text) or os.path.isdir(text)
