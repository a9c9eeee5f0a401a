"""Shapes tools, past calls and their results for a chat template, whether or not it knows about tools."""

import hashlib
import json
import re
from typing import Any

from ..apis.structure_fields import Function
from .call_styles import CallStyle
from .tools import NO_ARGUMENTS, ToolOffer

Message = dict[str, Any]

_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


def tool_entry(function: Function) -> dict[str, Any]:
    """Every key is present, since templates read them without checking."""
    body = {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or NO_ARGUMENTS,
    }
    return {"type": "function", "function": body}


def with_native_calls(
    messages: list[Message], *, has_short_ids: bool, has_single_calls: bool
) -> list[Message]:
    def fitted(call_id: str) -> str:
        if not has_short_ids or _MISTRAL_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:9]

    shaped = []
    for message in messages:
        # Templates ask whether the key is there, not whether it lists any call.
        turn = _without(message, "tool_calls")
        if "tool_call_id" in turn:
            turn["tool_call_id"] = fitted(turn["tool_call_id"])
        for call in message.get("tool_calls") or ():
            function = {**call["function"], "arguments": _parsed(call["function"]["arguments"])}
            entry = {"id": fitted(call.get("id") or ""), "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(entry)
        shaped.append(turn)
    return _one_call_a_turn(shaped) if has_single_calls else shaped


def with_plain_calls(messages: list[Message], style: CallStyle) -> list[Message]:
    """Calls become the assistant's text and results the user's."""
    names: dict[str | None, str] = {}
    shaped: list[Message] = []
    follows_rewrite = False
    for message in messages:
        turn = _without(message, "tool_calls", "tool_call_id")
        calls = message.get("tool_calls") or []
        if calls:
            names.update((call.get("id"), call["function"]["name"]) for call in calls)
            functions = [call["function"] for call in calls]
            text = "\n".join(style.spell(entry["name"], entry["arguments"] or "{}") for entry in functions)
            turn["content"] = _joined(turn["content"], [_text(text)], "\n")
        elif message["role"] == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name") or "the function"
            turn = {"role": "user", "content": _joined([_text(f"Result of {name}:")], turn["content"], "\n")}
        is_rewrite = bool(calls) or message["role"] == "tool"
        # Many templates insist that user and assistant take turns.
        if shaped and shaped[-1]["role"] == turn["role"] and (is_rewrite or follows_rewrite):
            shaped[-1]["content"] = _joined(shaped[-1]["content"], turn["content"], "\n\n")
        else:
            shaped.append(turn)
        follows_rewrite = is_rewrite
    return shaped


def with_tools_described(messages: list[Message], offer: ToolOffer, style: CallStyle) -> list[Message]:
    """Adds no system message of its own: some templates forbid one, or forbid it beside an image."""
    entries = (tool_entry(function)["function"] for function in offer.functions.values())
    rule = "Reply with a call." if offer.needs_call else "If no function helps, answer in plain text."
    description = "\n".join((
        "You can call these functions:",
        *(json.dumps(entry, ensure_ascii=False) for entry in entries),
        "Write a call like this:",
        style.spell("function_name", '{"argument_name": "value"}'),
        rule,
    ))  # fmt: skip
    shaped = list(messages)
    for place, message in enumerate(shaped):
        if message["role"] in ("system", "user"):
            parts = ([_text(description)], message["content"])
            first, second = parts if message["role"] == "user" else parts[::-1]
            shaped[place] = {**message, "content": _joined(first, second, "\n\n")}
            return shaped
    return [{"role": "user", "content": [_text(description)]}, *shaped]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama 3's template refuses parallel calls, so each becomes a turn, followed by its result."""
    shaped = []
    place = 0
    while place < len(messages):
        turn, place = messages[place], place + 1
        if len(turn.get("tool_calls", ())) < 2:
            shaped.append(turn)
            continue
        results: dict[str | None, list[Message]] = {}
        while place < len(messages) and messages[place]["role"] == "tool":
            results.setdefault(messages[place].get("tool_call_id"), []).append(messages[place])
            place += 1
        for number, call in enumerate(turn["tool_calls"]):
            base = {"role": "assistant", "content": []} if number else turn
            shaped += [{**base, "tool_calls": [call]}, *results.pop(call["id"], ())]
        shaped += [result for unmatched in results.values() for result in unmatched]
    return shaped


def _parsed(arguments: str) -> Any:
    """Arguments that are not JSON stay text, since a client may send back a call that we cut short."""
    try:
        parsed = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def _joined(first: list[Message], second: list[Message], gap: str) -> list[Message]:
    if not first or not second:
        return first or second
    if first[-1]["type"] == second[0]["type"] == "text":
        return [*first[:-1], _text(first[-1]["text"] + gap + second[0]["text"]), *second[1:]]
    return [*first, *second]
