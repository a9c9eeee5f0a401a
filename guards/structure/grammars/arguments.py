"""From a tool's lowered schema to the grammar of its arguments, in the model's notation."""

import json
import re
from collections.abc import Callable
from typing import Any

from ....contract.structure import CallFormat, Literals, Tags
from .. import lark
from ..argument_types import Branch, Branches, Node
from .strings import raw_string
from .writer import LarkWriter

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_BARE_KEY = r"[A-Za-z0-9_.$@/-]+"
_PYTHON_STRING = r"""'([^'\\]|\\(.|\n))*'|"([^"\\]|\\(.|\n))*" """.strip()

Member = Callable[[str | None, Any], str]  # from a key, or None for any key, and the value's schema


def arguments_grammar(writer: LarkWriter, call_format: CallFormat, schema: Node) -> str:
    schema = _with_sorted_properties(schema) if call_format.sorts_keys else schema
    match call_format.arguments:
        case None:
            return writer.rule(lark.json_value(schema))
        case Tags() as tags:
            return _TagWriter(writer, schema, tags).arguments()
        case Literals() as literals:
            return _LiteralWriter(writer, schema, literals).arguments()


def is_enforced_fully(call_format: CallFormat, schema: Node) -> bool:
    """Outside JSON, the arguments as a whole can be held only to their listed and required keys."""
    return call_format.arguments is None or all(map(_is_plain_object, Branches(schema).of(schema)))


class _Writer:
    def __init__(self, writer: LarkWriter, schema: Node) -> None:
        self._writer = writer
        self._branches = Branches(schema)

    def _root_members(self, member: Member, comma: str) -> str:
        branches = self._branches.of(self._branches.root)
        return self._writer.either(self._members(branch, member, comma) for branch in branches)

    def _members(self, branch: Branch, member: Member, comma: str) -> str:
        """Listed keys come in the schema's order. Others are allowed only if it lists none."""
        listed = {key: node for part in branch.all_of("properties") for key, node in part.items()}
        others = next(iter(branch.all_of("additionalProperties")), True)
        required = dict.fromkeys(key for keys in branch.all_of("required") for key in keys)
        first = rest = '""'  # what may follow with no member before it, and with one
        if not listed and others is not False:
            other = member(None, others)
            first, rest = f"({other} ({comma} {other})*)?", f"({comma} {other})*"
        listed |= {key: others for key in required if key not in listed}
        for key, node in reversed(listed.items()):
            if self._branches.of(node):
                this = member(key, node)
                first = self._writer.rule(f"{this} {rest}" + ("" if key in required else f" | {first}"))
                rest = self._writer.rule(f"({comma} {this}){'' if key in required else '?'} {rest}")
        return first

    def _json(self, branch: Branch) -> str:
        is_integer = any("integer" in kinds and "number" not in kinds for kinds in branch.all_of("type"))
        parts = [{**part, "type": "integer" if is_integer else branch.type} for part in branch.parts or ({},)]
        schema: Node = parts[0] if len(parts) == 1 else {"allOf": parts}
        if "$ref" in json.dumps(schema):
            schema = {**schema, "$defs": self._branches.root.get("$defs", {})}
        return self._writer.rule(lark.json_value(schema))


class _TagWriter(_Writer):
    def __init__(self, writer: LarkWriter, schema: Node, tags: Tags) -> None:
        super().__init__(writer, schema)
        self._tags = tags

    def arguments(self) -> str:
        return self._root_members(self._member, "")

    def _member(self, key: str | None, node: Any) -> str:
        writer, tags = self._writer, self._tags
        branches = self._branches.of(node)
        strings = [raw_string(branch) for branch in branches if branch.type == "string"]
        constants = [_constants(branch) for branch in branches if branch.type in ("boolean", "null")]
        padding = lark.literal(tags.padding) if tags.padding else ""
        values = [
            (False, f"{self._json(branch)} {padding} {writer.marker(tags.tail)}")
            for branch in branches
            if branch.type in ("number", "object", "array")
        ]
        # Words that may begin alike have to be one terminal, unless the head has told them apart.
        groups = (
            [(True, strings), (False, constants)]
            if "$is_string" in tags.head
            else [(True, strings + constants)]
        )
        for is_string, texts in groups:
            if texts:
                text = " | ".join(f"({text})" for text in texts)
                values.append((is_string, writer.text_through(text, tags.tail, tags.padding)))
        before, _, after = tags.head.partition("$key")
        name = lark.regex(_BARE_KEY) if key is None else lark.literal(key)
        options = (
            f"{writer.marker(after.replace('$is_string', json.dumps(is_string)))} {padding} {value}"
            for is_string, value in values
        )
        return writer.rule(f"{writer.marker(before)} {name} {writer.either(options)}")


