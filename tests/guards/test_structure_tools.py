import json

import jsonschema
import msgspec
import pytest

from selfright.contract.errors import Code, Refusal
from selfright.contract.structure import ToolCall
from support.structure import Reply, parse, rig, schema_format

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "$defs": {"City": {"type": "string", "maxLength": 6}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "The weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]
STRICT_TOOLS = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
NAMED = {"type": "function", "function": {"name": "get"}}
PARIS = ToolCall("get", '{"city": "Paris"}')
CALL = '{"name": "get", "arguments": {"city": "Paris"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
MISTRAL = "{{ tools }}{{ message.tool_calls }}[TOOL_CALLS]"

# How to build the model, and how it writes one call.
MODELS = {
    "hermes": (lambda: rig("qwen2"), TAGGED),
    "hermes, special tags": (lambda: rig(special=("<tool_call>", "</tool_call>"), parser="hermes"), TAGGED),
    "llama": (lambda: rig("mllama"), CALL.replace("arguments", "parameters")),
    "mistral": (lambda: rig("mistral", template=MISTRAL, special=("[TOOL_CALLS]",)), f"[TOOL_CALLS][{CALL}]"),
    "later mistral": (
        lambda: rig("mistral", template=MISTRAL + "[ARGS]", special=("[TOOL_CALLS]", "[ARGS]")),
        '[TOOL_CALLS]get[ARGS]{"city": "Paris"}',
    ),
    "no style": (lambda: rig("mistral", template=""), TAGGED),
}
each_model = pytest.mark.parametrize(("build", "written"), MODELS.values(), ids=MODELS)


@each_model
@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_every_walk_through_a_forced_call_is_a_valid_call(build, written, choice):
    model = build()
    structure = model.plan(tools=TOOLS, tool_choice=choice)
    walks = [walk for seed in range(24) if (walk := model.babble(structure, seed))]
    replies = [model.verified(structure, model.spell(walk)) for walk in walks]
    for walk, reply in zip(walks, replies, strict=True):
        assert model.vocabulary.special_ids.intersection(walk) <= structure.reply_format.visible_token_ids
        assert reply.content == ""
        for call in reply.calls:
            jsonschema.validate(json.loads(call.arguments), CITY if call.name == "get" else {"const": {}})
    names = {call.name for reply in replies for call in reply.calls}
    assert names == ({"get"} if choice is NAMED else {"get", "get_time"})
    assert (max(len(reply.calls) for reply in replies) > 1) == (choice == "required")


@each_model
def test_auto_needs_no_grammar(build, written):
    structure = build().plan(tools=TOOLS)
    assert (structure.grammar, structure.expectation) == (None, None)
    assert parse(structure.reply_format, [written]) == Reply(calls=(PARIS,))


@each_model
def test_auto_with_a_strict_tool_allows_prose_or_one_valid_call(build, written):
    model = build()
    structure = model.plan(tools=STRICT_TOOLS, parallel_tool_calls=False)
    for text, reply in ((written, Reply(calls=(PARIS,))), ("It is {sunny} <b>", Reply("It is {sunny} <b>"))):
        assert model.allows(structure, text)
        assert model.verified(structure, text) == reply
    assert model.runtime.matcher(structure.grammar, model.encode(written)).is_finished
    assert not model.allows(structure, written.replace("city", "town"))


@each_model
def test_auto_with_a_response_format_allows_the_answer_or_a_call(build, written):
    model = build()
    answer = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    structure = model.plan(tools=TOOLS, parallel_tool_calls=False, response_format=schema_format(answer))
    for text, reply in ((written, Reply(calls=(PARIS,))), ('{"name": "get"}', Reply('{"name": "get"}'))):
        assert model.allows(structure, text)
        assert model.verified(structure, text) == reply
    assert not model.allows(structure, "It is sunny")
    quoting = json.dumps({"name": TAGGED})
    as_text = msgspec.structs.replace(structure.reply_format, special_tokens=())  # it spells the markers
    assert model.verified(structure._replace(reply_format=as_text), quoting) == Reply(quoting)


def test_a_forced_call_that_is_missing_cut_or_invalid_is_a_violation():
    tags = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    structure = rig().plan(tools=[{"function": {"name": "tag", "parameters": tags}}], tool_choice="required")
    rig().guard.verify(structure.expectation, "", [ToolCall("tag", '{"tags": [1]}')])
    for calls in ([], [ToolCall("tag", '{"tags": [1')], [ToolCall("tag", '{"tags": [1, 1]}')]):
        with pytest.raises(Refusal) as caught:
            rig().guard.verify(structure.expectation, "", calls)
        assert caught.value.problem.code == Code.SCHEMA_VIOLATION


def test_none_and_allowed_tools_narrow_the_offer():
    assert rig("qwen2").plan(tools=TOOLS, tool_choice="none").reply_format.calls is None
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    assert rig("qwen2").plan(tools=TOOLS, tool_choice=subset).reply_format.calls.names == {"get"}


def one_tool(parameters, **more):
    return [{"function": {"name": "f", "parameters": parameters, **more}}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "tool_choice"),
        ({"tools": TOOLS + TOOLS}, "tools[2].function.name"),
        ({"tools": one_tool({"type": "string"})}, "tools[0].function.parameters"),
        ({"tools": one_tool({"properties": {"age": "old"}})}, "tools[0].function.parameters"),
        ({"tools": one_tool({"not": {"required": ["a"]}}, strict=True)}, "tools[0].function.parameters"),
        ({"functions": [{"name": "f"}]}, "functions"),
    ],
)
def test_bad_tools_are_refused(fields, param):
    with pytest.raises(Refusal) as caught:
        rig().plan(**fields)
    assert caught.value.problem.param == param
