"""Rewrites a schema of any draft into the part of draft 2020-12 that llguidance compiles.

What has no such form is left out and noted as a gap, for the final check to catch. What llguidance manages
only in some cases is noted as doubtful, and is left out too if its path is among the `relaxed`.
"""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

import referencing
import referencing.jsonschema
from referencing.exceptions import Unresolvable

from ....contract.errors import shown
from . import patterns
from .schema import Schema, containers, invalid_schema, pointer
from .unions import find_tag

Node = dict[str, Any]

_MAX_DEPENDENCIES = 4  # each one doubles the grammar of its object
_COPIED = {"type", "enum", "const", "required"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
_REFS_HIDE_SIBLINGS = ("draft-04", "draft-06", "draft-07")
# Some releases of pydantic describe a Decimal as a number or a string with this lookahead.
_DECIMAL_AS_STRING = "^(?!^[-+.]*$)"


class Lowered(NamedTuple):
    root: Node
    gaps: list[str]
    loose_patterns: list[str]  # the gaps that a reply would often fall through
    doubtful: list[str]


class _Subschema(NamedTuple):
    """A subschema of the caller's, and the node that is being made of it."""

    given: Node
    path: str
    resolver: Any
    made: Node


def lower(schema: Schema, relaxed: Set[str], *, closes_objects: bool) -> Lowered:
    return _Lowering(schema, relaxed, closes_objects).run()


class _Lowering:
    def __init__(self, schema: Schema, relaxed: Set[str], closes_objects: bool) -> None:
        self._schema = schema
        self._relaxed = relaxed
        self._closes_objects = closes_objects
        self._specification = referencing.jsonschema.specification_with(schema.dialect)
        self._paths = {id(container): path for container, path in containers(schema.body)}
        self._names: dict[int, str] = {}
        self._targets: list[Any] = []
        self._result = Lowered({}, [], [], [])

    def run(self) -> Lowered:
        resource = self._specification.create_resource(self._schema.body)
        registry: referencing.Registry[Any] = referencing.Registry()
        root = self._node(self._schema.body, "#", registry.resolver_with_root(resource), is_entered=True)
        definitions = {}
        for target in self._targets:  # grows as definitions refer to others
            body = target.contents
            node = self._node(body, self._paths[id(body)], target.resolver, is_entered=True)
            definitions[self._names[id(body)]] = node
        self._result.root.update(root if isinstance(root, dict) else {"allOf": [root]})
        if definitions:
            self._result.root["$defs"] = definitions
        return self._result

    def _node(self, given: Any, path: str, resolver: Any, *, is_entered: bool = False) -> Node | bool:
        if isinstance(given, bool):
            return given
        if "$ref" in given and any(draft in self._schema.dialect for draft in _REFS_HIDE_SIBLINGS):
            given = {"$ref": given["$ref"]}
        if not is_entered:
            resolver = resolver.in_subresource(self._specification.create_resource(given))
        subschema = _Subschema(given, path, resolver, {})
        # In the caller's order, which decides the order of properties in the reply.
        for keyword in given:
            if self._schema.knows(keyword):
                _RULES.get(keyword, _Lowering._unenforced)(self, subschema, keyword)
        made = subschema.made
        if self._closes_objects and "properties" in made:
            made.setdefault("additionalProperties", False)
        if "allOf" in made and "allOf" not in given:
            made["allOf"] = made.pop("allOf")  # our own conditions go last, to leave that order alone
        return self._without_intersection(made, path)

    def _child(self, subschema: _Subschema, *steps: str | int) -> Node | bool:
        return self._node(_part(subschema.given, steps), pointer(subschema.path, *steps), subschema.resolver)

    def _keeps(self, path: str) -> bool:
        self._result.doubtful.append(path)
        return path not in self._relaxed

    def _without_intersection(self, made: Node, path: str) -> Node | bool:
        """llguidance cannot intersect a schema with one that refers back to it."""
        keyword = next((name for name in ("$ref", "anyOf", "oneOf", "allOf") if name in made), None)
        is_intersection = len(made) > 1 or len(made.get("allOf", ())) > 1
        if keyword is None or not is_intersection or self._keeps(path):
            return made
        return {keyword: made[keyword][:1] if keyword == "allOf" else made[keyword]}

    def _copied(self, subschema: _Subschema, keyword: str) -> None:
        subschema.made[keyword] = subschema.given[keyword]

    def _count(self, subschema: _Subschema, keyword: str) -> None:
        if self._keeps(pointer(subschema.path, keyword)):
            subschema.made[keyword] = int(subschema.given[keyword])

    def _bound(self, subschema: _Subschema, keyword: str) -> None:
        # In draft 4 the exclusive keywords are flags beside the inclusive ones.
        is_exclusive = keyword in _BOUNDS and subschema.given.get(_BOUNDS[keyword]) is True
        if self._keeps(pointer(subschema.path, keyword)):
            subschema.made[_BOUNDS[keyword] if is_exclusive else keyword] = subschema.given[keyword]

    def _format(self, subschema: _Subschema, keyword: str) -> None:
        name = subschema.given[keyword]
        if name in patterns.FORMATS and self._keeps(pointer(subschema.path, keyword)):
            subschema.made[keyword] = name
            for pattern in patterns.FORMAT_PATTERNS.get(name, ()):
                _also(subschema, "pattern", pattern)

    def _pattern(self, subschema: _Subschema, keyword: str) -> None:
        pattern, path = subschema.given[keyword], pointer(subschema.path, keyword)
        if (spelling := patterns.enforceable(pattern)) is not None:
            if self._keeps(path):
                _also(subschema, keyword, spelling)
        elif not patterns.is_valid(pattern):
            raise invalid_schema(self._schema.param, path, f"{shown(pattern)} is not a regular expression")
        else:
            self._result.gaps.append(path)
            if subschema.given.get("format") not in patterns.FORMATS:
                self._result.loose_patterns.append(path)
                if (guide := patterns.without_assertions(pattern)) and self._keeps(path):
                    _also(subschema, keyword, guide)

    def _ref(self, subschema: _Subschema, keyword: str) -> None:
        target = self._lookup(subschema)
        if isinstance(target.contents, bool):
            _also(subschema, "allOf", [target.contents])
            return
        if id(target.contents) not in self._names:
            self._names[id(target.contents)] = f"d{len(self._names)}"
            self._targets.append(target)
        subschema.made[keyword] = f"#/$defs/{self._names[id(target.contents)]}"

    def _lookup(self, subschema: _Subschema) -> Any:
        reference, path = subschema.given["$ref"], pointer(subschema.path, "$ref")
        try:
            target = subschema.resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError, AttributeError):
            reason = f"{shown(reference)} is not in this schema, and nothing is fetched; copy it into $defs"
            raise invalid_schema(self._schema.param, path, reason) from None
        if not isinstance(target.contents, dict | bool):
            raise invalid_schema(self._schema.param, path, f"{shown(reference)} is not a schema")
        target_path = self._paths.get(id(target.contents), "#")
        is_checked = target_path == "#" or target_path.rpartition("/")[0] == "#/definitions"
        # A reference may point to a part of the schema that the metaschema did not validate.
        if not is_checked and id(target.contents) not in self._names:
            self._schema.check_part(target.contents, target_path)
        return target

    def _branches(self, subschema: _Subschema, keyword: str) -> None:
        given = subschema.given[keyword]
        has_number = keyword == "anyOf" and any(_has(branch, "type", "number") for branch in given)
        branches = [
            self._child(subschema, keyword, index)
            for index, branch in enumerate(given)
            if not (has_number and _has(branch, "pattern", _DECIMAL_AS_STRING))
        ]
        _also(subschema, keyword, branches)

    def _one_of(self, subschema: _Subschema, keyword: str) -> None:
        indices = range(len(subschema.given[keyword]))
        branches = [self._child(subschema, keyword, index) for index in indices]
        targets = [self._followed(subschema, keyword, index) for index in indices]
        if (tag := find_tag(targets, subschema.given.get("discriminator"))) is None:
            _also(subschema, keyword if self._keeps(pointer(subschema.path, keyword)) else "anyOf", branches)
            return
        _also(subschema, "anyOf", branches)
        # pydantic leaves a tag that has a default out of `required`, yet cannot parse without it.
        if not all(tag in target.get("required", ()) for target in targets):
            _also(subschema, "allOf", [{"required": [tag]}])

    def _followed(self, subschema: _Subschema, *steps: str | int) -> Any:
        """A subschema, or what it refers to. None if it is more than a plain reference."""
        given = _part(subschema.given, steps)
        if not isinstance(given, dict) or "$ref" not in given:
            return given
        if len(given) > 1:
            return None
        target = self._lookup(subschema._replace(given=given, path=pointer(subschema.path, *steps))).contents
        return None if isinstance(target, dict) and "$ref" in target else target

    def _items(self, subschema: _Subschema, keyword: str) -> None:
        given = subschema.given[keyword]
        if isinstance(given, list):
            subschema.made["prefixItems"] = [
                self._child(subschema, keyword, index) for index in range(len(given))
            ]
        elif keyword != "additionalItems" or isinstance(subschema.given.get("items"), list):
            subschema.made["items"] = self._child(subschema, keyword)

    def _unique_items(self, subschema: _Subschema, keyword: str) -> None:
        if subschema.given[keyword] and subschema.given.get("maxItems", 2) > 1:
            self._unenforced(subschema, keyword)

    def _properties(self, subschema: _Subschema, keyword: str) -> None:
        subschema.made[keyword] = {
            name: self._child(subschema, keyword, name) for name in subschema.given[keyword]
        }

    def _other_properties(self, subschema: _Subschema, keyword: str) -> None:
        """`patternProperties` and `additionalProperties` together, as one decides what the other covers."""
        by_pattern = subschema.given.get("patternProperties", {})
        has_rest = "additionalProperties" in subschema.given
        if keyword == "patternProperties" and has_rest:
            return
        rest = self._child(subschema, "additionalProperties") if has_rest else True
        path = pointer(subschema.path, "patternProperties")
        for pattern in by_pattern:
            if not patterns.is_valid(pattern):
                raise invalid_schema(
                    self._schema.param, path, f"{shown(pattern)} is not a regular expression"
                )
        values = {pattern: self._child(subschema, "patternProperties", pattern) for pattern in by_pattern}
        if values and self._keeps(path):
            spelled = {patterns.enforceable(pattern) or pattern: value for pattern, value in values.items()}
            subschema.made["patternProperties"] = spelled
        elif values and rest is not True:
            rest = {"anyOf": [*values.values(), rest]}
        if has_rest:
            subschema.made.setdefault("additionalProperties", rest)

    def _property_names(self, subschema: _Subschema, keyword: str) -> None:
        names = self._followed(subschema, keyword)
        if not isinstance(names, dict):
            return None if names else self._unenforced(subschema, keyword)
        rules = {name: rule for name, rule in names.items() if self._schema.knows(name)}
        if rules.get("type") == "string":
            del rules["type"]
        if rules.keys() == {"enum"}:
            only: Node = {"properties": {name: True for name in rules["enum"] if isinstance(name, str)}}
        elif rules.keys() == {"pattern"} and (spelling := patterns.enforceable(rules["pattern"])):
            only = {"patternProperties": {spelling: True}}
        else:
            return self._unenforced(subschema, keyword) if rules else None
        if self._keeps(pointer(subschema.path, keyword)):
            _also(subschema, "allOf", [{**only, "additionalProperties": False}])
        return None

    def _dependencies(self, subschema: _Subschema, keyword: str) -> None:
        """Either the property is absent, or what it asks for holds."""
        conditions = []
        for name, needs in subschema.given[keyword].items():
            consequence = (
                {"required": needs} if isinstance(needs, list) else self._child(subschema, keyword, name)
            )
            conditions.append({"anyOf": [{"properties": {name: False}}, consequence]})
        if len(conditions) > _MAX_DEPENDENCIES:
            self._result.gaps.append(pointer(subschema.path, keyword))
        elif conditions and self._keeps(pointer(subschema.path, keyword)):
            _also(subschema, "allOf", conditions)

    def _unevaluated_properties(self, subschema: _Subschema, keyword: str) -> None:
        if "additionalProperties" in subschema.given or subschema.given[keyword] is True:
            return
        if subschema.given.keys() & {*_IN_PLACE, "patternProperties"}:
            self._unenforced(subschema, keyword)
        else:
            subschema.made["additionalProperties"] = self._child(subschema, keyword)

    def _not(self, subschema: _Subschema, keyword: str) -> None:
        if subschema.given[keyword] in ({}, True):
            _also(subschema, "allOf", [False])
        else:
            self._unenforced(subschema, keyword)

    def _unenforced(self, subschema: _Subschema, keyword: str) -> None:
        self._result.gaps.append(pointer(subschema.path, keyword))
        num_loose = len(self._result.loose_patterns)
        # Lowered only so that a bad reference or pattern in them is refused now, not after the reply.
        for part in ("if", "then", "else") if keyword == "if" else (keyword,):
            if isinstance(subschema.given.get(part), dict):
                self._child(subschema, part)
        del self._result.loose_patterns[num_loose:]


