import json

import pydantic
import pytest

from selfright.contract.errors import Code, Refusal
from selfright.contract.grammar_backends import CompileCache
from selfright.contract.structure import ReplyFormat
from support.structure import rig, schema_format, smol_rig

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "pet": {"$ref": "#/$defs/Pet"}},
    "required": ["name", "pet"],
    "$defs": {
        "Pet": {
            "type": "object",
            "properties": {"kind": {"enum": ["cat", "dog"]}, "born": {"type": "string", "format": "date"}},
            "required": ["kind", "born"],
        }
    },
}
ANN = '{"name": "Ann", "pet": {"kind": "cat", "born": "2020-02-29"}}'
BY_OUTLINES = {"guided_decoding_backend": "outlines"}
GBNF = 'root ::= item ("," item)*\nitem ::= [a-c]+ | "(" root ")"'
LARK = 'start: ITEM ("," ITEM)*  // no <token> here\nITEM: /[a-c]+/ | "<b>"'


@pytest.mark.parametrize(
    ("fields", "backend", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, "llguidance", '{"a":[1, null]}', "[1]"),
        ({"response_format": {"type": "json_object", "schema": PERSON}}, "llguidance", ANN, "{}"),
        ({"response_format": {"type": "json_object"}, "guided_json": PERSON}, "llguidance", ANN, "{}"),
        ({"response_format": {"type": "text"}, "guided_json": json.dumps(PERSON)}, "llguidance", ANN, "{}"),
        ({"structured_outputs": {"json": PERSON}}, "llguidance", ANN, "{}"),
        ({"structured_outputs": {"json_object": True}}, "llguidance", "{}", "1"),
        ({"structured_outputs": {"regex": r"^\d{2}/x$"}}, "outlines", "12/x", "1٢/x"),
        ({"structured_outputs": {"choice": ["a.b", "(é)\n"]}}, "outlines", "(é)\n", "axb"),
        ({"structured_outputs": {"grammar": LARK}}, "llguidance", "ab,<b>", "ab,"),
        ({"guided_choice": ["yes", "yes sir"]}, "outlines", "yes sir", "yes s"),
        ({"guided_regex": "a(bc)?"}, "outlines", "abc", "ab"),
        ({"guided_regex": "a+?b*?"}, "outlines", "aabb", "ba"),
        ({"guided_regex": ".{2,500}"}, "llguidance", "ab", "a"),
        ({"guided_regex": "a+", "guided_decoding_backend": "guidance"}, "llguidance", "aa", "b"),
        ({"guided_grammar": GBNF}, "llguidance", "a,(b,c)", "a,(b"),
        ({"guided_json": PERSON, **BY_OUTLINES}, "outlines", ANN, ANN.replace("2020", "2021")),
        ({"guided_json": {"type": "integer", "minimum": 5}, **BY_OUTLINES}, "llguidance", "5", "4"),
        (
            {"guided_json": {"type": "array", "items": {"$ref": "#"}}, **BY_OUTLINES},
            "llguidance",
            "[[]]",
            "1",
        ),
        ({"guided_json": PERSON, "guided_decoding_backend": "lm-format-enforcer"}, "llguidance", ANN, "{}"),
    ],
)
def test_each_way_of_asking_is_enforced_and_checked(fields, backend, good, bad):
    structure = rig().plan(**fields)
    assert structure.grammar.backend == backend
    assert rig().allows(structure, good)
    assert rig().verified(structure, good).content == good
    assert not rig().allows(structure, bad)
    with pytest.raises(Refusal) as caught:
        rig().verified(structure, bad)
    assert caught.value.problem.code == Code.SCHEMA_VIOLATION


def test_outlines_serves_a_nested_schema_with_a_real_vocabulary():
    structure = smol_rig().plan(guided_json=PERSON, guided_decoding_backend="outlines:no-fallback")
    assert structure.grammar.backend == "outlines"
    walks = [walk for seed in range(3) if (walk := smol_rig().babble(structure, seed))]
    assert walks
    for walk in walks:
        smol_rig().verified(structure, smol_rig().spell(walk))


def test_a_plain_request_has_no_structure():
    assert rig().plan(response_format={"type": "text"}, guided_regex=None) == (None, ReplyFormat(), None)


def test_objects_can_be_closed():
    extra = ANN[:-1] + ', "age": 3}'
    assert rig().allows(rig().plan(structured_outputs={"json": PERSON}), extra)
    closed = rig().plan(structured_outputs={"json": PERSON, "disable_additional_properties": True})
    assert rig().allows(closed, ANN)
    assert not rig().allows(closed, extra)


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, Code.INVALID_VALUE, "guided_choice"),
        ({"response_format": schema_format({}), "guided_json": {}}, Code.INVALID_VALUE, "guided_json"),
        ({"response_format": {"type": "json_schema"}}, Code.INVALID_VALUE, "response_format.json_schema"),
        ({"response_format": {"type": "text", "schema": {}}}, Code.INVALID_VALUE, "response_format.type"),
        ({"response_format": {"type": "structural_tag"}}, Code.UNSUPPORTED_PARAMETER, "response_format.type"),
        ({"structured_outputs": {"regx": "a"}}, Code.UNSUPPORTED_PARAMETER, "structured_outputs.regx"),
        ({"guided_whitespace_pattern": " *"}, Code.UNSUPPORTED_PARAMETER, "guided_whitespace_pattern"),
        ({"guided_decoding_backend": "magic"}, Code.INVALID_VALUE, "guided_decoding_backend"),
        ({"guided_json": "{"}, Code.INVALID_SCHEMA, "guided_json"),
        ({"guided_json": "[]"}, Code.INVALID_SCHEMA, "guided_json"),
        ({"guided_regex": "(?=a)a"}, Code.INVALID_SCHEMA, "guided_regex"),
        ({"guided_regex": "a)|(b"}, Code.INVALID_SCHEMA, "guided_regex"),
        ({"guided_regex": r"[^\s\S]"}, Code.INVALID_SCHEMA, "guided_regex"),
        ({"guided_choice": ["\ud800"]}, Code.INVALID_VALUE, "guided_choice"),
        ({"guided_grammar": "root ::= missing"}, Code.INVALID_SCHEMA, "guided_grammar"),
        ({"guided_grammar": "start: missing"}, Code.INVALID_SCHEMA, "guided_grammar"),
        ({"guided_grammar": 'start: "a" <[0-9]>'}, Code.INVALID_SCHEMA, "guided_grammar"),
        (
            {"guided_grammar": GBNF, "guided_decoding_backend": "outlines:no-fallback"},
            Code.INVALID_SCHEMA,
            "guided_decoding_backend",
        ),
    ],
)
def test_a_refusal_names_its_field(fields, code, param):
    with pytest.raises(Refusal) as caught:
        rig().plan(**fields)
    assert (caught.value.problem.code, caught.value.problem.param) == (code, param)


@pytest.mark.parametrize(
    "fields",
    [{"guided_choice": []}, {"guided_choice": [1]}, {"tools": [{"function": {"name": 'a"b'}}]}],
)
def test_a_field_of_the_wrong_shape_is_invalid(fields):
    with pytest.raises(pydantic.ValidationError):
        rig().plan(**fields)


def test_the_cache_forgets_the_least_recently_used():
    cache = CompileCache(max_bytes=10)
    cache.put("a", 1, 4)
    cache.put("b", 2, 4)
    cache.get("a")
    cache.put("c", 3, 4)
    cache.put("too large", 4, 11)
    assert [cache.get(key) for key in ("a", "b", "c", "too large")] == [1, None, 3, None]
    assert cache.num_bytes == 8
