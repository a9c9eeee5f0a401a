"""A tiny model with Gemma 4's published template, whose calls are not JSON and whose markers are special."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import checkpoint
from support.conformance import ConformingServer
from support.published import published_templates
from support.replies import chat, disturbed, outcome_of

MARKERS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
PROPERTIES = {"code": {"const": "007"}, "text": {"type": "string", "minLength": 900, "maxLength": 900}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code", "text"]}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS, "strict": True}}]
CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}


def build(folder, template, markers):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama"))
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = template
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return dict(zip(markers, tokenizer.convert_tokens_to_ids(markers), strict=True))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    ids = build(folder, published_templates()["gemma4"], MARKERS)
    with ConformingServer(folder, "--dtype", "float32") as server:
        server.ids = ids
        yield server


def test_a_streamed_call_goes_on_through_crashes(gemma):
    no_thought = {gemma.ids["<|channel>"]: -100}
    body = chat("Hi", seed=4, max_tokens=2000, logit_bias=no_thought, return_token_ids=True, **CALL)
    undisturbed = outcome_of(gemma.answer(body))
    assert disturbed(gemma, [body], gemma.kill_engine, times=2) == [undisturbed]
    (choice,) = undisturbed.choices
    ((name, arguments),) = choice.calls
    assert (choice.text, choice.finish_reason, name) == ("", "tool_calls", "write")
    assert (json.loads(arguments)["code"], len(json.loads(arguments)["text"])) == ("007", 900)
    assert choice.token_ids.count(gemma.ids['<|"|>']) == 4


def test_a_thought_between_special_tokens_is_set_apart_or_left_out(gemma):
    thinks = {gemma.ids["<|channel>"]: 100}
    body = chat("Hi", seed=4, max_tokens=40, reasoning_effort="high", guided_regex="7")
    body["logit_bias"] = thinks | {gemma.ids["<channel|>"]: -100}
    shown, hidden = (
        gemma.answer(body | {"include_reasoning": is_shown})["choices"][0]["message"]
        for is_shown in (True, False)
    )
    assert shown["reasoning"]
    assert hidden == {"role": "assistant", "content": shown["content"], "refusal": None}
    body["logit_bias"] = thinks | {gemma.ids["<channel|>"]: 100}
    (choice,) = outcome_of(gemma.answer(body | {"return_token_ids": True})).choices
    assert (choice.text, gemma.ids["<channel|>"] in choice.token_ids) == ("7", True)


def test_markers_that_a_caller_spells_stay_text(gemma):
    def markers(text):
        call = {"id": "a", "function": {"name": "write", "arguments": json.dumps({"text": text})}}
        turns = [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": text}], "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        body = {"messages": chat(text)["messages"] + turns, "tools": TOOLS}
        return [each for each in gemma.post("/tokenize", body).json()["tokens"] if each in gemma.ids.values()]

    assert markers("".join(MARKERS)) == markers("harmless")
