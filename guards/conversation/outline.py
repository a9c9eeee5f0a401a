"""A conversation without its words. Filled with numbered probes, it shows what a template would leave out."""

import re
from typing import Any, NamedTuple

from ..text.template import Turn
from .turns import text_part

# Digits, because they pass unchanged through a template's filters.
_PROBE = re.compile(r"7391\d{8}")
_ARGUMENT = "probe_argument"


class TurnOutline(NamedTuple):
    role: str
    parts: tuple[str, ...] = ("text",)  # each is "text", "blank" or "image"
    num_calls: int = 0
    answers: int | None = None  # for a result: the position of its call in the assistant's turn
    has_thought: bool = False


class Outline(NamedTuple):
    turns: tuple[TurnOutline, ...]
    has_tools: bool = False

    @classmethod
    def of(cls, turns: list[Turn], *, has_tools: bool) -> "Outline":
        outlines = []
        positions: dict[str | None, int] = {}
        for turn in turns:
            role, calls = turn["role"], turn.get("tool_calls", ())
            if role == "assistant":
                positions = {call["id"]: position for position, call in enumerate(calls)}
            answers = positions.get(turn.get("tool_call_id")) if role == "tool" else None
            parts = tuple(map(_kind, turn["content"]))
            outlines.append(TurnOutline(role, parts, len(calls), answers, "reasoning" in turn))
        return cls(tuple(outlines), has_tools)


class Probe:
    def __init__(self, outline: Outline) -> None:
        self._texts: set[str] = set()
        self._calls: list[dict[str, Any]] = []
        self._num_images = 0
        self.turns = [self._turn(turn) for turn in outline.turns]
        self.tools = [self._tool()] if outline.has_tools else None

    def is_whole_in(self, prompt: str, image_token: str | None) -> bool:
        """Earlier thoughts are not looked for: templates leave them out as the model's training did."""
        has_images = not (image_token and self._num_images) or prompt.count(image_token) == self._num_images
        is_python = f"{{'{_ARGUMENT}': " in prompt  # it printed a mapping where it expected JSON text
        return has_images and not is_python and self._texts.issubset(_PROBE.findall(prompt))

    def _text(self) -> str:
        text = f"7391{len(self._texts):08}"
        self._texts.add(text)
        return f"p{text}"

    def _turn(self, outline: TurnOutline) -> Turn:
        turn: Turn = {"role": outline.role, "content": [self._part(kind) for kind in outline.parts]}
        if outline.has_thought:
            turn |= {"reasoning": "thought", "reasoning_content": "thought"}
        if outline.num_calls:
            turn["tool_calls"] = self._calls = [self._call() for _ in range(outline.num_calls)]
        if outline.answers is not None:
            call = self._calls[outline.answers]
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        elif outline.role == "tool":
            turn["tool_call_id"] = "call_of_no_turn"
        return turn

    def _part(self, kind: str) -> dict[str, Any]:
        if kind == "image":
            self._num_images += 1
            return {"type": "image"}
        return text_part(self._text() if kind == "text" else "")

    def _call(self) -> dict[str, Any]:
        function = {"name": self._text(), "arguments": {_ARGUMENT: self._text()}}
        return {"id": f"call_{len(self._texts):024}", "type": "function", "function": function}

    def _tool(self) -> dict[str, Any]:
        argument = {"type": "string", "description": self._text()}
        parameters = {"type": "object", "properties": {self._text(): argument}}
        function = {"name": self._text(), "description": self._text(), "parameters": parameters}
        return {"type": "function", "function": function}


def _kind(part: dict[str, Any]) -> str:
    if part["type"] == "image":
        return "image"
    return "text" if part["text"] and not part["text"].isspace() else "blank"
