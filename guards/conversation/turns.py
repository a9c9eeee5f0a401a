"""A request's messages as turns: the dictionaries that templates read, with content as a list of parts."""

import json
from typing import Any

from ...contract.errors import Code, Refusal, shown
from ..apis.body import well_formed
from ..apis.openai import Message, Part, PastToolCall
from ..images.attachments import Attachment
from ..text.template import Turn

_PART_TYPES = ("text", "refusal", "image_url", "image_embeds")  # each is also the name of its field
_THOUGHT_TYPES = ("thinking", "redacted_thinking", "reasoning")
# Other APIs put content in these fields of a message, and dropping it would change the answer.
_OTHER_CONTENT = {
    "audio": "send its transcript as text",
    "function_call": "use tool_calls",
    "images": "send each as an image_url part",
}


def read_turns(messages: list[Message]) -> tuple[list[Turn], list[Attachment]]:
    """An image's part holds its place among the attachments, since turns may be put in another order."""
    attachments: list[Attachment] = []
    turns = [_turn(message, f"messages[{index}]", attachments) for index, message in enumerate(messages)]
    return _paired(turns), attachments


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _turn(message: Message, param: str, attachments: list[Attachment]) -> Turn:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise Refusal(Code.INVALID_VALUE, f"{param}.content is required.", f"{param}.content")
    for name, way_out in _OTHER_CONTENT.items():
        if (message.model_extra or {}).get(name):
            text = f"{param}.{name} is not supported: {way_out}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, text, f"{param}.{name}")
    if message.tool_calls and message.role != "assistant":
        text = f"{param}.tool_calls is in a {message.role} message, but only the assistant calls tools."
        raise Refusal(Code.INVALID_VALUE, text, f"{param}.tool_calls")
    parts, thoughts = [], [message.reasoning or message.reasoning_content or ""]
    for index, part in enumerate(message.content or []):
        if message.role == "assistant" and part.type in _THOUGHT_TYPES:
            thoughts.append(_thought(part))
        else:
            parts.append(_part(part, f"{param}.content[{index}]", attachments))
    if message.refusal:
        parts.append(text_part(message.refusal))
    # Some clients send one thought both as a field and as a part.
    thought = "\n".join(dict.fromkeys(filter(None, thoughts)))
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        # Templates ask whether the key is there, not whether it lists any call.
        "tool_calls": [_call(call) for call in message.tool_calls or []],
        # transformers adds the third name that templates read, `thinking`.
        "reasoning_content": thought,
        "reasoning": thought,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts} | {name: value for name, value in optional.items() if value}


def _thought(part: Part) -> str:
    """A redacted thought has no text. Mistral's clients send a thought as a list of text parts."""
    given = part.thinking or part.reasoning or part.text or ""
    return given if isinstance(given, str) else "".join(each.text or "" for each in given)


def _part(part: Part, param: str, attachments: list[Attachment]) -> dict[str, Any]:
    if part.type not in _PART_TYPES:
        message = f"{param}.type is {shown(part.type)}; the supported types are {', '.join(_PART_TYPES)}."
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, f"{param}.type")
    value, param = getattr(part, part.type), f"{param}.{part.type}"
    if value is None:
        raise Refusal(Code.INVALID_VALUE, f"{param} is required.", param)
    if part.type in ("text", "refusal"):
        return text_part(value)
    attachments.append(Attachment(param, Part.model_construct(type=part.type, **{part.type: value})))
    return {"type": "image", "attachment": len(attachments) - 1}


def _call(call: PastToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _arguments(call.function.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _arguments(given: str | dict[str, Any]) -> dict[str, Any]:
    """Many templates take only an object, and a client may send back a call that was cut short."""
    if isinstance(given, dict):
        return given
    try:
        parsed = well_formed(json.loads(given.strip() or "{}"))
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": given}


def _paired(turns: list[Turn]) -> list[Turn]:
    """Puts each result after its call, in the order of the calls, and gives it the call's id and name.

    Some templates pair them by position, some by id and some by name. A result without a call stays put.
    """
    places: list[tuple[int, int]] = []
    unanswered: dict[str, list[tuple[tuple[int, int], dict[str, Any]]]] = {}
    for index, turn in enumerate(turns):
        places.append((index, 0))
        if turn["role"] == "assistant":
            unanswered = {}
            for number, call in reversed(list(enumerate(turn.get("tool_calls", ()), 1))):
                unanswered.setdefault(call["id"], []).append(((index, number), call))
                call["id"] = call["id"] or f"call_{index}_{number}"
        elif turn["role"] == "tool" and (calls := unanswered.get(turn.get("tool_call_id", ""))):
            places[index], call = calls.pop()
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return [turns[index] for index in sorted(range(len(turns)), key=places.__getitem__)]
