"""Decides how much of a schema the grammar enforces: all of it under `strict`, else as much as compiles."""

from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

from .. import lark
from .lowering import Lowered, Node, lower
from .schema import Schema, invalid_schema

_MAX_TRIAL_COMPILES = 32


class SchemaOptions(NamedTuple):
    is_strict: bool = False
    closes_objects: bool = False  # an object that lists properties gets no others
    needs_patterns: bool = False  # refuse a pattern that cannot be enforced, which a reply would rarely match


class EnforcedSchema(NamedTuple):
    saved_schema: str  # for the final check
    lowered: Node


def enforce(text: str, param: str, options: SchemaOptions) -> EnforcedSchema:
    schema = Schema.checked(text, param)

    def attempt(relaxed: Set[str]) -> Lowered:
        return lower(schema, relaxed, closes_objects=options.closes_objects)

    def error_with(relaxed: Set[str]) -> str | None:
        return _compile_error(attempt(relaxed).root)

    lowered = attempt(set())
    _refuse_gaps(lowered, param, options)
    # Only a strict schema needs the proof that a oneOf's branches exclude each other.
    relaxed = {path for path in lowered.doubtful if path.endswith("/oneOf") and not options.is_strict}
    root = attempt(relaxed).root if relaxed else lowered.root
    if (error := _compile_error(root)) is None:
        return EnforcedSchema(schema.saved(), root)

    suspects = [path for path in dict.fromkeys(lowered.doubtful) if path not in relaxed]
    if error.startswith("Unsatisfiable") or error_with(relaxed.union(suspects)):
        raise invalid_schema(param, "#", f"no grammar can be made of it ({error})")
    culprits = _culprits(suspects, lambda dropped: error_with(relaxed | dropped) is None)
    if options.is_strict:
        path = next(culprits)
        raise invalid_schema(param, path, _cannot_enforce(path))
    return EnforcedSchema(schema.saved(), attempt(relaxed.union(culprits)).root)


def _refuse_gaps(lowered: Lowered, param: str, options: SchemaOptions) -> None:
    if lowered.loose_patterns and (options.needs_patterns or options.is_strict):
        reason = (
            "this pattern cannot be enforced token by token; "
            "write it without lookahead, lookbehind, word boundaries and backreferences"
        )
        raise invalid_schema(param, lowered.loose_patterns[0], reason)
    if lowered.gaps and options.is_strict:
        raise invalid_schema(param, lowered.gaps[0], _cannot_enforce(lowered.gaps[0]))


def _cannot_enforce(path: str) -> str:
    what = "a oneOf whose branches may overlap" if path.endswith("/oneOf") else "this"
    return (
        f"{what} cannot be enforced token by token; "
        "remove it, or drop strict to have it checked once the reply is complete"
    )


def _compile_error(root: dict[str, Any]) -> str | None:
    return lark.compile_error(lark.json_grammar(root))


def _culprits(suspects: list[str], compiles_without: Callable[[set[str]], bool]) -> Iterator[str]:
    """Starts with all suspects left out, puts back by halves those that compile, and yields the rest."""
    dropped = set(suspects)
    groups = [suspects]
    for _ in range(_MAX_TRIAL_COMPILES):
        if not groups:
            break
        group = groups.pop()
        if compiles_without(dropped.difference(group)):
            dropped.difference_update(group)
        elif len(group) == 1:
            yield group[0]
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    for group in groups:
        yield from group
