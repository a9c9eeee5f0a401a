"""A conversation's items: as chat messages for the template, and as they are stored and listed."""

import base64
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import msgspec
from pydantic import TypeAdapter

from ....contract.bounds import MAX_BODY_BYTES
from ....contract.checks import NeedsItems
from ....contract.errors import Code, Refusal, shown
from ....contract.responses import CUSTOM_ARGUMENT, Item
from .fields import (
    ITEM_TYPES,
    CallItem,
    CallOutputItem,
    CompactionItem,
    ContentPart,
    CustomCallItem,
    FunctionCallItem,
    InputItem,
    ItemReference,
    MessageItem,
    OtherType,
    ReasoningItem,
    ResponsesRequest,
    WholeItem,
)
from .tools import flat_name

Json = dict[str, Any]

_STORED_ITEM: TypeAdapter[Any] = TypeAdapter(InputItem)
_TEXT_TYPES = ("input_text", "output_text", "text")


class PlacedItem(NamedTuple):
    item: WholeItem
    param: str  # the field that brought it into the request


def needs_of(request: ResponsesRequest) -> NeedsItems | None:
    references = {
        item.id: f"input[{index}].id"
        for index, item in enumerate(request.input if isinstance(request.input, list) else [])
        if isinstance(item, ItemReference)
    }
    return (
        NeedsItems(request.previous_response_id, references)
        if request.previous_response_id or references
        else None
    )


def conversation_of(request: ResponsesRequest, stored: Mapping[str, list[bytes]]) -> list[PlacedItem]:
    """The previous response's items and then the request's own, with each reference resolved."""
    num_bytes = 0

    def recall(stored_id: str, param: str) -> list[PlacedItem]:
        nonlocal num_bytes
        # The store has counted each item once, but a request may refer to it thousands of times.
        if (num_bytes := num_bytes + sum(map(len, stored[stored_id]))) > MAX_BODY_BYTES:
            message = f"Up to {param}, the stored items come to over {MAX_BODY_BYTES} bytes. Refer to fewer."
            raise Refusal(Code.REQUEST_TOO_LARGE, message, "input")
        return [PlacedItem(_STORED_ITEM.validate_json(item), param) for item in stored[stored_id]]

    previous_id = request.previous_response_id
    items = recall(previous_id, "previous_response_id") if previous_id else []
    if isinstance(request.input, str):
        return [*items, PlacedItem(MessageItem(role="user", content=request.input), "input")]
    for index, item in enumerate(request.input):
        param = f"input[{index}]"
        if isinstance(item, OtherType):
            message = f"{param}.type is {shown(item.type)}; the supported types are {', '.join(ITEM_TYPES)}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, f"{param}.type")
        items += recall(item.id, param) if isinstance(item, ItemReference) else [PlacedItem(item, param)]
    return items


class MessageWriter:
    """Neighbouring items of one role become one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.names: dict[str, str] = {}  # the caller's path for each message and part

    @classmethod
    def of(cls, instructions: str | None, conversation: list[PlacedItem]) -> Self:
        writer = cls()
        if instructions:
            writer.add(MessageItem(role="system", content=instructions), "instructions")
        for item, param in conversation:
            writer.add(item, param)
        if not writer.messages:
            raise Refusal(Code.INVALID_VALUE, "input is required: a string, or a list of items.", "input")
        return writer

    def add(self, item: WholeItem, param: str) -> None:
        match item:
            case MessageItem():
                self._open("system" if item.role == "developer" else item.role, param)
                self._add_content(item.content, f"{param}.content")
            case ReasoningItem():
                if thought := "\n\n".join(part.text for part in item.content or item.summary):
                    message = self._open("assistant", param)
                    message["reasoning"] = message.get("reasoning", "") + thought
            case FunctionCallItem():
                self._add_call(item, item.arguments, param)
            case CustomCallItem():
                self._add_call(item, msgspec.json.encode({CUSTOM_ARGUMENT: item.input}).decode(), param)
            case CallOutputItem():
                self._open("tool", param)["tool_call_id"] = item.call_id
                self._add_content(item.output, f"{param}.output")
            case CompactionItem():
                self._open("user", param)
                self._add_content(f"A summary of the conversation so far:\n{_summary(item, param)}", param)

    def _open(self, role: str, param: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role or role == "tool":
            self.names[f"messages[{len(self.messages)}]"] = param
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]

    def _add_call(self, item: CallItem, arguments: str, param: str) -> None:
        function = {"name": flat_name(item.name, item.namespace), "arguments": arguments}
        self._open("assistant", param).setdefault("tool_calls", []).append(
            {"id": item.call_id, "function": function}
        )

    def _add_content(self, content: str | list[ContentPart], param: str) -> None:
        parts = self.messages[-1]["content"]
        if isinstance(content, str):
            parts.append({"type": "text", "text": content})
            return
        for index, part in enumerate(content):
            self.names[f"messages[{len(self.messages) - 1}].content[{len(parts)}]"] = f"{param}[{index}]"
            parts.append(_chat_part(part, f"{param}[{index}]"))


def _summary(item: CompactionItem, param: str) -> str:
    try:
        return base64.b64decode(item.encrypted_content, validate=True).decode()
    except ValueError:
        param = f"{param}.encrypted_content"
        message = (
            f"{param} was not made by this server's /v1/responses/compact. Send the items that it replaced."
        )
        raise Refusal(Code.INVALID_VALUE, message, param) from None


def _chat_part(part: ContentPart, param: str) -> Json:
    if part.type in _TEXT_TYPES:
        return {"type": "text", "text": part.text}
    if part.type == "refusal":
        return {"type": "refusal", "refusal": part.refusal}
    if part.type != "input_image":
        message = f"{param}.type is {shown(part.type)}; send input_text or input_image."
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, f"{param}.type")
    if part.image_url is None:
        message = f"{param}.image_url is required, as a URL or a data URL; the server keeps no files."
        raise Refusal(Code.INVALID_VALUE, message, f"{param}.image_url")
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}


def as_stored(items: Iterable[WholeItem]) -> list[Item]:
    """Each gets an id of its own, unless it has one, since a list of items is paged by id."""
    stored: dict[str, Item] = {}
    for item in items:
        item_id = item.id if item.id and item.id not in stored else f"item_{secrets.token_hex(24)}"
        listed = {"id": item_id, "type": item.type, "status": "completed", **_listed_fields(item)}
        stored[item_id] = Item(item_id, msgspec.json.encode(listed))
    return list(stored.values())


def _listed_fields(item: WholeItem) -> Json:
    match item:
        case MessageItem(role=role, content=content):
            parts = [ContentPart(type="text", text=content)] if isinstance(content, str) else content
            return {"role": role, "content": [_listed_part(part, role == "assistant") for part in parts]}
        case ReasoningItem():
            return {
                "summary": [{"type": "summary_text", "text": part.text} for part in item.summary],
                "content": [{"type": "reasoning_text", "text": part.text} for part in item.content],
            }
        case CallOutputItem(call_id=call_id, output=output):
            listed = output if isinstance(output, str) else [_listed_part(part, False) for part in output]
            return {"call_id": call_id, "output": listed}
        case FunctionCallItem() | CustomCallItem() | CompactionItem():
            return item.model_dump(include=type(item).model_fields.keys() - {"id"}, exclude_none=True)


def _listed_part(part: ContentPart, is_output: bool) -> Json:
    if part.type == "input_image":
        return {"type": part.type, "image_url": part.image_url, "detail": part.detail}
    text = part.refusal if part.type == "refusal" else part.text
    if is_output:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "input_text", "text": text}
