"""Cancels a response whose encoder is in another server, or is gone. Its events say what its output is."""

from collections.abc import Iterable

import msgspec

from ....contract.responses import DeclaredTool, Item
from ..api import Json
from ..documents import encode
from .ending import as_numbered_event, ending_fields, last_events
from .items import CustomCall, FunctionCall, Message, OutputItem, Thought, ThoughtAsSummary

_THOUGHTS: dict[str, type[OutputItem]] = {
    "response.content_part.added": Thought,
    "response.reasoning_summary_part.added": ThoughtAsSummary,
}


class RestoredOutput:
    def __init__(self, batches: Iterable[bytes]) -> None:
        self.num_reasoning_tokens = 0  # a token that gave no text has no event, and is not counted
        self._done: list[Json] = []
        self._added: Json = {}
        self._open: OutputItem | None = None
        for batch in batches:
            for event in batch.split(b"\n\n")[:-1]:
                self._read(msgspec.json.decode(event.partition(b"\ndata: ")[2]))

    def cancel(self, response: Json, number: int) -> tuple[Json, list[Item], list[bytes]]:
        """The cancelled response, its output, and its events from `number` on."""
        closing = self._open.close("incomplete") if self._open else []
        output = [*self._done, self._open.as_json()] if self._open else self._done
        response = response | ending_fields("cancelled") | {"output": output}
        events = [
            as_numbered_event(f"response.{kind}", each, fields)
            for each, (kind, fields) in enumerate(closing, number)
        ]
        events += last_events(response, number + len(events), None)
        return response, [Item(item["id"], encode(item)) for item in output], events

    def _read(self, event: Json) -> None:
        kind = event["type"]
        if kind == "response.output_item.added":
            self._added = event["item"]
        if kind.endswith(".added"):
            self._open = _empty_item(self._added, len(self._done), kind)
        elif kind == "response.output_item.done":
            self._done.append(event["item"])
            self._open = None
        elif isinstance(self._open, Message) and event.get("logprobs") and "delta" in event:
            self._open.add_scored(event["delta"], bytearray(encode(event["logprobs"])[1:-1] + b","))
        elif self._open and "delta" in event:
            self._open.add(event["delta"])
            self.num_reasoning_tokens += isinstance(self._open, Thought | ThoughtAsSummary)


def _empty_item(added: Json, index: int, event_kind: str) -> OutputItem | None:
    """A reasoning item shows its form only in the event that adds its part."""
    suffix = added["id"].partition("_")[2]
    if added["type"] == "message":
        return Message(suffix, index)
    if added["type"] == "reasoning":
        return _THOUGHTS[event_kind](suffix, index) if event_kind in _THOUGHTS else None
    tool = DeclaredTool(added["name"], added.get("namespace"))
    return (CustomCall if added["type"] == "custom_tool_call" else FunctionCall)(suffix, index, tool)
