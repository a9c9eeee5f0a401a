"""All that a caller wrote reaches the prompt, on every published template."""

import functools
import json
import re

import pytest

from selfright.contract.errors import Code, Refusal
from selfright.contract.settings import Settings
from selfright.guards.apis.body import read_json, validate
from selfright.guards.apis.openai import ChatRequest
from selfright.guards.conversation import Renderer, read_turns
from selfright.guards.structure import StructureGuard
from selfright.guards.text.codec import Codec
from selfright.guards.text.template import ChatTemplate
from support.published import published_templates
from support.structure import rig

TEMPLATES = published_templates()
PARAMETERS = {
    "type": "object",
    "properties": {
        "MARKcity": {"type": "string", "description": "MARKwhere"},
        "days": {"type": ["integer", "null"]},
        "units": {"anyOf": [{"type": "array"}, {"enum": ["C", 7]}]},
    },
    "required": ["MARKcity"],
}
TOOLS = [
    {"type": "function", "function": {"name": "MARKsky", "description": "MARKwhy", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "MARKtide"}},
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def say(role, *texts, **more):
    parts = [{"type": "text", "text": text} if isinstance(text, str) else text for text in texts]
    return {"role": role, "content": parts or None, **more}


def call(call_id, arguments, name="MARKsky"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*made, text=(), **more):
    return say("assistant", *text, tool_calls=list(made), **more)


def result(call_id, *texts):
    return say("tool", *texts, tool_call_id=call_id)


ASK, OSLO = say("user", "MARKask"), call("toolu_01-long_id", '{"MARKcity": "MARKoslo"}')
RAIN = result(OSLO["id"], "MARKrain")
CHATS = {
    "two instructions": [say("system", "MARKa"), say("developer", "MARKb"), ASK],
    "instructions anywhere": [
        ASK,
        say("system", "MARKa", "MARKb"),
        say("assistant", "MARKc", "MARKd"),
        say("developer", "MARKe"),
        say("user", "MARKf", "MARKg"),
        say("system", "MARKh"),
    ],
    "only an instruction": [say("system", "MARKa")],
}
TOOL_LOOPS = {
    "an offer": [say("system", "MARKa"), ASK],
    "a call": [say("system", "MARKa"), ASK, calls(OSLO), RAIN],
    "a denied call": [ASK, calls(OSLO), RAIN, say("user", "MARKstop")],
    "an agent's history": [
        say("system", "MARKa"),
        say("user", "MARKb"),
        ASK,
        calls(
            OSLO,
            call("b", {"MARKcity": "MARKcork"}),
            call("c", "", "MARKtide"),
            text=["MARKc"],
            reasoning="hm",
        ),
        result("c", ""),
        say("system", "MARKd"),
        result("b", "MARKsun", "MARKwind"),
        RAIN,
        say("assistant", "MARKe"),
        say("user", "MARKf"),
        calls(call("", '{"MARKcity": "MARKcut')),
        say("tool", "MARKg"),
    ],
    "a call with no result": [ASK, calls(OSLO, text=["MARKa"]), say("user", "MARKstop")],
    "a result with no call": [say("assistant", "MARKa"), RAIN, ASK],
}


@functools.cache
def codec():
    return Codec(rig().tokenizer, rig().vocabulary, [])


@functools.cache
def renderer(source, image_token=None):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    structure = StructureGuard(rig().vocabulary, rig().tokenizer, source, None)
    return Renderer(template, Settings(), codec(), structure, image_token)


def render(source, messages, image_token=None, **fields):
    request = validate(ChatRequest, read_json(json.dumps({"messages": messages, **fields}).encode()))
    return renderer(source, image_token).render(request, read_turns(request.messages)[0])


def prompt(source, messages, **fields):
    return codec().unescape(render(source, messages, **fields).text)


def marks(text):
    return set(re.findall("MARK[a-z]+", text))


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_left_out(name):
    bodies = {case: {"messages": messages} for case, messages in CHATS.items()}
    bodies |= {case: {"messages": messages, "tools": TOOLS} for case, messages in TOOL_LOOPS.items()}
    bodies["a call, with no tools now"] = {"messages": TOOL_LOOPS["a call"], "reasoning_effort": "minimal"}
    for case, body in bodies.items():
        assert marks(prompt(TEMPLATES[name], **body)) == marks(json.dumps(body)), case


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>\n{"name": "MARKsky", "arguments": {"MARKcity": "MARKoslo"}}'),
        ("mistral_medium_3_5", "[TOOL_RESULTS]"),
        ("llama3_1", "<|start_header_id|>ipython"),
    ],
)
@pytest.mark.parametrize("case", ["a call", "a denied call"])
def test_calls_stay_in_the_templates_own_syntax(name, written, case):
    assert written in prompt(TEMPLATES[name], TOOL_LOOPS[case], tools=TOOLS)


