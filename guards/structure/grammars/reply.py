"""Puts a thought, an answer and tool calls together into one grammar for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ....contract.structure import CallFormat, Channels, Grammar, Thinking
from .. import lark
from ..schemas.lowering import Node
from .arguments import arguments_grammar
from .writer import LarkWriter

_BLANK_LINE = r"/\n{1,2}/?"


class Calls(NamedTuple):
    format: CallFormat
    arguments: dict[str, Node]  # a lowered schema for each tool's name
    max_calls: int


def reply_grammar(
    frame: Thinking | Channels | None, answer: str | None, calls: Calls | None, special_ids: Mapping[str, int]
) -> Grammar:
    """`answer` is a Lark grammar, and None leaves the answer free. `special_ids` is by spelling."""
    writer = LarkWriter(special_ids)
    if isinstance(frame, Channels):
        start = _messages(writer, frame, bool(answer), calls)
    else:
        start = f"{_thought(writer, frame)} " if frame else ""
        start += _answer_or_calls(writer, frame, bool(answer), calls) if calls else "@answer"
    grammars = [{"lark_grammar": "\n".join((f"start: {start}", *writer.rules))}]
    if answer:
        grammars.append({"name": "answer", "lark_grammar": answer})
    source = json.dumps({"grammars": grammars[1:] if start == "@answer" else grammars})
    return Grammar("llguidance", source.encode(), tuple(sorted(writer.marker_ids)))


def _thought(writer: LarkWriter, thinking: Thinking) -> str:
    rest = writer.text_through(lark.ANY_TEXT, thinking.closer)
    if thinking.is_open:
        return f"{rest} {_BLANK_LINE}"
    if writer.is_special(thinking.opener):
        return f'("\\n"? {writer.marker(thinking.opener)} {rest} {_BLANK_LINE})?'
    # As one lexeme, or an answer that may start with the same characters would swallow the opener.
    opened = f'"\\n"? {lark.literal(thinking.opener)} {lark.ANY_TEXT}'
    return f"({writer.text_through(opened, thinking.closer)} {_BLANK_LINE})?"


def _answer_or_calls(writer: LarkWriter, thinking: Thinking | None, has_answer: bool, calls: Calls) -> str:
    call_format = calls.format
    opened = _opened_calls(writer, calls, calls.arguments)
    num_blocks = calls.max_calls if call_format.separator is None else 1
    opener, closer = writer.marker(call_format.opener), writer.marker(call_format.closer)
    if call_format.may_be_bare:
        is_known = writer.is_special(call_format.opener)
        blocks = f"({opened} | {opener} {opened} {closer})" if is_known else opened
    else:
        block = writer.rule(f"{opener} {opened} {closer}")
        blocks = block + _up_to(f'"\\n"? {block}', num_blocks - 1)
    if call_format.needs_call:
        return blocks
    if has_answer:
        return f"(@answer | {blocks})"

    text = lark.ANY_TEXT
    if call_format.may_be_bare:
        text = r"/\s*[^\s\[](?s:.*)/" if call_format.is_list else r"/\s*[^\s{](?s:.*)/"
    if thinking and not writer.is_special(thinking.opener):
        # Otherwise a call that the model only ponders in its thought would count as one.
        text += f" & ~(/\\s*/ {lark.literal(thinking.opener)} {lark.ANY_TEXT})"
    prose = writer.terminal(writer.lacking(text, call_format.opener))
    if call_format.may_be_bare:
        return f"({prose} | {blocks})?"
    block = writer.rule(f"{writer.text_through(text, call_format.opener)} {opened} {closer}")
    if calls.max_calls == 1:
        return f"({prose} | {block})?"
    return f"{_up_to(block, num_blocks)} {prose}?"


def _messages(writer: LarkWriter, channels: Channels, has_answer: bool, calls: Calls | None) -> str:
    end, start = writer.marker(channels.ends[0]), writer.marker(channels.start)
    closed_text = writer.text_through(lark.ANY_TEXT, channels.ends[0])
    free_text = writer.terminal(writer.lacking(lark.ANY_TEXT, channels.ends[0]))
    answer = f"@answer {end}?" if has_answer else f"({free_text} | {closed_text})"
    endings = [] if calls and calls.format.needs_call else [f"{writer.marker(channels.texts[0])} {answer}"]
    before = f"({writer.marker(channels.thought)} {closed_text} {start})?"
    if calls:
        call = writer.either(_addressed_call(writer, channels, calls, name) for name in calls.arguments)
        endings.append(f"{call}{_up_to(f'{end} {start} {call}', calls.max_calls - 1)} {end}?")
        if not has_answer and not calls.format.needs_call:
            before += f" ({writer.marker(channels.texts[-1])} {closed_text} {start})?"
    messages = f"{before} {writer.either(endings)}"
    if not channels.is_open:
        return messages
    return f"{end} {start} {messages}" if calls and calls.format.needs_call else answer


def _addressed_call(writer: LarkWriter, channels: Channels, calls: Calls, name: str) -> str:
    header = writer.either(_with_name(writer, header, name) for header in channels.calls)
    call = _opened_calls(writer, calls._replace(max_calls=1), {name: calls.arguments[name]})
    return f"{header} {writer.marker(calls.format.opener)} {call} {writer.marker(calls.format.closer)}"


def _opened_calls(writer: LarkWriter, calls: Calls, arguments: dict[str, Node]) -> str:
    """What stands between an opener and its closer."""
    call_format = calls.format
    head = call_format.heads[0].replace("$name", call_format.written_name)
    if call_format.may_be_bare and call_format.arguments is None:
        call = writer.either(
            writer.rule(lark.json_value(_whole_call(head, name, schema)))
            for name, schema in arguments.items()
        )
    else:
        shared, slot, rest = head.partition("$name")
        options = (
            f"{_with_name(writer, slot + rest, name)} {arguments_grammar(writer, call_format, schema)}"
            for name, schema in arguments.items()
        )
        call = writer.rule(
            f"{writer.marker(shared)} {writer.either(options)} {writer.marker(call_format.tail)}"
        )
    if call_format.separator is not None:
        call += _up_to(f"{writer.marker(call_format.separator)} {call}", calls.max_calls - 1)
    return writer.rule(f'" "? "[" {call} "]"' if call_format.is_list else call)


def _with_name(writer: LarkWriter, pattern: str, name: str) -> str:
    return f" {lark.literal(name)} ".join(map(writer.marker, pattern.split("$name")))


def _up_to(expression: str, count: int) -> str:
    return f" ({expression}){{0,{count}}}" if count else ""


def _whole_call(head: str, name: str, schema: Node) -> Node:
    """As JSON rather than literal text, so that it can share its first characters with a JSON answer."""
    key = re.findall(r'"(\w+)":', head)[-1]
    arguments = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    return {
        "type": "object",
        "properties": {"name": {"const": name}, key: arguments},
        "required": ["name", key],
        "additionalProperties": False,
        "$defs": schema.get("$defs", {}),
    }
