"""Content blocks as chat's messages, with the caller's path for each."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ....contract.errors import Code, Refusal, shown
from .bodies import Block, CountTokensRequest, Source

Json = dict[str, Any]

# Claude Code starts its system prompt with this line, which changes and so would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*", re.IGNORECASE)


class _Placed(NamedTuple):
    path: str
    block: Block


class ChatMessages:
    def __init__(self, request: CountTokensRequest) -> None:
        self.messages: list[Json] = []
        self.names: dict[str, str] = {}
        if system := [_without_billing_header(each) for each in _placed("system", request.system)]:
            self._add("system", {"role": "system"}, system, unless_empty=True)
        # As at Anthropic, neighbours with one role are one turn.
        for role, group in groupby(enumerate(request.messages), key=lambda entry: entry[1].role):
            paths, blocks = [], []
            for index, message in group:
                paths.append(f"messages[{index}]")
                blocks += _placed(f"{paths[-1]}.content", message.content)
            if role == "assistant":
                self._add_assistant(paths[0], blocks)
            else:
                self._add_callers(paths[0], role, blocks)

    def _add_assistant(self, path: str, blocks: list[_Placed]) -> None:
        calls, thoughts, others = [], [], []
        for each in blocks:
            if each.block.type == "tool_use":
                function = {"name": _required(each, "name"), "arguments": _required(each, "input")}
                calls.append({"id": _required(each, "id"), "function": function})
            elif each.block.type == "thinking":
                thoughts.append(_required(each, "thinking"))
            elif each.block.type != "redacted_thinking":
                others.append(each)
        self._add(path, {"role": "assistant", "tool_calls": calls, "reasoning": "\n".join(thoughts)}, others)

    def _add_callers(self, path: str, role: str, blocks: list[_Placed]) -> None:
        others = []
        for each in blocks:
            if each.block.type != "tool_result":
                others.append(each)
                continue
            content = _placed(f"{each.path}.content", each.block.content or [])
            if each.block.is_error:
                content.insert(0, _Placed(each.path, Block(type="text", text="Error:")))
            self._add(each.path, {"role": "tool", "tool_call_id": _required(each, "tool_use_id")}, content)
        self._add(path, {"role": role}, others, unless_empty=len(others) < len(blocks))

    def _add(self, path: str, fields: Json, blocks: list[_Placed], *, unless_empty: bool = False) -> None:
        found = [entry for each in blocks for entry in _parts(each) if entry[1].get("text") != ""]
        if unless_empty and not found:
            return
        place = f"messages[{len(self.messages)}]"
        self.names[place] = path
        for index, (origin, part) in enumerate(found):
            if part["type"] == "image_url":
                self.names[f"{place}.content[{index}].image_url"] = f"{origin}.source"
        self.messages.append(fields | {"content": [part for _, part in found]})


def _placed(path: str, blocks: list[Block]) -> list[_Placed]:
    return [_Placed(f"{path}[{index}]", block) for index, block in enumerate(blocks)]


def _without_billing_header(placed: _Placed) -> _Placed:
    if not placed.block.text:
        return placed
    return placed._replace(block=Block(type="text", text=_BILLING_HEADER.sub("", placed.block.text)))


def _parts(placed: _Placed) -> Iterator[tuple[str, Json]]:
    """Chat's parts for a block, each with the path of the block that it came from."""
    path, block = placed
    match block.type:
        case "text":
            yield path, _text(_required(placed, "text"))
        case "tool_reference":
            yield path, _text(f"The tool {_required(placed, 'tool_name')} is available.")
        case "image":
            source = _source(placed, ("base64", "url"), "send the image's bytes or its URL")
            name = "url" if source.type == "url" else "data"
            value = _given(getattr(source, name), f"{path}.source.{name}")
            url = value if name == "url" else f"data:image/*;base64,{value}"
            yield path, {"type": "image_url", "image_url": {"url": url}}
        case "document":
            source = _source(placed, ("text", "content"), "send the document's text, or its pages as images")
            yield from ((path, _text(line)) for line in (block.title, block.context) if line)
            if source.type == "text":
                yield path, _text(_given(source.data, f"{path}.source.data"))
            else:
                yield from _inner_parts(f"{path}.source.content", source.content)
        case "search_result":
            yield from ((path, _text(line)) for line in (block.title, block.source) if isinstance(line, str))
            yield from _inner_parts(f"{path}.content", block.content)
        case _:
            home = "a user" if block.type == "tool_result" else "an assistant"
            message = f"{path}.type is {shown(block.type)}, which belongs directly in {home} message."
            raise Refusal(Code.INVALID_VALUE, message, f"{path}.type")


def _inner_parts(path: str, blocks: list[Block] | None) -> Iterator[tuple[str, Json]]:
    for each in _placed(path, _given(blocks, path)):
        yield from _parts(each)


def _source(placed: _Placed, types: tuple[str, ...], way_out: str) -> Source:
    source, param = _required(placed, "source"), f"{placed.path}.source"
    if not isinstance(source, Source):
        raise Refusal(Code.INVALID_VALUE, f"{param} is {shown(source)}, but it must be an object.", param)
    if source.type not in types:
        message = f"{param}.type is {shown(source.type)}, which is not supported here: {way_out}."
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, f"{param}.type")
    return source


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _required(placed: _Placed, name: str) -> Any:
    return _given(getattr(placed.block, name), f"{placed.path}.{name}")


def _given(value: Any, param: str) -> Any:
    if value is None:
        raise Refusal(Code.INVALID_VALUE, f"{param} is required.", param)
    return value
