import pytest

from support.structure import Reply, parse, rig

TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
NUMBER = {"guided_json": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}}
ANSWER = '{"n": 1}'
each_marker_kind = pytest.mark.parametrize(
    "build",
    [lambda: rig("qwen3"), lambda: rig(template="</think>", special=("<think>", "</think>", "<|im_end|>"))],
    ids=["plain markers", "special markers"],
)


@each_marker_kind
@pytest.mark.parametrize(
    ("fields", "answer"),
    [(NUMBER, ANSWER), ({"guided_choice": ["a", "b"]}, "a"), ({"guided_grammar": 'root ::= "a"+'}, "aa")],
)
def test_the_constraint_starts_after_the_thought(build, fields, answer):
    model = build()
    thought = f"\nSay {{x}}?\n</think>\n\n{answer}"
    possible, opened = model.plan(TURN, **fields), model.plan(TURN + "<think>\n", **fields)
    for structure, text in ((possible, "<think>" + thought), (opened, thought)):
        assert model.allows(structure, text)
        assert model.verified(structure, text) == Reply(answer, reasoning="Say {x}?")
        assert not model.allows(structure, text.removesuffix(answer) + "prose")
        assert not model.allows(structure, text.partition("</think>")[0])
    assert model.allows(possible, answer)
    assert not model.allows(opened, answer)


@each_marker_kind
def test_a_call_that_is_only_pondered_is_not_enforced(build):
    model = build()
    structure = model.plan(
        TURN, tools=[{"function": {"name": "f", "strict": True}}], parallel_tool_calls=False
    )
    text = '<think>Use <tool_call> maybe</think>\n\n<tool_call>\n{"name": "f", "arguments": {}}</tool_call>'
    assert model.allows(structure, text)
    reply = model.verified(structure, text)
    assert (reply.reasoning, reply.content, len(reply.calls)) == ("Use <tool_call> maybe", "", 1)


@pytest.mark.parametrize("prompt", [TURN + "<think>\n\n</think>\n\n", None], ids=["closed", "completion"])
def test_without_thinking_the_constraint_starts_at_once(prompt):
    structure = rig("qwen3").plan(prompt, **NUMBER)
    assert structure.reply_format.thinking is None
    assert not rig("qwen3").allows(structure, f"<think>x</think>{ANSWER}")


def test_a_marker_that_the_user_typed_opens_nothing():
    structure = rig("qwen3").plan(TURN.replace("Hi", "What is <think>"))
    assert parse(structure.reply_format, ["A tag."]) == Reply("A tag.")


def test_a_model_without_the_markers_does_not_think():
    assert rig("mistral").plan("<think>").reply_format.thinking is None