def _also(subschema: _Subschema, keyword: str, value: Any) -> None:
    """Adds a condition, whether or not the node has one with that keyword already."""
    if keyword not in subschema.made:
        subschema.made[keyword] = value
    else:
        subschema.made.setdefault("allOf", []).extend(value if keyword == "allOf" else [{keyword: value}])


def _part(given: Any, steps: tuple[str | int, ...]) -> Any:
    for step in steps:
        given = given[step]
    return given


def _has(branch: Any, keyword: str, start: str) -> bool:
    return isinstance(branch, dict) and str(branch.get(keyword)).startswith(start)


_RULES: dict[str, Callable[[_Lowering, _Subschema, str], None]] = {
    **dict.fromkeys(_COPIED, _Lowering._copied),
    **dict.fromkeys(_COUNTS, _Lowering._count),
    **dict.fromkeys((*_BOUNDS, *_BOUNDS.values(), "multipleOf"), _Lowering._bound),
    **dict.fromkeys(("allOf", "anyOf"), _Lowering._branches),
    **dict.fromkeys(("items", "prefixItems", "additionalItems"), _Lowering._items),
    **dict.fromkeys(("patternProperties", "additionalProperties"), _Lowering._other_properties),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _Lowering._dependencies),
    "$ref": _Lowering._ref,
    "format": _Lowering._format,
    "not": _Lowering._not,
    "oneOf": _Lowering._one_of,
    "pattern": _Lowering._pattern,
    "properties": _Lowering._properties,
    "propertyNames": _Lowering._property_names,
    "unevaluatedProperties": _Lowering._unevaluated_properties,
    "uniqueItems": _Lowering._unique_items,
}
