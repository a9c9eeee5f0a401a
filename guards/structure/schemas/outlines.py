"""Gives Outlines only the constraints that it enforces exactly and compiles quickly.

It works out every state's tokens in advance, which makes a step free but a large automaton slow to build.
It also skips keywords that it does not know. What would suffer from either goes to llguidance.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from outlines_core.json_schema import build_regex_from_schema  # type: ignore[import-untyped]

from ....contract.grammar_backends import Backends
from .lowering import Node
from .patterns import FORMAT_PATTERNS

# Pairs of state and token, at about 80 ns each: half a second, or two if the request asked for Outlines.
_MAX_TRIALS = 6_000_000
_MAX_TRIALS_BY_NAME = 25_000_000
_MAX_MOVES = 3_000_000
_MAX_REGEX_LENGTH = 8000
_MAX_SCHEMA_NODES = 200

_COUNT = re.compile(r"\{(?:\d*,)?(\d{1,9})\d*,?\}")
_COUNT_AFTER_LOOP = re.compile(r"(?:[*+]|\{\d*,\d*\}).*?\{(?:\d*,)?\d\d", re.DOTALL)  # as in .*a.{25}
_UNICODE_CLASS = re.compile(r"\\[wWpP]")
_PLAIN_NAME = re.compile(r"[\w -]+")
_FAITHFUL_KEYWORDS = {
    "null": set(),
    "boolean": set(),
    "integer": set(),
    "number": set(),
    "string": {"enum", "const", "minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}


class OutlinesUnsupported(Exception):
    """Says why Outlines should not serve a constraint."""


def compiled_regex(regex: str, backends: Backends, *, is_asked_for: bool) -> str:
    """The regex as the engine must give it to Outlines, proven to compile."""
    # Without the anchor a match ends at the first alternative that fits, and "yes|yes sir" loses its second.
    anchored = f"(?:{regex_to_lark(regex.removeprefix('^'), 'd')})\\z"
    most_repeats = max(map(int, _COUNT.findall(regex)), default=1)
    if len(regex) > _MAX_REGEX_LENGTH or most_repeats > (4 if _UNICODE_CLASS.search(regex) else 128):
        raise OutlinesUnsupported("its automaton would be too large")
    if not is_asked_for and _COUNT_AFTER_LOOP.search(regex):
        raise OutlinesUnsupported("its automaton may double with each repeat")
    try:
        automaton = backends.automaton(anchored)
        max_trials = _MAX_TRIALS_BY_NAME if is_asked_for else _MAX_TRIALS
        if automaton.num_states * len(automaton.tokens) > max_trials or automaton.num_moves > _MAX_MOVES:
            raise OutlinesUnsupported(f"its automaton, with {automaton.num_states} states, is too large")
        backends.outlines_index(automaton)
    except ValueError as error:
        raise OutlinesUnsupported(str(error)[:200]) from None
    return anchored


def schema_regex(lowered: Node) -> str:
    inlined = _Inliner(lowered.get("$defs", {})).node({k: v for k, v in lowered.items() if k != "$defs"})
    try:
        return str(build_regex_from_schema(json.dumps(inlined), " ?"))
    except ValueError as error:
        raise OutlinesUnsupported(str(error)[:200]) from None


class _Inliner:
    """Spells out references, which Outlines would cut off three deep, and lets only safe keywords through."""

    def __init__(self, definitions: Node) -> None:
        self._definitions = definitions
        self._num_nodes = 0

    def node(self, node: Any) -> Node:
        self._num_nodes += 1
        if self._num_nodes > _MAX_SCHEMA_NODES:
            raise OutlinesUnsupported("the schema is recursive or too large")
        if not isinstance(node, dict) or not node:
            raise OutlinesUnsupported("the schema allows any JSON value somewhere")
        if node.keys() == {"$ref"}:
            return self.node(self._definitions[node["$ref"].rpartition("/")[2]])
        if node.keys() == {"anyOf"}:
            return {"anyOf": [self.node(branch) for branch in node["anyOf"]]}
        if node == {"type": "string", "format": "date", "pattern": FORMAT_PATTERNS["date"][0]}:
            return {"type": "string", "pattern": node["pattern"]}
        return self._typed(node)

    def _typed(self, node: Node) -> Node:
        kind = node.get("type", "string" if node.keys() <= {"enum", "const"} else None)
        if not isinstance(kind, str):
            raise OutlinesUnsupported("a part of the schema has no single type")
        if unknown := node.keys() - _FAITHFUL_KEYWORDS[kind] - {"type"}:
            raise OutlinesUnsupported(f"it does not enforce {min(unknown)}")
        if kind == "array":
            return {**node, "items": self.node(node.get("items"))}
        if kind == "object":
            return self._object(node)
        if node.keys() & {"enum", "const"}:
            values = node.get("enum", [node.get("const")])
            if len(node.keys() - {"type"}) > 1 or not all(isinstance(value, str) for value in values):
                raise OutlinesUnsupported("an enum has other conditions or values that are not strings")
        return node

    def _object(self, node: Node) -> Node:
        properties = node.get("properties", {})
        required = node.get("required", [])
        if not properties or not properties.keys() >= set(required):
            raise OutlinesUnsupported("an object has properties that the schema does not describe")
        if not all(map(_PLAIN_NAME.fullmatch, properties)):
            raise OutlinesUnsupported("a property's name needs escaping")
        inlined = {name: self.node(value) for name, value in properties.items()}
        return {"type": "object", "properties": inlined, "required": required}
