"""A caller's JSON Schema: its bounds, its draft, and the final check of a reply against it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from referencing.exceptions import Unresolvable

from ....contract.errors import Code, Refusal, shown
from .. import lark
from . import patterns

MAX_SCHEMA_BYTES = 512 << 10
MAX_SCHEMA_DEPTH = 64

Draft = Any  # one of jsonschema's validator classes, which share no usable type

# A schema that names no draft, or breaks the one it names, is read by the first of these that accepts it.
_USUAL_DRAFTS = (Draft202012Validator, Draft7Validator, Draft4Validator)


class Schema:
    """`path` arguments are JSON pointers into the caller's schema, such as `#/properties/age`."""

    def __init__(self, body: Any, draft: Draft, param: str) -> None:
        self.body = body
        self.draft = draft
        self.param = param

    @classmethod
    def checked(cls, text: str, param: str) -> "Schema":
        body = json.loads(text)
        named = body.pop("$schema", None) if isinstance(body, dict) else None
        draft = (
            jsonschema.validators.validator_for({"$schema": named}, default=Draft202012Validator)
            if isinstance(named, str)
            else Draft202012Validator
        )
        if draft is jsonschema.Draft3Validator:
            raise invalid_schema(param, "#/$schema", "draft 3 is not supported; use draft 4 or later")
        _forget_inner_drafts(body)
        refusals = []
        for candidate in dict.fromkeys((draft, *_USUAL_DRAFTS)):
            schema = cls(body, candidate, param)
            try:
                schema.check_part(body, "#")
            except Refusal as refusal:
                refusals.append(refusal)
            else:
                return schema
        raise refusals[0]

    @classmethod
    def restored(cls, saved: str, param: str) -> "Schema":
        dialect, body = json.loads(saved)
        return cls(body, jsonschema.validators.validator_for({"$schema": dialect}), param)

    def saved(self) -> str:
        return json.dumps([self.dialect, self.body])

    @property
    def dialect(self) -> str:
        return str(self.draft.META_SCHEMA["$schema"])

    def check_part(self, part: Any, path: str) -> None:
        if error := best_match(self.draft(self.draft.META_SCHEMA).iter_errors(part)):
            raise invalid_schema(self.param, pointer(path, *error.absolute_path), _brief(error))

    def violation(self, text: str) -> str | None:
        """Why `text` is not a JSON instance of this schema, if it is not."""
        try:
            instance = json.loads(text, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({error})"
        # An empty registry, unlike the default one, fetches nothing.
        validator = _EXTENDED[self.draft](self.body, registry=referencing.Registry())
        try:
            found = best_match(validator.iter_errors(instance))
        except (RecursionError, Unresolvable) as error:
            return f"the schema's references cannot be followed to an end ({type(error).__name__})"
        except re.error:
            return "unevaluatedProperties cannot be checked against patternProperties in another subschema"
        return None if found is None else f"at {pointer('#', *found.absolute_path)}, {_brief(found)}"

    def knows(self, keyword: str) -> bool:
        return keyword in _EXTENDED[self.draft].VALIDATORS


def schema_text(given: Any, param: str) -> str:
    """The schema, which may have come as a string of JSON, as JSON text within the bounds."""
    try:
        body = json.loads(given) if isinstance(given, str) else given
        text = json.dumps(body, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        num_bytes = len(text.encode())
    except (ValueError, RecursionError) as error:
        raise invalid_schema(param, "#", f"it is not valid JSON ({error})") from None
    if num_bytes > MAX_SCHEMA_BYTES:
        reason = f"it has {num_bytes} bytes and the limit is {MAX_SCHEMA_BYTES}; send a smaller one"
        raise invalid_schema(param, "#", reason)
    for _, path in containers(body):
        if path.count("/") >= MAX_SCHEMA_DEPTH:
            reason = f"it nests more than {MAX_SCHEMA_DEPTH} levels deep; move parts into $defs"
            raise invalid_schema(param, path, reason)
    return text


def containers(body: Any) -> Iterator[tuple[Any, str]]:
    """Every object and array in a JSON value, with its path."""
    pending = [(body, "#")] if isinstance(body, dict | list) else []
    while pending:
        container, path = pending.pop()
        yield container, path
        members = container.items() if isinstance(container, dict) else enumerate(container)
        pending += [(value, pointer(path, key)) for key, value in members if isinstance(value, dict | list)]


def pointer(path: str, *steps: str | int) -> str:
    return "/".join((path, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)))


def invalid_schema(param: str, path: str, reason: str) -> Refusal:
    return Refusal(Code.INVALID_SCHEMA, f"{param} cannot be used. At {path[:500]}: {reason}.", param)


def _forget_inner_drafts(body: Any) -> None:
    """At each `$schema` jsonschema would switch to a validator without our keywords."""
    for part, path in containers(body):
        is_data = not {"const", "enum"}.isdisjoint(path.split("/"))
        if isinstance(part, dict) and isinstance(part.get("$schema"), str) and not is_data:
            del part["$schema"]


def _brief(error: ValidationError) -> str:
    return error.message.replace(repr(error.instance), shown(error.instance), 1)[:300]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterable[ValidationError]:
    if isinstance(instance, str) and not patterns.is_found(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, by_pattern: Any, instance: Any, schema: Any
) -> Iterable[ValidationError]:
    for pattern, subschema in by_pattern.items() if isinstance(instance, dict) else ():
        for name, value in instance.items():
            if patterns.is_found(pattern, name):
                yield from validator.descend(value, subschema, path=name, schema_path=pattern)


def _of_other_properties(check: Callable[..., Iterable[ValidationError]]) -> Callable[..., Any]:
    """jsonschema would match `patternProperties` with Python's `re`, so it is given the names that match."""

    def checked(validator: Any, value: Any, instance: Any, schema: Any) -> Iterable[ValidationError]:
        if isinstance(instance, dict) and (by_pattern := schema.get("patternProperties")):
            matched = {
                name: True for name in instance if any(patterns.is_found(each, name) for each in by_pattern)
            }
            schema = {**schema, "properties": matched | schema.get("properties", {})}
            del schema["patternProperties"]
        return check(validator, value, instance, schema)

    return checked


def _format(validator: Any, name: str, instance: Any, schema: Any) -> Iterable[ValidationError]:
    if isinstance(instance, str) and name in patterns.FORMATS:
        is_real = all(patterns.is_found(each, instance) for each in patterns.FORMAT_PATTERNS.get(name, ()))
        if not (is_real and lark.has_format(name, instance)):
            yield ValidationError(f"{instance!r} is not a valid {name}")


def _multiple_of(validator: Any, step: float, instance: Any, schema: Any) -> Iterable[ValidationError]:
    # In decimal, as the text was written: in binary floats 0.07 is no multiple of 0.01.
    if validator.is_type(instance, "number") and (
        abs(instance) == float("inf") or Fraction(str(instance)) % Fraction(str(step))
    ):
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


_KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "format": _format,
    "multipleOf": _multiple_of,
    # These are enforced even if the schema names a draft that lacks them.
    "const": Draft7Validator.VALIDATORS["const"],
    "dependencies": Draft7Validator.VALIDATORS["dependencies"],
}


def _extended(draft: Draft) -> Draft:
    names = {"additionalProperties", "unevaluatedProperties"} & draft.VALIDATORS.keys()
    others = {name: _of_other_properties(draft.VALIDATORS[name]) for name in names}
    return jsonschema.validators.extend(draft, _KEYWORDS | others)  # type: ignore[no-untyped-call]


_EXTENDED: dict[Draft, Draft] = {
    draft: _extended(draft)
    for draft in (*_USUAL_DRAFTS, jsonschema.Draft6Validator, jsonschema.Draft201909Validator)
}
