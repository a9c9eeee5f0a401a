"""From a body's bytes to a typed request, or to a refusal that names the field."""

import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError

from ..contract.errors import Code, Refusal, shown
from .fields import Fields

RequestT = TypeVar("RequestT", bound=Fields)

# They do not change the answer.
_BOOKKEEPING = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}
# They would change the answer: each with the values that ask for nothing, and the way out.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "audio": ((), "only text is generated"),
    "best_of": ((1,), "use n and choose among the replies"),
    "chat_template": ((), "start the server with --chat-template"),
    "documents": (([],), "put them in a message, or in chat_template_kwargs"),
    "echo": ((False,), "use /v1/completions"),
    "function_call": (("none",), "use tool_choice"),
    "functions": (([],), "use tools"),
    "length_penalty": ((1,), "there is no beam search"),
    "logits_processors": (([],), "use logit_bias or response_format"),
    "mm_processor_kwargs": (({},), "start the server with --mm-processor-kwargs"),
    "modalities": ((["text"],), "only text is generated"),
    "num_beams": ((1,), "there is no beam search"),
    "priority": ((0,), "requests are served in order of arrival"),
    "prompt_embeds": ((), "send the prompt as text or token ids"),
    "prompt_logprobs": ((), "use /v1/completions"),
    "repeat_penalty": ((1,), "use repetition_penalty"),
    "suffix": (("",), "write the model's own fill-in markers in the prompt"),
    "tool_choice": (("none",), "use /v1/chat/completions"),
    "tools": (([],), "use /v1/chat/completions"),
    "top_logprobs": ((0,), "on /v1/completions, logprobs is the count"),
    "typical_p": ((1,), "use top_p or min_p"),
    "use_beam_search": ((False,), "there is no beam search"),
    "verbosity": (("medium",), "ask for it in the prompt"),
    "web_search_options": ((), "the server does not search the web"),
}


def read_json(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        document = _read_forgivingly(body)
    if not isinstance(document, dict):
        raise Refusal(Code.INVALID_VALUE, f"The body must be a JSON object, not {shown(document)}.")
    return document


def validate(kind: type[RequestT], document: dict[str, Any]) -> RequestT:
    try:
        request = kind.model_validate(document)
    except ValidationError as error:
        first = max(error.errors(), key=lambda each: each["type"] != "missing")
        param = _path(_steps_within(document, first["loc"], is_missing=first["type"] == "missing"))
        if first["type"] == "missing":
            raise Refusal(Code.INVALID_VALUE, f"{param} is required.", param) from None
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise Refusal(
            Code.INVALID_VALUE, f"{param} is {shown(first['input'])}, but {reason}.", param
        ) from None
    for name, value in (request.model_extra or {}).items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][0]:
            message = f"{name} ({shown(value)}) is not supported here: {_UNSUPPORTED[name][1]}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, name)
    return request


def unknown_fields(request: Fields) -> tuple[str, ...]:
    names = (request.model_extra or {}).keys() - _BOOKKEEPING - _UNSUPPORTED.keys()
    return tuple(name[:64] for name in sorted(names)[:16])


def _read_forgivingly(body: bytes) -> object:
    """The slow path: it takes a BOM, UTF-16 and raw line breaks, and can say where a bad value is."""
    if body.startswith(b"\x1f\x8b"):
        raise Refusal(Code.INVALID_VALUE, "The body is gzip data; send the header Content-Encoding: gzip.")
    if not body.strip():
        raise Refusal(Code.INVALID_VALUE, "The body is empty; send a JSON object.")
    try:
        document = json.loads(body, strict=False)
        _refuse_impossible_values(document, [])
    except UnicodeDecodeError as error:
        stray = error.object[error.start]
        message = f"The body is not UTF-8: byte {error.start} is {stray:#x}. Encode it as UTF-8."
        raise Refusal(Code.INVALID_VALUE, message) from None
    except RecursionError:
        raise Refusal(Code.INVALID_VALUE, "The body is nested too deeply; flatten it.") from None
    except ValueError as error:
        raise Refusal(Code.INVALID_VALUE, f"The body is not valid JSON: {error}.") from None
    return document


def _refuse_impossible_values(value: object, steps: list[str | int]) -> None:
    if isinstance(value, dict):
        for name, member in value.items():
            _refuse_impossible_values(name, steps)
            _refuse_impossible_values(member, [*steps, name])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_impossible_values(item, [*steps, index])
    elif isinstance(value, float) and not math.isfinite(value):
        raise Refusal(Code.INVALID_VALUE, f"{_path(steps)} is {value}, but it must be finite.", _path(steps))
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = (
                f"{_path(steps)} has half a surrogate pair at character {error.start}; "
                "cut text between characters."
            )
            raise Refusal(Code.INVALID_VALUE, message, _path(steps)) from None


def _steps_within(document: Any, location: tuple[str | int, ...], *, is_missing: bool) -> list[str | int]:
    """pydantic's location, less the steps that are its own: names of union members, and our wrapping."""
    steps = []
    for step in location:
        if step in (range(len(document)) if isinstance(document, list) else _keys(document)):
            document = document[step]
            steps.append(step)
    return [*steps, location[-1]] if is_missing else steps


def _keys(value: object) -> Iterable[object]:
    return value if isinstance(value, dict) else ()


def _path(steps: Iterable[str | int]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps)
    return path.removeprefix(".") or "body"