class _LiteralWriter(_Writer):
    def __init__(self, writer: LarkWriter, schema: Node, literals: Literals) -> None:
        super().__init__(writer, schema)
        self._literals = literals
        self._comma = writer.marker(literals.comma)

    def arguments(self) -> str:
        opening, closing = map(lark.literal, self._literals.brackets)
        return f"{opening} {self._root_members(self._member, self._comma)} {closing}"

    def _member(self, key: str | None, node: Any) -> str:
        if key is None:
            name = lark.regex(_BARE_KEY)
        else:
            name = lark.literal(key if re.fullmatch(_BARE_KEY, key) else json.dumps(key, ensure_ascii=False))
        return f"{name} {lark.literal(self._literals.assignment)} {self._value(node)}"

    def _value(self, node: Any) -> str:
        key = (self, id(node)) if isinstance(node, dict) else node
        return self._writer.recursive_rule(
            key, lambda: " | ".join(self._branch(branch) for branch in self._branches.of(node))
        )

    def _branch(self, branch: Branch) -> str:
        """Python's containers are written as JSON. So is whatever the notation has no rule for here."""
        writer, quote = self._writer, self._literals.quote
        if branch.type in ("boolean", "null"):
            return _constants(branch)
        if branch.type == "string" and quote:
            return f"{writer.marker(quote)} {writer.text_through(raw_string(branch), quote)}"
        if branch.type == "string":
            return self._python_string(branch)
        if quote and _is_plain_object(branch):
            return f'"{{" {self._members(branch, self._member, self._comma)} "}}"'
        if quote and branch.type == "array" and branch.keywords <= _ARRAY_KEYWORDS and len(branch.parts) < 2:
            return self._array(branch.parts[0] if branch.parts else {})
        return self._json(branch)

    def _python_string(self, branch: Branch) -> str:
        if branch.keywords <= {"type"}:
            return lark.regex(_PYTHON_STRING)
        needs_no_escape = lark.regex(r"[^'\\\n]*")
        in_single_quotes = self._writer.terminal(f'"\'" (({raw_string(branch)}) & {needs_no_escape}) "\'"')
        return f"{self._json(branch)} | {in_single_quotes}"

    def _array(self, node: Node) -> str:
        items, fewest, most = node.get("items", True), node.get("minItems", 0), node.get("maxItems")
        if most == 0 or not self._branches.of(items):
            return '"[" "]"'
        item = self._value(items)
        more = f"({self._comma} {item}){{{max(fewest - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" ({item} {"" if most == 1 else more}){"" if fewest else "?"} "]"'


def _constants(branch: Branch) -> str:
    """As JSON spells them, and as Python does."""
    words = [spell(value) for value in branch.values or () for spell in (json.dumps, str)]
    return " | ".join(map(lark.literal, words))


def _is_plain_object(branch: Branch) -> bool:
    shapes = [part for part in branch.parts if part.keys() & {"properties", "additionalProperties"}]
    return branch.type == "object" and branch.keywords <= _OBJECT_KEYWORDS and len(shapes) < 2


def _with_sorted_properties(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_with_sorted_properties, node))
    if not isinstance(node, dict):
        return node
    made = {key: _with_sorted_properties(value) for key, value in node.items()}
    if isinstance(made.get("properties"), dict):
        made["properties"] = dict(sorted(made["properties"].items(), key=lambda item: item[0].lower()))
    return made
