"""The items of a response's output. Each gives the events that open it, add to it and close it."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from ....contract.responses import CUSTOM_ARGUMENT, DeclaredTool
from ..api import Json

Event = tuple[str, Json]  # its type after "response.", and its fields


class OutputItem(ABC):
    """Keeps its text as UTF-8, which is compact and quick to extend."""

    id_prefix: str

    def __init__(self, suffix: str, index: int) -> None:
        self.id = f"{self.id_prefix}_{suffix}"
        self._index = index
        self._place = {"item_id": self.id, "output_index": index}
        self._status = "in_progress"
        self._text = bytearray()

    def open(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._index, "item": self.as_json()})]

    def add(self, text: str) -> list[Event]:
        self._text += text.encode()
        return [self.delta(text)]

    def close(self, status: str) -> list[Event]:
        self._status = status
        return [*self._ending(), ("output_item.done", {"output_index": self._index, "item": self.as_json()})]

    def as_json(self) -> Json:
        return {"id": self.id, **self._fields(), "status": self._status}

    @abstractmethod
    def delta(self, text: str) -> Event: ...

    @abstractmethod
    def _ending(self) -> list[Event]: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class _TextItem(OutputItem):
    """An item with one part of text."""

    part_event = "content_part"
    text_event: str
    index_field = "content_index"

    def open(self) -> list[Event]:
        return [*super().open(), (f"{self.part_event}.added", self._in_part(part=self._part()))]

    def delta(self, text: str) -> Event:
        return f"{self.text_event}.delta", self._in_part(delta=text)

    def _ending(self) -> list[Event]:
        part = self._part()
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        return [
            (f"{self.text_event}.done", self._in_part(**whole)),
            (f"{self.part_event}.done", self._in_part(part=part)),
        ]

    def _parts(self) -> list[Json]:
        return [self._part()] if self._text or self._status != "in_progress" else []

    def _in_part(self, **fields: Any) -> Json:
        return {**self._place, self.index_field: 0, **fields}

    @abstractmethod
    def _part(self) -> Json: ...


class Message(_TextItem):
    id_prefix = "msg"
    text_event = "output_text"

    def __init__(self, suffix: str, index: int) -> None:
        super().__init__(suffix, index)
        self._logprobs = bytearray()  # encoded already: encoding all at the end would hold up the event loop

    def add_scored(self, text: str, logprobs: bytearray) -> list[Event]:
        """`logprobs` is JSON objects, each followed by a comma."""
        self._logprobs += logprobs
        ((kind, fields),) = self.add(text)
        return [(kind, fields | {"logprobs": _as_array(logprobs)})]

    def delta(self, text: str) -> Event:
        return "output_text.delta", self._in_part(delta=text, logprobs=[])

    def _part(self) -> Json:
        logprobs = _as_array(self._logprobs)
        return {"type": "output_text", "text": self._text.decode(), "annotations": [], "logprobs": logprobs}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._parts()}


class Thought(_TextItem):
    id_prefix = "rs"
    text_event = "reasoning_text"

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text.decode()}

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._parts()}


class ThoughtAsSummary(_TextItem):
    id_prefix = "rs"
    part_event = "reasoning_summary_part"
    text_event = "reasoning_summary_text"
    index_field = "summary_index"

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self._text.decode()}

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": self._parts()}


class FunctionCall(OutputItem):
    id_prefix = "fc"

    def __init__(self, suffix: str, index: int, tool: DeclaredTool) -> None:
        super().__init__(suffix, index)
        self._call = {"call_id": f"call_{suffix[:24]}", "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace

    def delta(self, text: str) -> Event:
        return "function_call_arguments.delta", {**self._place, "delta": text}

    def _ending(self) -> list[Event]:
        whole = {"name": self._call["name"], "arguments": self._text.decode()}
        return [("function_call_arguments.done", self._place | whole)]

    def _fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self._text.decode()}


class CustomCall(FunctionCall):
    """The model writes the input as a JSON string, so it is sent when that is whole."""

    id_prefix = "ctc"

    def add(self, text: str) -> list[Event]:
        super().add(text)
        return []

    def delta(self, text: str) -> Event:
        return "custom_tool_call_input.delta", {**self._place, "delta": text}

    def _ending(self) -> list[Event]:
        text = self._input()
        return [self.delta(text), ("custom_tool_call_input.done", {**self._place, "input": text})]

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._input()}

    def _input(self) -> str:
        """Arguments of any other form are passed on as written, so that the tool can say what is wrong."""
        try:
            return msgspec.json.decode(self._text, type=dict[str, str])[CUSTOM_ARGUMENT]
        except (ValueError, KeyError, RecursionError):
            return self._text.decode()


def _as_array(members: bytes | bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"[" + members[:-1] + b"]")
