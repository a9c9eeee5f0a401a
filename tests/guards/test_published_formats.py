"""The template is the oracle: what it writes for a turn parses back to that turn, and fits the grammar."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars

import contextlib
import functools
import itertools
import json
import re

import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from support.checkpoints import checkpoint
from support.published import published_templates
from support.structure import Rig, parse

THOUGHT, TEXT = "Two steps.\nFirst «é».", "One moment, s'il vous plaît."
ARGUMENTS = {
    "code": "007",
    "count": 12,
    "force": True,
    "limit": None,
    "options": {"depth": -1.5, "tags": ["ü", "x y"], "with": [{"on": False}]},
    "text": 'def f():\n    return "naïve" <b> {日本語}\n\n# end',
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]+$"},
        "count": {"type": "integer", "minimum": 1},
        "force": {"type": "boolean"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "options": {
            "type": "object",
            "properties": {
                "depth": {"type": "number"},
                "tags": {"type": "array", "items": {"type": "string"}},
                "with": {
                    "type": "array",
                    "items": {"type": "object", "properties": {"on": {"type": "boolean"}}},
                },
            },
        },
        "text": {"type": "string"},
    },
    "required": ["code", "text"],
}
CALLS = [("write_file", ARGUMENTS), ("write", {})]
QUESTION = {"role": "user", "content": "QUESTION"}
# What ends a turn. These are end tokens, which the parser is never shown.
END = re.compile(
    r"(<\|(im_end|eot_id|eot|call|return|tool_response|content_model_end_sampling)\|?>|<turn\|>|</s>"
    r"|\n?</assistant>|<｜end▁of▁sentence｜>)\s*$"
)
TOKEN = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|</?(?:think|tool_call|arg_\w+|assistant)>|\[/?[A-Z_]{4,}\]'
)

# It writes a string into Python's quotes without escaping those within, which no grammar can follow.
UNESCAPED = {"lfm2_2_5_vl_v2"}
# It writes containers as Python's repr. The parser reads that, and the grammar asks for JSON instead.
PYTHON_CONTAINERS = {"qwen3_coder_v2"}


def tools(*, strict):
    schemas = {"write_file": SCHEMA, "write": {"type": "object", "properties": {}}}
    functions = [
        {"name": name, "description": "Writes", "parameters": body} for name, body in schemas.items()
    ]
    return [
        {"type": "function", "function": function | ({"strict": True} if strict else {})}
        for function in functions
    ]


def render(template, messages, **variables):
    variables |= {"bos_token": "", "eos_token": "</s>", "enable_thinking": True}
    return render_jinja_template([messages], tools(strict=False), chat_template=template, **variables)[0][0]


def written_turn(template, text, calls):
    """The prompt and what a model would write after it, or None if the template takes no such turn."""
    prompt = render(template, [QUESTION], add_generation_prompt=True)
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
    for spell in (dict, functools.partial(json.dumps, ensure_ascii=False)):
        entries = [
            {
                "id": f"call{index:05}",
                "type": "function",
                "function": {"name": name, "arguments": spell(values)},
            }
            for index, (name, values) in enumerate(calls)
        ]
        turn = {"role": "assistant", "content": text, **thought} | ({"tool_calls": entries} if calls else {})
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            whole = render(template, [QUESTION, turn]).partition("QUESTION")[2]
            lead = prompt.partition("QUESTION")[2]
            # Some generation prompts close an empty thought, which the turn then does not have.
            lead = lead if whole.startswith(lead) else re.sub(r"<think>\s*</think>\s*$", "", lead)
            assert whole.startswith(lead)
            return lead, END.sub("", whole.removeprefix(lead))
    return None


@functools.cache
def turns_of(name):
    """The two fullest turns with calls that the template writes."""
    shapes = [(TEXT, CALLS), ("", CALLS), ("", CALLS[:1]), (None, CALLS)]
    turns = (written_turn(published_templates()[name], text, calls) for text, calls in shapes)
    written = (turn for turn in turns if turn and "write_file" in turn[1])
    return list(itertools.islice(written, 2))


def model_for(name, *, has_special_markers):
    template = published_templates()[name]
    tokenizer = Tokenizer.from_file(str(checkpoint("llama") / "tokenizer.json"))
    add = tokenizer.add_special_tokens if has_special_markers else tokenizer.add_tokens
    add(sorted({*TOKEN.findall(template), *TOKEN.findall(str(turns_of(name)))}))
    tokenizer.add_special_tokens(["<end>"])
    return Rig(tokenizer, "<end>", tokenizer.get_vocab_size(), template, None)


def assert_round_trip(reply_format, text, calls):
    reply = parse(reply_format, [text])
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == calls
    assert reply.reasoning == (THOUGHT if THOUGHT in text else "")
    assert reply.content == (TEXT if TEXT in text else "")
    assert parse(reply_format, list(text)) == reply  # which is a cut at every point
    return reply


MAY_WRITE_CALLS = [name for name, template in published_templates().items() if "tool_calls" in template]


def test_most_templates_write_calls():
    assert sum(bool(turns_of(name)) for name in MAY_WRITE_CALLS) == 78


@pytest.mark.parametrize("name", MAY_WRITE_CALLS)
@pytest.mark.parametrize("has_special_markers", [False, True], ids=["text", "special"])
def test_a_turn_comes_back_as_it_was_written(name, has_special_markers):
    model = model_for(name, has_special_markers=has_special_markers)
    for prompt, text in turns_of(name):
        calls = CALLS if re.search(r"write(?!_file)", text) else CALLS[:1]
        reply = assert_round_trip(model.plan(prompt, tools=tools(strict=False)).reply_format, text, calls)
        strict = model.plan(prompt, tools=tools(strict=True))
        assert parse(strict.reply_format, [text]) == reply
        assert model.allows(strict, text) == (name not in UNESCAPED | PYTHON_CONTAINERS)
        assert not model.allows(strict, text.replace("007", "bond"))
    if turns_of(name) and (answer := written_turn(published_templates()[name], TEXT, [])):
        prompt, text = answer
        assert_round_trip(model.plan(prompt).reply_format, text, [])
        assert model.allows(model.plan(prompt, tools=tools(strict=True)), text)
