"""From a body's bytes to a typed request, or to a refusal that names the field."""

import json
import math
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError

from ...contract.errors import Code, Refusal, shown
from .fields import Fields
from .validation_errors import Steps, path_of, refusal_for

RequestT = TypeVar("RequestT", bound=Fields)

# Fields that do not change the answer, and so are accepted without a warning.
_BOOKKEEPING = {
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}
# Fields of OpenAI, vLLM and other servers that would change the answer: each with the values that leave
# the feature off, which are accepted, and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "audio": ((), "only text is generated"),
    "best_of": ((1,), "use n and choose among the replies"),
    "chat_template": ((), "start the server with --chat-template"),
    "documents": (([],), "put them in a message, or in chat_template_kwargs"),
    "dry_multiplier": ((0,), "use the penalties"),
    "ebnf": ((), "use structured_outputs.grammar"),
    "echo": ((False,), "use /v1/completions"),
    "function_call": (("none",), "use tool_choice"),
    "functions": (([],), "use tools"),
    "grammar": (("",), "use structured_outputs.grammar"),
    "json_schema": ((), "use response_format"),
    "length_penalty": ((1,), "there is no beam search"),
    "logits_processors": (([],), "use logit_bias or response_format"),
    "logprob_token_ids": (([],), "ask for the likeliest tokens, or score a prompt with echo"),
    "max_new_tokens": ((), "use max_tokens"),
    "max_output_tokens": ((), "use max_tokens"),
    "mirostat": ((0,), "use top_p or min_p"),
    "mm_processor_kwargs": (({},), "start the server with --mm-processor-kwargs"),
    "modalities": ((["text"],), "only text is generated"),
    "moderation": ((), "the server has no moderation model"),
    "n_predict": ((-1,), "use max_tokens"),
    "no_repeat_ngram_size": ((0,), "use the penalties"),
    "num_beams": ((1,), "there is no beam search"),
    "prompt_embeds": ((), "send the prompt as text or token ids"),
    "prompt_logprobs": ((), "use /v1/completions"),
    "regex": ((), "use structured_outputs.regex"),
    "repeat_penalty": ((1,), "use repetition_penalty"),
    "stop_sequences": (([],), "use stop"),
    "suffix": (("",), "write the model's own fill-in markers in the prompt"),
    "tfs_z": ((1,), "use top_p or min_p"),
    "thinking_token_budget": ((), "max_tokens bounds the thought and the answer together"),
    "tool_choice": (("none",), "use /v1/chat/completions"),
    "tools": (([],), "use /v1/chat/completions"),
    "top_a": ((0,), "use top_p or min_p"),
    "top_logprobs": ((0,), "on /v1/completions, logprobs is the count"),
    "typical_p": ((1,), "use top_p or min_p"),
    "use_beam_search": ((False,), "there is no beam search"),
    "web_search_options": ((), "the server does not search the web"),
    "xtc_probability": ((0,), "use top_p or min_p"),
}


def read_json(body: bytes) -> dict[str, Any]:
    try:
        document = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        document = _read_leniently(body)
    if not isinstance(document, dict):
        raise Refusal(Code.INVALID_VALUE, f"The body must be a JSON object, not {shown(document)}.")
    return document


def validate(kind: type[RequestT], document: dict[str, Any]) -> RequestT:
    try:
        request = kind.model_validate(document)
    except ValidationError as error:
        raise refusal_for(error, document) from None
    for name, value in (request.model_extra or {}).items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][0]:
            message = f"{name} ({shown(value)}) is not supported here: {_UNSUPPORTED[name][1]}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, name)
    return request


def unknown_fields(request: Fields) -> tuple[str, ...]:
    names = (request.model_extra or {}).keys() - _BOOKKEEPING - _UNSUPPORTED.keys()
    return tuple(name[:64] for name in sorted(names)[:16])


def well_formed(value: Any) -> Any:
    """A JSON value with U+FFFD for each half of a surrogate pair, which clients leave when they cut text."""
    if isinstance(value, dict):
        return {well_formed(name): well_formed(member) for name, member in value.items()}
    if isinstance(value, list):
        return [well_formed(item) for item in value]
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def _read_leniently(body: bytes) -> object:
    """The slow path: it takes a BOM, UTF-16 and raw line breaks, and can say where a bad value is."""
    if body.startswith(b"\x1f\x8b"):
        raise Refusal(Code.INVALID_VALUE, "The body is gzip data; send the header Content-Encoding: gzip.")
    if not body.strip():
        raise Refusal(Code.INVALID_VALUE, "The body is empty; send a JSON object.")
    try:
        document = well_formed(json.loads(body, strict=False))
        _refuse_non_finite(document, [])
    except UnicodeDecodeError as error:
        stray = error.object[error.start]
        message = f"The body is not UTF-8: byte {error.start} is {stray:#x}. Encode it as UTF-8."
        raise Refusal(Code.INVALID_VALUE, message) from None
    except RecursionError:
        raise Refusal(Code.INVALID_VALUE, "The body is nested too deeply; flatten it.") from None
    except json.JSONDecodeError as error:
        message = (
            f"The body is not valid JSON at line {error.lineno} column {error.colno}, where it has "
            f"{shown(error.doc[error.pos : error.pos + 20])}: {error.msg.removesuffix(' at')}. "
            "JSON has no comments, trailing commas, single quotes or code fences."
        )
        raise Refusal(Code.INVALID_VALUE, message) from None
    except ValueError:
        raise Refusal(Code.INVALID_VALUE, "The body has a number with too many digits; shorten it.") from None
    return document


def _refuse_non_finite(value: object, steps: Steps) -> None:
    if isinstance(value, dict):
        for name, member in value.items():
            _refuse_non_finite(member, [*steps, name])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_non_finite(item, [*steps, index])
    elif isinstance(value, float) and not math.isfinite(value):
        raise Refusal(
            Code.INVALID_VALUE, f"{path_of(steps)} is {value}, but it must be finite.", path_of(steps)
        )
