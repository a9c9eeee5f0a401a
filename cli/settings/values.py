"""A setting's value as people type it, such as 4GiB, 32k, image=1 or a JSON list."""

import json
import re
import shlex
from decimal import Decimal
from typing import Any, get_args

import msgspec

from ...contract.errors import StartupError, shown
from ...contract.settings import AUTO, NGRAM, SECRETS, Count
from .flags import Field, choices_of
from .vllm_flags import VLLM_SWITCHES

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kKmMgGtT])(i?)([bB]?)")
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = _SWITCH_WORDS | {"null": None}
_PLAIN_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "one value",
    "array": "a list",
}
_SPECULATIVE_NAMES = {
    "model": "speculative_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "max_model_len": "speculative_max_model_len",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
}


class TypedObject(dict[str, Any]):
    """An object whose values are already converted, so that a string like "1" is not converted again."""


class _Adapter(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # there is only one base model


def convert(field: Field, value: Any, origin: str) -> Any:
    try:
        converted = msgspec.convert(_read(field, value), field.annotation, strict=False)
        _check(field.name, converted)
    except (ValueError, msgspec.ValidationError) as error:
        choices = choices_of(field)
        reason = f"choose from {', '.join(choices)}" if choices else _in_plain_words(str(error))
        quoted = "not valid" if field.name in SECRETS else shown(value)
        raise StartupError(f"{origin} is {quoted}: {reason}. {field.description}") from None
    return converted


def _in_plain_words(complaint: str) -> str:
    """Rewords msgspec's errors, such as "Expected `int | null`, got `str`" and "Expected `float` <= 1.0"."""
    if not (match := re.match(r"Expected `(\w+)[^`]*`( [<>]=? \S+)?", complaint)):
        return complaint
    return f"expected {_PLAIN_TYPES.get(match[1], match[1])}{match[2] or ''}"


def read_size(text: str) -> int | str:
    """As in vLLM, 1k is 1000 and 1K is 1024; 1KB and 1KiB are the same two. Other text is left as it is."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return text
    number, prefix, binary, unit = match.groups()
    base = 1024 if binary or (prefix.isupper() and not unit) else 1000
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def read_count(value: Any, origin: str) -> int:
    try:
        count: int = msgspec.convert(value, Count, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{origin} is {shown(value)}: {_in_plain_words(str(error))}.") from None
    return count


def unfold_speculative_config(value: Any, origin: str) -> dict[str, Any]:
    try:
        config = _read_object(value)
    except ValueError as error:
        raise StartupError(f"{origin} is {shown(value)}: {error}.") from None
    method = config.pop("method", "draft_model")
    if method not in ("ngram", NGRAM, "draft_model"):
        raise StartupError(f"{origin} has the method {shown(method)}; use ngram or draft_model.")
    if method != "draft_model" or config.get("model") == "ngram":
        config["model"] = NGRAM
    if unknown := sorted(config.keys() - _SPECULATIVE_NAMES.keys()):
        raise StartupError(
            f"{origin} has {shown(unknown[0])}; it takes method, {', '.join(_SPECULATIVE_NAMES)}."
        )
    if "model" not in config:
        raise StartupError(f'{origin} needs a draft "model", or "method": "ngram".')
    return {_SPECULATIVE_NAMES[name]: each for name, each in config.items()}


def read_vllm_value(name: str, value: Any, origin: str) -> Any:
    """The value of a flag that is only vLLM's, parsed just enough to accept or refuse it."""
    try:
        if name in VLLM_SWITCHES:
            return msgspec.convert(read_switch(value), bool, strict=False)
        return _read_object(value) if name == "structured_outputs_config" else value
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{origin} is {shown(value)}: {_in_plain_words(str(error))}.") from None


def with_member(whole: Any, path: str, value: Any) -> TypedObject:
    """An object with one more member. As in vLLM, `a.b` nests, and `a+` adds items to a list."""
    document = _read_object(whole)
    *parents, last = path.split(".")
    inner: Any = document
    for name in parents:
        inner = inner.setdefault(name, {})
        if not isinstance(inner, dict):
            raise ValueError(f"{shown(name)} has a value, and so cannot have members")
    if last.endswith("+"):
        items = inner.setdefault(last.removesuffix("+"), [])
        if not isinstance(items, list):
            raise ValueError(f"{shown(last)} adds to a list, and there is another value")
        items += typed(value.split(",") if isinstance(value, str) else value)
    else:
        inner[last] = typed(value)
    return TypedObject(document)


def _read(field: Field, value: Any) -> Any:
    if reader := _OWN_READERS.get(field.name):
        return reader(value)
    if field.is_list:
        return _read_list(field, value)
    if field.is_object:
        return _read_object(value)
    if field.kind == str | None and value == [NGRAM.strip("[]")]:  # YAML reads [ngram] as a list
        return NGRAM
    if not isinstance(value, str):
        return value
    if field.name == "hf_token":  # vLLM's true asks for the saved login, which is the default here
        return None if value.lower() == "true" else value.strip()
    if field.is_switch:
        return read_switch(value)
    if field.name == "max_model_len" and value.strip().lower() == "auto":
        return AUTO
    return read_size(value) if int in (field.kind, *get_args(field.kind)) else value


def _read_image_limits(value: Any) -> Any:
    """vLLM also takes {"count": 2, "width": 512}, whose sizes only guide its memory profiling."""
    limits = _read_object(value).items()
    return {kind: each.get("count", each) if isinstance(each, dict) else each for kind, each in limits}


def _read_arguments(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _read_adapters(value: Any) -> Any:
    """vLLM's NAME=PATH and {"name": ..., "path": ...}, one or several, or one mapping of names to paths."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        value = _read_json(value) if value.startswith("[") else re.split(r",(?=[^,\"]+=)", value)
    pairs = [_read_adapter(item) for item in value]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two adapters have the same name")
    return dict(pairs)


def _read_adapter(item: Any) -> tuple[str, str]:
    if isinstance(item, str) and not item.startswith("{"):
        name, _, path = item.partition("=")
        return name.strip(), path.strip()
    adapter = msgspec.convert(_read_json(item) if isinstance(item, str) else item, _Adapter)
    return adapter.name, adapter.path


_OWN_READERS = {
    "engine_args": _read_arguments,
    "limit_mm_per_prompt": _read_image_limits,
    "lora_modules": _read_adapters,
}


def read_switch(value: Any) -> Any:
    return _SWITCH_WORDS.get(value.strip().lower(), value.strip()) if isinstance(value, str) else value


def _read_list(field: Field, value: Any) -> Any:
    """Several values, a JSON list, or one text with commas."""
    items = value if isinstance(value, list) else [value]
    if len(items) != 1 or not isinstance(items[0], str):
        return value
    if items[0].startswith("["):
        return _read_json(items[0])
    if field.name == "api_key" and isinstance(value, list):
        return value  # so that there is a way to give a key with a comma in it
    return re.split(r"\s*,\s*", items[0].strip())


def _read_object(value: Any) -> dict[str, Any]:
    """JSON, `a=1,b.c=2`, or a YAML mapping whose scalars are still text."""
    if isinstance(value, str) and "=" in value and not value.lstrip().startswith("{"):
        pairs, value = value.split(","), TypedObject()
        for pair in pairs:
            path, is_pair, member = pair.partition("=")
            if not is_pair:
                raise ValueError("a comma separates NAME=VALUE pairs; use JSON for a value that holds one")
            value = with_member(value, path.strip(), member.strip())
    if isinstance(value, TypedObject):
        return dict(value)
    document = _read_json(value) if isinstance(value, str) else typed(value)
    if not isinstance(document, dict):
        raise ValueError("expected a JSON object")
    return document


def typed(value: Any) -> Any:
    """Gives the scalars of a YAML value, which are all text, their types."""
    if isinstance(value, TypedObject) or not isinstance(value, dict | list | str):
        return value
    if isinstance(value, dict):
        return {name: typed(member) for name, member in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    try:
        return _WORDS[value.lower()] if value.lower() in _WORDS else json.loads(value)
    except ValueError:
        return value


def _read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error}); put single quotes around it in a shell") from None


def _check(name: str, value: Any) -> None:
    if name in ("model", "served_model_name") and "" in (value if isinstance(value, tuple) else [value]):
        raise ValueError("a name must not be empty")
    if name == "lora_modules" and not all([*value, *value.values()]):
        raise ValueError("an adapter needs a name and a path")
    if name == "api_key" and not (value and all(key and key == key.strip() for key in value)):
        raise ValueError("a key must not be empty, nor begin or end with a space")
    if name == "hf_token" and value is not None and not re.fullmatch(r"[!-~]+", value):
        raise ValueError("a token is one word of ASCII")  # an HTTP library's own complaint would quote it
    if name == "max_model_len" and value == 0:
        raise ValueError("expected a whole number >= 1, or auto")
    if name == "limit_mm_per_prompt" and any(count for kind, count in value.items() if kind != "image"):
        raise ValueError("only image can be limited, and no other kind is served")
