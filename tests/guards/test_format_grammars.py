"""Each format's grammar and parser agree: whatever the one allows, the other reads as a valid call."""

import json
import re

import jsonschema
import pytest

from selfright.contract.errors import Refusal
from selfright.contract.formats import FORMATS
from selfright.guards.structure.detection import find_format
from support.structure import Reply, parse, rig, schema_format

SHORT = {"type": "string", "maxLength": 3}
TREE = {
    "type": "object",
    "properties": {
        "leaf": SHORT,
        "more": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1},
    },
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{1,3}$"},
        "day": {"type": "string", "format": "date"},
        "mode": {"enum": ["no", "null?", 3, None]},
        "odd key": {"type": ["boolean", "null"]},
        "size": {"type": "integer", "minimum": 2, "maximum": 40},
        "tree": {"$ref": "#/$defs/Tree"},
    },
    "required": ["code", "mode", "size"],
    "$defs": {"Tree": TREE},
}
PARSERS = list(dict.fromkeys(entry.parsers[0] for entry in FORMATS))
HARMONY_PROMPT = "<|start|>user<|message|>Hi<|end|><|start|>assistant"


def tool(parameters, **more):
    return [{"function": {"name": "f", "parameters": parameters, **more}}]


def with_special_markers(parser):
    described = repr(find_format("", parser, None))
    markers = re.findall(
        r'<\|[\w"]+\|?>|<\w+\|>|</?(?:tool_call|arg_\w+)>|\[[A-Z_]+\]|\uff5cDSML\uff5c', described
    )
    return rig(template="", parser=parser, special=tuple(sorted(set(markers))))


def walked_arguments(model, structure, num_walks):
    walks = [walk for seed in range(num_walks) if (walk := model.babble(structure, seed, max_tokens=600))]
    replies = [model.verified(structure, model.spell(walk)) for walk in walks]
    assert {(reply.content, *(call.name for call in reply.calls)) for reply in replies} == {("", "f")}
    return [json.loads(reply.calls[0].arguments) for reply in replies]


@pytest.mark.parametrize("parser", PARSERS)
def test_every_walk_through_a_required_call_satisfies_its_schema(parser):
    model = with_special_markers(parser)
    structure = model.plan(tools=tool(SCHEMA, strict=True), tool_choice="required", parallel_tool_calls=False)
    for arguments in walked_arguments(model, structure, 5):
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize(
    "name", ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"]
)
def test_a_format_is_enforced_on_a_string_without_quotes(name):
    model = with_special_markers("glm45")
    schema = {"properties": {"s": {"type": "string", "format": name}}, "required": ["s"]}
    structure = model.plan(tools=tool(schema, strict=True), tool_choice="required", parallel_tool_calls=False)
    assert all(arguments["s"] for arguments in walked_arguments(model, structure, 8))
    assert not model.allows(
        structure, "<tool_call>f<arg_key>s</arg_key><arg_value>a b</arg_value></tool_call>"
    )


def test_the_schema_decides_a_value_that_has_no_quotes():
    properties = {"a": {"type": "string"}, "b": {"$ref": "#/$defs/B"}, "c": {"type": ["string", "null"]}}
    schema = {"properties": properties, "$defs": {"B": {"type": "integer"}}}
    structure = rig(parser="glm45").plan(tools=tool(schema))
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>12</arg_value>" for key in "abc")
    (call,) = parse(structure.reply_format, [f"<tool_call>f{pairs}</tool_call>"]).calls
    assert json.loads(call.arguments) == {"a": "12", "b": 12, "c": "12"}


@pytest.mark.parametrize("parser", ["qwen3_xml", "gemma4", "olmo3"])
def test_a_tool_that_is_not_strict_takes_any_arguments_under_a_grammar(parser):
    model = rig(parser=parser)
    structure = model.plan(tools=tool(SCHEMA), parallel_tool_calls=False)
    text = structure.reply_format.calls.spell("f", '{"size": 99, "other": [1]}')
    assert model.allows(structure, text)
    assert json.loads(model.verified(structure, text).calls[0].arguments) == {"size": 99, "other": [1]}


def test_a_strict_rule_that_tags_cannot_hold_is_refused():
    with pytest.raises(Refusal, match="top level"):
        rig(parser="qwen3_xml").plan(
            tools=tool({"allOf": [{"properties": {key: SHORT}} for key in "ab"]}, strict=True)
        )


def test_a_constraint_holds_the_final_channel():
    model = with_special_markers("openai")
    fields = {"response_format": schema_format({"const": 7})}
    structure = model.plan(HARMONY_PROMPT, **fields)
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>7"
    assert model.allows(structure, text)
    assert model.verified(structure, text) == Reply("7", reasoning="Hm")
    assert not model.allows(structure, text.replace("7", "8"))
    continued = model.plan(HARMONY_PROMPT + "<|channel|>final<|message|>It is ", **fields)
    assert model.allows(continued, "7")
    assert model.verified(continued, "7") == Reply("7")


def test_a_flag_chooses_the_markers_of_thought():
    structure = rig(reasoning_parser="granite").plan()
    text = "Here is my thought process:\nHm\nHere is my response:\nYes"
    assert parse(structure.reply_format, [text]) == Reply("Yes", reasoning="Hm")
    assert rig(reasoning_parser="openai_gptoss").plan(HARMONY_PROMPT).reply_format.channels


def test_another_format_within_the_same_tags_is_not_mistaken_for_a_known_one():
    template = "{% for c in messages[-1].tool_calls %}<tool_call><call {{ c.function.name }}>{% endfor %}"
    assert find_format(template, None, None) is None
