"""Patterns are ECMAScript's, in the grammar and in the final check alike."""

import json

import pytest
import regress

from selfright.contract.errors import Refusal
from selfright.guards.structure.schemas.schema import Schema
from support.structure import rig, schema_format

TEXTS = [*"aA_7-.,]^ é٣😀\n\r\x08\x85\xa0\u2028\ufeff", "", "a\n", "a{,2}", "a<", "ab"]


def verdicts(schema, value):
    """The grammar's and the final check's."""
    text = json.dumps(value, ensure_ascii=False)
    structure = rig().plan(response_format=schema_format(schema, strict=True))
    return rig().allows(structure, text), Schema.checked(json.dumps(schema), "").violation(text) is None


@pytest.mark.parametrize(
    ("pattern", "flags"),
    [
        *((rf"^{form % letter}$", "u") for letter in "wWdDsS" for form in (r"\%s", r"[^\%s7]")),
        *(
            (each, "u")
            for each in (r"^.$", r"^a$", r"^[^]$", r"^\p{L}$", r"^\ud83d\ude00$", r"^\cJ$", r"^[\b]$")
        ),
        *(
            (each, "")
            for each in (r"^[\w-.]$", r"^[+--]$", r"^[a&&^]$", r"^\a\<$", r"a{,2}", r"^]$", r"^\_$")
        ),
    ],
)
def test_both_agree_with_ecmascript(pattern, flags):
    for text in TEXTS:
        matches = regress.Regex(pattern, flags).find(text) is not None
        assert verdicts({"type": "string", "pattern": pattern}, text) == (matches, matches), ascii(text)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"(?i)^a$", "A", "b"), (r"\A(?P<x>a)\Z", "a", "ab"), (r"^\p{Greek}\-$", "λ-", "a-")],
)
def test_common_borrowings_from_other_dialects(pattern, good, bad):
    schema = {"type": "string", "pattern": pattern}
    assert (verdicts(schema, good), verdicts(schema, bad)) == ((True, True), (False, False))


@pytest.mark.parametrize("rest", ["additionalProperties", "propertyNames"])
@pytest.mark.parametrize("pattern", [r"^\W$", r"^\p{Ll}$"])
def test_patterns_of_names(rest, pattern):
    schema = {"type": "object", "patternProperties": {pattern: {"type": "integer"}}, rest: False}
    if rest == "propertyNames":
        schema = {"type": "object", rest: {"pattern": pattern}}
    assert (verdicts(schema, {"é": 1}), verdicts(schema, {"A": 1})) == ((True, True), (False, False))


def test_a_tool_follows_what_it_can_of_a_pattern_with_lookaround():
    parameters = {
        "properties": {"id": {"type": "string", "pattern": r"^(?!_(_))[\p{L}_]+$"}},
        "required": ["id"],
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    structure = rig("mistral").plan(tools=tools, tool_choice="required")
    good, digit, reserved = (f'{{"name": "f", "arguments": {{"id": "{each}"}}}}' for each in ("é", "1", "__"))
    assert [rig("mistral").allows(structure, text) for text in (good, digit)] == [True, False]
    assert rig("mistral").verified(structure, good).calls
    with pytest.raises(Refusal, match="does not match"):
        rig("mistral").verified(structure, reserved)


@pytest.mark.parametrize(
    ("name", "longest", "too_long"),
    [
        ("hostname", ("a" * 62 + ".") * 4 + "a", ("a" * 62 + ".") * 4 + "aa"),
        ("hostname", "a" * 63, "a" * 64),
        ("email", "a" * 64 + "@b.c", "a" * 65 + "@b.c"),
        ("email", "a@" + "b" * 63 + ".c", "a@" + "b" * 64 + ".c"),
        ("email", "a@" + ("b" * 61 + ".") * 4 + "cccc", "a@" + ("b" * 61 + ".") * 4 + "ccccc"),
    ],
    ids=range(5),
)
def test_a_format_bounds_its_length(name, longest, too_long):
    schema = {"type": "string", "format": name, "maxLength": 999}
    assert (verdicts(schema, longest), verdicts(schema, too_long)) == ((True, True), (False, False))