def test_a_later_instruction_leaves_the_start_of_the_prompt_alone():
    start = [say("system", "Be brief."), ASK, say("assistant", "Well.")]
    before = prompt(TEMPLATES["qwen3_vl"], start, add_generation_prompt=False)
    assert prompt(TEMPLATES["qwen3_vl"], [*start, say("developer", "In French."), ASK]).startswith(before)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_results_come_in_the_order_of_their_calls(name):
    history = [ASK, calls(OSLO, call("b", {"MARKcity": "MARKcork"})), result("b", "MARKsun"), RAIN]
    found = re.findall("MARK(oslo|cork|rain|sun)", prompt(TEMPLATES[name], history))
    assert found == (
        ["oslo", "rain", "cork", "sun"] if name == "llama3_1" else ["oslo", "cork", "rain", "sun"]
    )


def test_a_template_that_demands_short_ids_gets_ids_that_still_pair_up():
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c | tojson }}"
        "{{ raise_exception('Nine!') if c.id | length != 9 }}{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    text = prompt(source, [ASK, calls(OSLO), RAIN])
    assert text.endswith("MARKrain" + re.search(r'"id": "(\w{9})"', text)[1])


def test_images_keep_their_places_when_turns_move():
    history = [ASK, calls(OSLO, call("b", "{}")), result("b", IMAGE), result(OSLO["id"], "MARKrain", IMAGE)]
    for name, token in [("qwen2", "<|image_pad|>"), ("mllama", "<|image|>")]:
        text, order = render(rig(name).template, [say("system", "MARKa"), *history], token, tools=TOOLS)
        assert (text.count(token), order) == (2, [1, 0])
        assert {"MARKa", "MARKrain", "MARKwhy"} <= marks(text)


def test_text_that_no_rewrite_can_bring_in_is_refused():
    with pytest.raises(Refusal, match="leaves out 'MARKask'") as caught:
        prompt("{{ messages[-1].content }}", [ASK, say("assistant", "Yes"), say("user", "Well?")])
    assert (caught.value.problem.code, caught.value.problem.param) == (Code.INVALID_VALUE, "messages[0]")


def test_a_known_outline_costs_one_rendering(monkeypatch):
    prompt(TEMPLATES["qwen3_vl"], CHATS["two instructions"])
    seen, real = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: seen.append(a) or real(*a, **k))
    prompt(TEMPLATES["qwen3_vl"], [say("system", "Other"), say("system", "words"), say("user", "here")])
    assert len(seen) == 1


@pytest.mark.parametrize("name", ["qwen3", "lfm2_2_5_v4"])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "MARKhm", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "MARKhm"}]},
        {"type": "reasoning", "text": "MARKhm"},
    ],
)
def test_a_thinking_part_is_its_turns_reasoning(name, part):
    hidden = {"type": "redacted_thinking", "data": "x"}
    text = prompt(TEMPLATES[name], [ASK, calls(OSLO, text=[part, hidden]), RAIN])
    assert text == prompt(TEMPLATES[name], [ASK, calls(OSLO, reasoning_content="MARKhm"), RAIN])
    assert text.count("MARKhm") == 1


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "gemma4_v10", "glm4moe", "glm4_7", "glm5_3"])
@pytest.mark.parametrize("text", [[], ["MARKtext"]], ids=["alone", "beside text"])
def test_a_thinking_part_reaches_the_prompt_within_a_tool_loop(name, text):
    history = [ASK, calls(OSLO, text=[{"type": "thinking", "thinking": "MARKhm"}, *text]), RAIN]
    written = prompt(TEMPLATES[name], history, tools=TOOLS)
    assert written.count("MARKhm") == 1
    assert marks(json.dumps(history)) <= marks(written)


def test_kimi_gets_call_ids_that_name_the_tool():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    history = [ASK, calls(OSLO, call("b", "{}", "MARKtide")), result("b", "MARKlow"), RAIN, calls(OSLO), RAIN]
    found = re.findall(
        r"functions\.MARK(\w+:\d)(?:MARK([a-z]+?)(?=functions|<|$))?", prompt(source, history, tools=TOOLS)
    )
    assert found == [
        ("sky:0", ""),
        ("tide:1", ""),
        ("sky:0", "rain"),
        ("tide:1", "low"),
        ("sky:2", ""),
        ("sky:2", "rain"),
    ]


def test_half_a_surrogate_pair_becomes_a_replacement_character():
    history = [ASK, calls(call("a", '{"\\udc00": "x\\ud83d"}')), result("a", "y\ud83d \ud83d\ude00")]
    text = prompt(TEMPLATES["qwen3"], history)
    assert '{"\ufffd": "x\ufffd"}' in text
    assert "y\ufffd \U0001f600" in text


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "medium", {}),
        ("qwen3", "none", {"enable_thinking": False}),
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("glm5_2", "low", {"reasoning_effort": "high"}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(name, effort, variables):
    expected = prompt(TEMPLATES[name], [ASK], chat_template_kwargs=variables)
    assert prompt(TEMPLATES[name], [ASK], reasoning_effort=effort, verbosity="low", priority=3) == expected
