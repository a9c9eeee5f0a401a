"""Puts a thought, an answer and tool calls together into one grammar for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...contract.structure import Grammar, Thinking
from . import lark
from .call_styles import CallStyle
from .schemas.lowering import Node

_ARGS = "[ARGS]"


class Calls(NamedTuple):
    style: CallStyle
    arguments: dict[str, Node]  # a lowered schema for each tool's name
    needs_call: bool
    max_calls: int


def reply_grammar(
    thinking: Thinking | None, answer: str | None, calls: Calls | None, special_ids: Mapping[str, int]
) -> Grammar:
    """`answer` is a Lark grammar, and None leaves the answer free. `special_ids` is by spelling."""
    writer = _LarkWriter(special_ids)
    start = [writer.thought(thinking)] if thinking else []
    if calls is None:
        start.append("@answer")
    elif calls.needs_call:
        start.append(writer.calls(calls))
    else:
        start.append(
            f"(@answer | {writer.calls(calls)})" if answer else writer.text_or_calls(calls, thinking)
        )
    grammars = [{"lark_grammar": "\n".join((f"start: {' '.join(start)}", *writer.rules))}]
    if answer:
        grammars.append({"name": "answer", "lark_grammar": answer})
    source = json.dumps({"grammars": grammars[1:] if start == ["@answer"] else grammars})
    return Grammar("llguidance", source.encode(), tuple(sorted(writer.marker_ids)))


class _LarkWriter:
    """Each method adds the rules that it needs and returns an expression."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self.marker_ids: set[int] = set()
        self._special_ids = special_ids

    def thought(self, thinking: Thinking) -> str:
        opener = "" if thinking.is_open else self._marker(thinking.opener)
        if thinking.opener in self._special_ids:
            thought = f"{opener} {self._text_through('thought', lark.ANY_TEXT, thinking.closer)}"
        else:
            # As one lexeme, or an answer that may start with the same characters would swallow the opener.
            thought = self._text_through("thought", f"{opener} {lark.ANY_TEXT}", thinking.closer)
        return f"({thought} /\\n{{1,2}}/?){'' if thinking.is_open else '?'}"

    def calls(self, calls: Calls) -> str:
        style = calls.style
        if not style.may_be_bare:
            return f"{self._marker(style.opener)} {self._opened_calls(calls)}"
        is_known = style.opener in self._special_ids
        return (f"{self._marker(style.opener)}? " if is_known else "") + self._opened_calls(calls)

    def text_or_calls(self, calls: Calls, thinking: Thinking | None) -> str:
        opener = calls.style.opener
        text = "/\\s*[^\\s{](?s:.*)/" if calls.style.may_be_bare else lark.ANY_TEXT
        if thinking:
            # Otherwise a call that the model only ponders in its thought would count as one.
            text += f" & ~(/\\s*/ {lark.literal(thinking.opener)} {lark.ANY_TEXT})"
        self.rules.append(f"PROSE: {text} & {_lacking(opener)}")
        if calls.style.may_be_bare:
            return f"(PROSE | {self.calls(calls)})?"
        return f"(PROSE | {self._text_through('preamble', text, opener)} {self._opened_calls(calls)})?"

    def _opened_calls(self, calls: Calls) -> str:
        style = calls.style
        options = [self._call(style, name, schema) for name, schema in calls.arguments.items()]
        self.rules.append("call: " + "\n    | ".join(options))
        more = f"{{0,{calls.max_calls - 1}}}"
        separator = lark.literal(style.separator) if style.separator else ""
        if style.is_list:
            return '" "? "[" call ' + (f"({separator} call){more} " if calls.max_calls > 1 else "") + '"]"'
        if calls.max_calls == 1:
            return "call"  # the closer would tell the parser nothing, so no step is spent on it
        closer = f'"\\n" {self._marker(style.closer.strip())}' if style.closer else ""
        opener = "" if style.may_be_bare else self._marker(style.opener)
        return f"call {closer} ({separator} {opener} call {closer}){more}"

    def _call(self, style: CallStyle, name: str, schema: Node) -> str:
        if style.head.endswith(_ARGS):
            return f"{lark.literal(name)} {self._marker(_ARGS)} {lark.json_value(schema)}"
        if style.may_be_bare:
            return lark.json_value(_whole_call(style, name, schema))
        head = style.head.replace("NAME", name)
        return f"{lark.literal(head)} {lark.json_value(schema)} {lark.literal(style.tail)}"

    def _text_through(self, rule: str, text: str, marker: str) -> str:
        """Text of some form, up to and including the first marker."""
        if marker in self._special_ids:
            # The reply parser would take the marker's spelling for the marker itself.
            self.rules.append(f"{rule.upper()}: ({text}) & {_lacking(marker)}")
            return f"{rule.upper()}? {self._marker(marker)}"
        self.rules.append(f"{rule}[lazy]: ({text}) {lark.literal(marker)}")
        return rule

    def _marker(self, spelling: str) -> str:
        if spelling not in self._special_ids:
            return lark.literal(spelling)
        self.marker_ids.add(self._special_ids[spelling])
        return f"<[{self._special_ids[spelling]}]>"


def _lacking(marker: str) -> str:
    return f"~({lark.ANY_TEXT} {lark.literal(marker)} {lark.ANY_TEXT})"


def _whole_call(style: CallStyle, name: str, schema: Node) -> Node:
    """As JSON rather than literal text, so that it can share its first characters with a JSON answer."""
    key = re.findall(r'"(\w+)":', style.head)[-1]
    arguments = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    return {
        "type": "object",
        "properties": {"name": {"const": name}, key: arguments},
        "required": ["name", key],
        "additionalProperties": False,
        "$defs": schema.get("$defs", {}),
    }
