"""Recognises a `oneOf` whose branches a tag tells apart. llguidance misses those that are recursive."""

from typing import Any


def find_tag(branches: list[Any], declared: Any) -> str | None:
    """A property that no two branches give the same value, and that all require or `discriminator` names."""
    if not all(isinstance(branch, dict) and branch.get("type") == "object" for branch in branches):
        return None
    named = declared.get("propertyName") if isinstance(declared, dict) else None
    for name in branches[0].get("properties", {}):
        if name != named and not all(name in branch.get("required", ()) for branch in branches):
            continue
        tags = [_tag_values(branch.get("properties", {}).get(name)) for branch in branches]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            return str(name)
    return None


def _tag_values(schema: Any) -> set[str | int]:
    if not isinstance(schema, dict) or "$ref" in schema:
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return set(values) if all(isinstance(value, str | int) for value in values) else set()
