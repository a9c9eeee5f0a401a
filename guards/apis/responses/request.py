"""From a Responses request to a chat request, and to what the gateway needs to answer it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from ....contract.errors import Code, Refusal, shown
from ....contract.responses import ResponseOptions
from ..body import validate
from ..openai import ChatRequest
from ..translation import Incomplete, Translation, validate_as
from .fields import ResponsesRequest, TextFormat
from .items import MessageWriter, as_stored, conversation_of, needs_of
from .tools import ToolSet

Json = dict[str, Any]

_MAX_SETTINGS_BYTES = 2**23  # the gateway copies them into several events
_MAX_HOSTED_TOOLS = 16  # that are named in the log
NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
}
# Fields of chat and of OpenAI's hosted service, with what to do instead.
_UNSUPPORTED = {
    "context_management": "shorten the conversation yourself",
    "conversation": "use previous_response_id, or send the whole conversation",
    "logprobs": 'put "message.output_text.logprobs" in include',
    "max_completion_tokens": "use max_output_tokens",
    "max_tokens": "use max_output_tokens",
    "messages": "use input, or /v1/chat/completions",
    "n": "send several requests",
    "prompt": "send its text as instructions or input",
    "reasoning_effort": "use reasoning.effort",
    "response_format": "use text.format",
    "verbosity": "use text.verbosity",
}
_SAME_IN_CHAT = {"model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "stream"}
_REPEATED = {
    "background",
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "top_logprobs",
    "truncation",
}


def parse(document: Json) -> Translation[ChatRequest] | Incomplete[ChatRequest]:
    request = validate(ResponsesRequest, document)
    _refuse_unsupported(request)
    needs = needs_of(request)
    return Incomplete(needs, partial(_translate, request)) if needs else _translate(request, {})


def _refuse_unsupported(request: ResponsesRequest) -> None:
    for name, value in (request.model_extra or {}).items():
        if name in _UNSUPPORTED and value and (name, value) != ("n", 1):
            message = f"{name} ({shown(value)}) is not supported here: {_UNSUPPORTED[name]}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, name)
    if request.truncation == "auto":
        message = 'truncation is "auto", but the server never drops items. Send "disabled", and fewer items.'
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, "truncation")
    if request.background and not request.store:
        message = "store is false, but a background response must be stored. Drop one of the two."
        raise Refusal(Code.INVALID_VALUE, message, "store")


def _translate(request: ResponsesRequest, stored: Mapping[str, list[bytes]]) -> Translation[ChatRequest]:
    conversation, tools = conversation_of(request, stored), ToolSet(request.tools)
    writer = MessageWriter.of(request.instructions, conversation)
    tool_choice, listed_choice = tools.choose(request.tool_choice)
    document = {
        name: value for name, value in (request.model_extra or {}).items() if name not in _UNSUPPORTED
    }
    document |= request.model_dump(include=_SAME_IN_CHAT, exclude_unset=True) | {
        "messages": writer.messages,
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning.effort,
        "verbosity": request.text.verbosity if "verbosity" in request.text.model_fields_set else None,
        "logprobs": bool(request.top_logprobs) or "message.output_text.logprobs" in request.include,
        "tools": tools.functions or None,
        "tool_choice": None if tool_choice == "auto" else tool_choice,
        "response_format": _response_format(request.text.format),
    }
    names = NAMES | writer.names | tools.names
    chat = validate_as(ChatRequest, document, names)
    options = ResponseOptions(
        settings=_settings(request, tools.listed, listed_choice),
        store=request.store,
        background=request.background,
        thinks_in_summary=request.reasoning.summary not in (None, "none"),
        tools=tools.declared,
        hosted_tools=tuple(sorted(tools.hosted)[:_MAX_HOSTED_TOOLS]),
        items=as_stored(item for item, _ in conversation) if request.store else [],
    )
    return Translation(chat, names, msgspec.msgpack.encode(options))


def _response_format(text_format: TextFormat) -> Json | None:
    if text_format.type != "json_schema":
        return None if text_format.type == "text" else {"type": text_format.type}
    return {"type": text_format.type, "json_schema": _listed_format(text_format)}


def _listed_format(text_format: TextFormat) -> Json:
    fields = set(TextFormat.model_fields) if text_format.type == "json_schema" else {"type"}
    return text_format.model_dump(include=fields, exclude_none=True, by_alias=True)


def _settings(request: ResponsesRequest, tools: list[Json], tool_choice: object) -> bytes:
    summary = None if request.reasoning.summary == "none" else request.reasoning.summary
    settings = msgspec.json.encode(
        request.model_dump(include=_REPEATED)
        | {
            "tools": tools,
            "tool_choice": tool_choice,
            "text": {"format": _listed_format(request.text.format), "verbosity": request.text.verbosity},
            "reasoning": {"effort": request.reasoning.effort, "summary": summary},
        }
    )
    if len(settings) > _MAX_SETTINGS_BYTES:
        message = (
            f"instructions, tools and text take {len(settings)} bytes, and the limit is "
            f"{_MAX_SETTINGS_BYTES}. Send less."
        )
        raise Refusal(Code.REQUEST_TOO_LARGE, message, "tools" if tools else "instructions")
    return settings
