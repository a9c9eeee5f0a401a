"""A request to compact a conversation: the model is asked for a summary, which stands for the rest."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from ..body import validate
from ..fields import Fields
from ..openai import ChatRequest
from ..translation import Incomplete, Translation, validate_as
from .fields import Id, Input, MessageItem, ResponsesRequest
from .items import MessageWriter, as_stored, conversation_of, needs_of
from .request import NAMES

_TASK = (
    "Summarise the conversation so far for someone who will continue it without seeing it. "
    "Keep the goals, the facts, the decisions, the results of tools, and what is left to do."
)


class CompactRequest(Fields):
    model: str
    input: Input | None = None
    instructions: str | None = None
    previous_response_id: Id | None = None
    cache_salt: str = ""


def parse_compaction(document: dict[str, Any]) -> Translation[ChatRequest] | Incomplete[ChatRequest]:
    validate(CompactRequest, document)
    request = validate(ResponsesRequest, document)
    needs = needs_of(request)
    return Incomplete(needs, partial(_translate, request)) if needs else _translate(request, {})


def _translate(request: ResponsesRequest, stored: Mapping[str, list[bytes]]) -> Translation[ChatRequest]:
    """Its extras are the user's messages, which are kept beside the summary, as a JSON array."""
    conversation = conversation_of(request, stored)
    writer = MessageWriter.of(request.instructions, conversation)
    writer.add(MessageItem(role="user", content=_TASK), "input")
    names = NAMES | writer.names
    fields = request.model_dump(include={"model", "cache_salt"})
    chat = validate_as(ChatRequest, fields | {"messages": writer.messages, "temperature": 0}, names)
    kept = as_stored(
        item for item, _ in conversation if isinstance(item, MessageItem) and item.role == "user"
    )
    return Translation(chat, names, msgspec.json.encode([msgspec.Raw(item.json) for item in kept]))
