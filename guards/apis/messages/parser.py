"""A Messages request as a chat request. Fields that only chat has, such as `seed`, pass through."""

import json
import re

from ....contract.errors import Code, Refusal, shown
from ..body import validate
from ..openai import ChatRequest, CountChat, ElasticChatRequest
from ..translation import Translation, validate_as
from .bodies import CountTokensRequest, MessagesRequest, MessagesTool
from .content import ChatMessages, Json

# They concern Anthropic's own service, or ask it to save work.
_HINTS = {
    "anthropic_beta",
    "anthropic_version",
    "billing_policy",
    "cache_control",
    "compaction",
    "context_management",
    "diagnostics",
    "fallbacks",
    "inference_geo",
    "speed",
}
# Each with the values that leave the feature off, and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "container": ((), "the server runs no code"),
    "logprobs": ((False,), "use /v1/chat/completions"),
    "max_completion_tokens": ((), "use max_tokens"),
    "mcp_servers": (([],), "connect to them in the client, and list their tools in tools"),
    "n": ((1,), "send a request for each reply"),
    "resumption": ((), "send the request again"),
    "stop": (([],), "use stop_sequences"),
    "thread": ((), "send the whole conversation in messages"),
}
# Anthropic runs these itself. Its other built-in tools run in the client, by a schema that only Claude knows.
_SERVER_TOOL = re.compile(r"web_search|web_fetch|code_execution|tool_search|mcp_toolset|advisor")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORT_OF_BUDGET = ((4096, "low"), (16384, "medium"))  # up to that many tokens; any more is high


def parse_message(document: Json) -> Translation[ChatRequest]:
    """The encoder gets `max_tokens`, to tell that limit from the end of the context."""
    request = validate(MessagesRequest, document)
    fields, names = _translated(request)
    fields |= request.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k"})
    fields |= {"stop": request.stop_sequences, "user": request.metadata.user_id}
    names["stop"] = "stop_sequences"
    return Translation(validate_as(ElasticChatRequest, fields, names), names, b"%d" % request.max_tokens)


def parse_count(document: Json) -> Translation[CountChat]:
    fields, names = _translated(validate(CountTokensRequest, document))
    return Translation(validate_as(CountChat, fields, names), names)


def _translated(request: CountTokensRequest) -> tuple[Json, dict[str, str]]:
    fields = {name: value for name, value in (request.model_extra or {}).items() if name not in _HINTS}
    for name, (harmless, way_out) in _UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise Refusal(Code.UNSUPPORTED_PARAMETER, f"{name} is not supported here: {way_out}.", name)
    chat = ChatMessages(request)
    names = chat.names
    fields |= {"model": request.model} | _conversation(chat.messages, names)
    return fields | _tools(request, names) | _thinking(request) | _format(request, names), names


def _conversation(messages: list[Json], names: dict[str, str]) -> Json:
    """The reply goes on from a last turn of the assistant's."""
    last = messages[-1]
    if last["role"] != "assistant":
        return {"messages": messages}
    if last["tool_calls"]:
        param = names[f"messages[{len(messages) - 1}]"]
        message = f"{param} has a tool_use block, but no user message with its tool_result follows; add one."
        raise Refusal(Code.INVALID_VALUE, message, param)
    if not last["content"]:
        return {"messages": messages[:-1]}
    return {"messages": messages, "continue_final_message": True}


def _tools(request: CountTokensRequest, names: dict[str, str]) -> Json:
    choice = request.tool_choice
    functions: list[Json] = []
    fields: Json = {}
    for index, tool in enumerate(request.tools):
        if not (kind := _SERVER_TOOL.match(tool.type)):
            place = f"tools[{len(functions)}].function"
            names |= {place: f"tools[{index}]", f"{place}.parameters": f"tools[{index}].input_schema"}
            functions.append({"function": _function(tool, f"tools[{index}]")})
        elif choice.type == "tool" and choice.name == tool.name:
            message = f"tool_choice demands {shown(tool.name)}, a server tool, and this server runs none."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, "tool_choice")
        else:
            fields[f"server_tool_{kind[0]}"] = True  # as an unknown field, it is logged once
    if choice.type == "tool" and choice.name is None:
        raise Refusal(Code.INVALID_VALUE, "tool_choice.name is required.", "tool_choice.name")
    if functions or choice.type != "auto":
        fields |= {
            "tools": functions,
            "tool_choice": _TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
    return fields


def _function(tool: MessagesTool, path: str) -> Json:
    if tool.type != "custom":
        message = f"{path}.type is {shown(tool.type)}, which only Claude knows. Give an input_schema instead."
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, f"{path}.type")
    if tool.input_schema is None:
        raise Refusal(Code.INVALID_VALUE, f"{path}.input_schema is required.", f"{path}.input_schema")
    examples = (
        f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()
    )
    description = "\n".join(filter(None, (tool.description, *examples)))
    return {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }


def _thinking(request: CountTokensRequest) -> Json:
    thinking, effort = request.thinking, request.output_config.effort
    if thinking is None:
        return {"reasoning_effort": effort} if effort else {}
    if thinking.type == "disabled":
        return {"reasoning_effort": "none", "include_reasoning": False}
    budget = thinking.budget_tokens
    by_budget = (level for most, level in _EFFORT_OF_BUDGET if budget is not None and budget <= most)
    fields: Json = {"reasoning_effort": effort or next(by_budget, "high")}
    return fields | {"include_reasoning": False} if thinking.display == "omitted" else fields


def _format(request: CountTokensRequest, names: dict[str, str]) -> Json:
    if (given := request.output_config.format or request.output_format) is None:
        return {}
    path = "output_config.format" if request.output_config.format else "output_format"
    names |= {"response_format": path, "response_format.json_schema": path}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": given.body}}}
