"""Takes a schema apart by JSON type, for formats that write each type in its own way."""

from typing import Any, NamedTuple
from urllib.parse import unquote

Node = dict[str, Any]

_TYPES = ("string", "number", "boolean", "null", "object", "array")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_MAX_BRANCHES = 512


class Branch(NamedTuple):
    """The values of one type that satisfy all of `parts`. Integers count as numbers."""

    type: str
    parts: tuple[Node, ...] = ()

    def all_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def keywords(self) -> set[str]:
        return {keyword for part in self.parts for keyword in part}

    @property
    def values(self) -> list[Any] | None:
        """All of them, if they can be listed."""
        lists = self.all_of("enum") + [[value] for value in self.all_of("const")]
        if self.type in _CONSTANTS:
            lists.append(_CONSTANTS[self.type])
        if not lists:
            return None
        typed = [value for value in lists[0] if type_of(value) == self.type]
        return [value for value in typed if all(value in other for other in lists[1:])]


class Branches:
    """The branches of each subschema of `root`."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._found: dict[int, list[Branch]] = {}

    def of(self, node: Any) -> list[Branch]:
        if not isinstance(node, dict):
            return [] if node is False else [Branch(kind) for kind in _TYPES]
        if id(node) not in self._found:
            self._found[id(node)] = []  # a reference that leads straight back adds nothing
            self._found[id(node)] = self._split(node)
        return self._found[id(node)]

    def _split(self, node: Node) -> list[Branch]:
        stated = node.get("type", _TYPES)
        types = {
            kind.replace("integer", "number") for kind in ([stated] if isinstance(stated, str) else stated)
        }
        own = {keyword: value for keyword, value in node.items() if keyword not in (*_COMBINATORS, "$defs")}
        found = [Branch(kind, (own,) if own else ()) for kind in _TYPES if kind in types]
        unions = [[part] for part in node.get("allOf", ())]
        unions += [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
        unions += [[self._target(node["$ref"])]] if "$ref" in node else []
        for union in unions:
            options = [branch for option in union for branch in self.of(option)]
            found = [
                Branch(first.type, first.parts + second.parts)
                for first in found
                for second in options
                if first.type == second.type
            ][:_MAX_BRANCHES]
        return [branch for branch in found if branch.values != []]

    def _target(self, reference: str) -> Any:
        """A reference that is not a plain pointer is taken to allow anything."""
        start, *steps = reference.split("/")
        node: Any = self.root if start == "#" else True
        for step in steps:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node.get(key, True) if isinstance(node, dict) else True
        return node


def argument_types(schema: Node) -> dict[str, frozenset[str]]:
    """The types that each listed argument may have."""
    branches = Branches(schema)
    types: dict[str, frozenset[str]] = {}
    for branch in branches.of(schema):
        for properties in branch.all_of("properties"):
            for key, node in properties.items():
                types[key] = types.get(key, frozenset()).union(found.type for found in branches.of(node))
    return types


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
    return kinds.get(type(value), "number")
