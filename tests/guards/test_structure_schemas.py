import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from openai.lib._parsing import type_to_response_format_param
from pydantic import BaseModel, Field

from selfright.contract.errors import Code, Refusal
from support.structure import rig, schema_format

DRAFT4 = "http://json-schema.org/draft-04/schema#"
DRAFT7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}


def plan(schema, strict=False):
    return rig().plan(response_format=schema_format(schema, strict=strict))


def refusal_of(schema, strict=False):
    with pytest.raises(Refusal) as caught:
        plan(schema, strict)
    assert caught.value.problem.code == Code.INVALID_SCHEMA
    assert caught.value.problem.param == "response_format.json_schema.schema"
    return caught.value.problem.message


def passes_check(structure, text):
    try:
        rig().guard.verify(structure.expectation, text, [])
    except Refusal as refusal:
        return refusal.problem.code != Code.SCHEMA_VIOLATION
    return True


ENFORCED = {
    "draft 4 exclusive flag": ({"$schema": DRAFT4, **INTEGER, "minimum": 1, "exclusiveMinimum": True}, 2, 1),
    "draft 4 unannounced": ({**INTEGER, "maximum": 5, "exclusiveMaximum": True}, 4, 5),
    "tuple": ({"$schema": DRAFT7, "items": [INTEGER], "additionalItems": STRING}, [1, "a"], [1, 2]),
    "prefix items": ({"prefixItems": [INTEGER], "items": False}, [1], [1, 2]),
    "old drafts ignore a reference's siblings": (
        {"$schema": DRAFT7, "items": {"$ref": "#/definitions/n", **STRING}, "definitions": {"n": INTEGER}},
        [1],
        ["a"],
    ),
    "new drafts heed them": ({"$ref": "#/$defs/n", "minimum": 3, "$defs": {"n": INTEGER}}, 3, 2),
    "recursion": ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [[1]]),
    "reference by id": (
        {"$id": "urn:a", "items": {"$ref": "urn:b"}, "$defs": {"n": {"$id": "urn:b", **INTEGER}}},
        [1],
        ["a"],
    ),
    "reference to an odd place": ({"$ref": "#/parts/a~1b", "parts": {"a/b": INTEGER}}, 1, "a"),
    "unknown format": ({**STRING, "format": "textarea"}, "x", 1),
    "unknown keyword": ({**STRING, "nullable": True, "x-guidance": {"lenient": 5}}, "x", None),
    "leap day": ({**STRING, "format": "date"}, "2000-02-29", "1900-02-29"),
    "date and pattern": ({**STRING, "pattern": "^2", "format": "date"}, "2024-12-31", "1999-12-31"),
    "date-time": ({**STRING, "format": "date-time"}, "2024-02-29T10:00:59Z", "2023-02-29T10:00:00Z"),
    "unanchored pattern": ({**STRING, "pattern": "b+"}, "abc", "ac"),
    "JavaScript's literal braces": ({**STRING, "pattern": r"^{[a[]{2}}$"}, "{a[}", "{a}"),
    "Unicode class": ({**STRING, "pattern": r"^\p{L}+$"}, "é", "1"),
    "draft named inside": ({"items": {"$schema": DRAFT4, "pattern": r"^\p{L}$"}}, ["é"], ["1"]),
    "decimal step": ({"type": "number", "multipleOf": 0.01}, 0.07, 0.075),
    "disjoint oneOf": ({"oneOf": [INTEGER, STRING]}, "a", None),
    "dependent property": ({**PAIR, "dependentRequired": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    "dependent schema": ({**PAIR, "dependencies": {"a": {"required": ["b"]}}}, {"a": 1, "b": 2}, {"a": 1}),
    "named keys": ({"propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER}, {"a": 1}, {"b": 1}),
    "patterned keys": ({"propertyNames": {**STRING, "pattern": "^a"}}, {"ab": 1}, {"b": 1}),
    "unevaluated properties": ({**PAIR, "unevaluatedProperties": False}, {"a": 1}, {"c": 1}),
    "keywords as names": ({"properties": {"not": INTEGER, "$ref": STRING}}, {"not": 1}, {"not": "a"}),
    "forbidden property": ({"properties": {"a": {"not": {}}}}, {"b": 1}, {"a": 1}),
    "uniqueItems that cannot fail": ({"uniqueItems": True, "maxItems": 1}, [1], [1, 2]),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_and_the_check_agree_under_strict(schema, valid, invalid):
    structure = plan(schema, strict=True)
    for instance, verdict in ((valid, True), (invalid, False)):
        text = json.dumps(instance, ensure_ascii=False)
        assert rig().allows(structure, text) is verdict
        assert passes_check(structure, text) is verdict


NESTED = {"minProperties": 1, "anyOf": [STRING, {"$ref": "#/$defs/map"}]}
# The schema, the path at fault, a valid instance, one that only the check catches, and one still blocked.
UNENFORCED = {
    "uniqueItems": ({"items": INTEGER, "uniqueItems": True}, "#/uniqueItems", [1, 2], [1, 1], ["a"]),
    "overlapping oneOf": (
        {"properties": {"x": {"oneOf": [INTEGER, STRING]}, "y": {"oneOf": [INTEGER, {"type": "number"}]}}},
        "#/properties/y/oneOf",
        {"y": 1.5},
        {"y": 1},
        {"y": "a"},
    ),
    "not": ({**INTEGER, "not": {"const": 3}}, "#/not", 2, 3, "a"),
    "if": ({**INTEGER, "if": {"minimum": 5}, "then": {"const": 7}}, "#/if", 7, 6, "a"),
    "contains": ({"items": INTEGER, "contains": {"const": 1}}, "#/contains", [2, 1], [2], ["a"]),
    "a count of optional properties": (
        {"properties": {name: {**STRING, "maxLength": 1} for name in "abc"}, "minProperties": 2},
        "#/minProperties",
        {"a": "", "b": ""},
        {"a": ""},
        {"a": "long", "b": ""},
    ),
    "overlapping key patterns": (
        {"patternProperties": {"a": INTEGER, "b": {"type": "number"}}, "additionalProperties": False},
        "#/patternProperties",
        {"ab": 1},
        {"ab": 1.5},
        {"a": "x"},
    ),
    "a huge bound": ({"type": "number", "minimum": 0, "maximum": 1e300}, "#/maximum", 1, 1e301, -1),
    "intersection with itself": (
        {"$ref": "#/$defs/map", "$defs": {"map": {"type": "object", "additionalProperties": NESTED}}},
        "#/$defs/map/additionalProperties",
        {"a": {"b": "c"}},
        {"a": {}},
        {"a": 1},
    ),
    "lookahead beside a format": (
        {**STRING, "format": "email", "pattern": "^(?!x)"},
        "#/pattern",
        "a@b.org",
        "x@b.org",
        "a",
    ),
}


@pytest.mark.parametrize(("schema", "path", "valid", "late", "early"), UNENFORCED.values(), ids=UNENFORCED)
def test_what_cannot_be_enforced_is_refused_under_strict_and_checked_otherwise(
    schema, path, valid, late, early
):
    assert f"At {path}:" in refusal_of(schema, strict=True)
    structure = plan(schema)
    assert rig().allows(structure, json.dumps(valid))
    assert passes_check(structure, json.dumps(valid))
    assert not passes_check(structure, json.dumps(late))
    assert not rig().allows(structure, json.dumps(early))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"age": "old"}}, "At #/properties/age:"),
        ({"properties": {"pin": {"pattern": "^(?=.*1).*$"}}}, "At #/properties/pin/pattern:"),
        ({"pattern": "("}, "not a regular expression"),
        ({"patternProperties": {"(": {}}}, "At #/patternProperties:"),
        ({"$ref": "urn:elsewhere"}, "nothing is fetched"),
        ({"not": {"$ref": "#/$defs/missing"}}, "At #/not/$ref:"),
        ({"$ref": "#/title", "title": "x"}, "not a schema"),
        ({"$ref": "#/parts/a", "parts": {"a": {"type": 5}}}, "At #/parts/a/type:"),
        ({"$ref": "#"}, ""),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "Unsatisfiable"),
        (False, "Unsatisfiable"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        (nested(70), "64 levels"),
        ({"title": "x" * 600_000}, "524288"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "draft 3"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, words):
    assert words in refusal_of(schema)


@pytest.mark.parametrize("text", ["", '{"a": 1', '{"a": NaN}', '{"a": 1} x', "[" * 100_000])
def test_text_that_is_not_json_fails_the_check(text):
    assert not passes_check(plan({}), text)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Owner(BaseModel):
    id: uuid.UUID
    name: str = Field(max_length=8, description="What they are called")
    born: datetime.date
    colour: Colour = Field(description="Their favourite")
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    place: tuple[int, bool]
    code: str | None = Field(None, pattern=r"^[A-Z]{2}\d$")


@pytest.mark.parametrize(
    "response_format",
    [schema_format(Owner.model_json_schema(), strict=True), type_to_response_format_param(Owner)],
    ids=["pydantic", "openai"],
)
def test_every_walk_through_a_pydantic_schema_parses(response_format):
    structure = rig().plan(response_format=response_format)
    walks = [walk for seed in range(12) if (walk := rig().babble(structure, seed))]
    assert len(walks) >= 6
    for text in map(rig().spell, walks):
        jsonschema.validate(json.loads(text), response_format["json_schema"]["schema"])
        Owner.model_validate_json(rig().verified(structure, text).content)


def test_a_decimal_is_served_as_a_number_when_its_string_form_needs_lookahead():
    as_string = {**STRING, "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    structure = plan({"anyOf": [{"type": "number"}, as_string]}, strict=True)
    assert rig().allows(structure, str(decimal.Decimal("1.50")))
    assert not rig().allows(structure, '"."')
