"""What the gateway and a grammar keep about a reply survives the engine's death."""

import json

import pytest

from support import oracle
from support.pictures import image_part, picture
from support.replies import chat, disturbed, outcome_of, outcome_of_events

ESSAY = {"type": "object", "properties": {"text": {"type": "string", "minLength": 900, "maxLength": 900}}}
ESSAY |= {"required": ["text"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": ESSAY}}]


def test_guided_streams_and_tool_calls(llama):
    kinds = [
        {"guided_json": ESSAY, "n": 2},
        {"guided_regex": "[0-9]{400}"},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ]
    bodies = [chat("Hi", seed=4, max_tokens=1000, return_token_ids=True) | kind for kind in kinds]
    undisturbed = [outcome_of(llama.answer(body)) for body in bodies]
    assert disturbed(llama, bodies, llama.kill_engine, times=2) == undisturbed
    ((_, arguments),) = undisturbed[2].choices[0].calls
    assert (
        len(json.loads(arguments)["text"]) == len(json.loads(undisturbed[0].choices[1].text)["text"]) == 900
    )


def test_logprobs_of_a_prompt_and_its_reply(llama):
    body = {"prompt": "The crew watched the weather turn. " * 5, "echo": True, "logprobs": 2, "seed": 4}
    body |= {"max_tokens": 700, "ignore_eos": True}
    whole, resumed, events = llama.answer(body), llama.status["totals"]["resumed"], []
    for event in llama.stream(body):
        events.append(event)
        if len(events) == 8:
            llama.kill_engine()
    assert llama.status["totals"]["resumed"] == resumed + 1
    assert outcome_of_events(events) == outcome_of(whole)
    parts = [choice["logprobs"] for event in events for choice in event["choices"]]
    for name in ("tokens", "text_offset", "token_logprobs"):
        expected = pytest.approx(whole["choices"][0]["logprobs"][name], abs=1e-3)
        assert [each for part in parts for each in part[name]] == expected


def test_a_model_that_samples_its_own_image_token(llava_next):
    image_id = oracle.load_tokenizer(llava_next.folder).convert_tokens_to_ids("<image>")
    fields = {"logit_bias": {image_id: 12}, "ignore_eos": True, "return_token_ids": True}
    body = chat([image_part(picture(40, 40), "low")], seed=1, max_tokens=500, **fields)
    undisturbed = outcome_of(llava_next.answer(body))
    assert image_id in undisturbed.choices[0].token_ids[:2]
    assert disturbed(llava_next, [body], llava_next.kill_engine) == [undisturbed]
