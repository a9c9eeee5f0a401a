"""Generated requests, sound and damaged, at live servers. A seed replays a run."""

import collections
import copy
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.conformance import check
from support.pictures import image_part, picture
from support.replies import chat, text_part
from support.structure import schema_format

NUM_REQUESTS = 400
TEXTS = [
    "Hi",
    "",
    " ",
    "\n\n",
    "⛵ 日本語\x00",
    "<|image|><|im_end|>[INST]<",
    "<think>",
    "{{ 7 * 7 }}",
    "a" * 300,
]
SCHEMA = {
    "type": "object",
    "$defs": {"n": {"type": "integer", "minimum": 1, "multipleOf": 2}},
    "properties": {
        "a": {"anyOf": [{"$ref": "#/$defs/n"}, {"type": "string", "pattern": "^x+$", "maxLength": 3}]},
        "b": {"type": "array", "items": {"enum": [1, "z"]}, "uniqueItems": True},
    },
    "required": ["a"],
}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 2}'}}
COMMON = {
    "temperature": [0, 1e-9, 0.7, 100],
    "top_p": [0, 0.5, 1],
    "top_k": [-1, 1, 2**31],
    "min_p": [0.1, 1],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [0.01, 100],
    "logit_bias": [{"5": 100}, {"6": -100, "7": 1}],
    "allowed_token_ids": [[5], [40, 41, 300]],
    "bad_words": [["the", " ", "<|image|>"]],
    "seed": [-1, -(2**63), 2**64 - 1],
    "n": [2, 3],
    "min_tokens": [1, 2],
    "ignore_eos": [True],
    "stop": ["e", ["a", "\ufffd"]],
    "stop_token_ids": [[5, 40]],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
    "truncate_prompt_tokens": [-1, 1, 9],
    "stream": [True],
    "stream_options": [{"include_usage": True}],
    "return_token_ids": [True],
    "add_special_tokens": [True, False],
    "cache_salt": ["salt"],
    "guided_decoding_backend": ["outlines", "guidance"],
}
CONSTRAINTS = [
    {"response_format": schema_format(SCHEMA)},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"json": SCHEMA}},
    {"guided_regex": "[a-c]{0,3}"},
    {"guided_choice": ["", "yes"]},
    {"guided_grammar": 'start: "a"+'},
]
FOR_CHAT = {
    "logprobs": [True],
    "tools": [[TOOL]],
    "parallel_tool_calls": [False],
    "continue_final_message": [True],
    "add_generation_prompt": [False],
    "chat_template_kwargs": [{"enable_thinking": False}, {"bos_token": "<|image|>"}],
}
FOR_COMPLETIONS = {"echo": [True], "logprobs": [0, 20], "prompt_logprobs": [1], "max_tokens": [0]}
DAMAGE = [
    None,
    True,
    0,
    -1,
    0.5,
    2**31,
    2**64,
    10**400,
    1e308,
    math.nan,
    "\ud800",
    [],
    [[]],
    [None],
    {},
    {"": {}},
]


def conversation(chance, sees):
    def content():
        parts = [text_part(chance.choice(TEXTS))]
        if sees and chance.random() < 0.4:
            parts.insert(chance.randrange(2), image_part(picture(chance.randint(1, 90), 30), "low"))
        return chance.choice([parts, chance.choice(TEXTS)])

    history = [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": content()},
    ]
    system = [{"role": "developer", "content": content()}]
    turns = chance.choice([[], [], system]) + chat(content())["messages"] + chance.choice([[], history])
    forced = {"tools": [TOOL], "tool_choice": chance.choice(["required", "none", TOOL])}
    return {"messages": turns} | chance.choice([{}, {}, forced])


def places(value):
    """Every (container, key) in a body."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def generated(chance, sees):
    if chance.random() < 0.6:
        route, body, own = "/v1/chat/completions", conversation(chance, sees), FOR_CHAT
    else:
        prompt = chance.choice([chance.choice(TEXTS), chance.sample(TEXTS, 2), [5, 6], [[7], [8, 9]]])
        route, body, own = "/v1/completions", {"prompt": prompt}, FOR_COMPLETIONS
    body |= {"seed": chance.randrange(1000)} | (chance.choice(CONSTRAINTS) if chance.random() < 0.4 else {})
    body |= {name: chance.choice(values) for name, values in (COMMON | own).items() if chance.random() < 0.2}
    body = copy.deepcopy(body)
    for _ in range(chance.choice([0, 0, 1, 1, 2])):
        container, key = chance.choice(list(places(body)))
        container[key] = copy.deepcopy(chance.choice(DAMAGE + TEXTS))
    if body.get("max_tokens") is None:
        body["max_tokens"] = 5  # or a reply would fill the context
    return route if chance.random() < 0.95 else "/tokenize", body


def status_of(server, route, body):
    response = server.post(route, data=json.dumps(body))
    assert response.status_code in (200, 400, 422), (body, response.text)
    if response.headers["Content-Type"] == "text/event-stream":
        *events, last = (line.removeprefix(b"data: ") for line in response.content.split(b"\n\n")[:-1])
        assert last == b"[DONE]"
        for event in map(json.loads, events):
            check(event, is_chunk=True)
            assert event.get("error", {}).get("type") != "server_error", (body, event)
    assert "request_quarantined" not in response.text, body
    return response.status_code


@pytest.mark.parametrize(("model", "seed"), [("qwen3", 1), ("mistral", 2), ("mllama", 3)])
def test_no_request_breaks_anything(request, model, seed):
    server, chance = request.getfixturevalue(model), random.Random(seed)
    before = server.status
    cases = [generated(chance, before["accepts_images"]) for _ in range(NUM_REQUESTS)]
    with ThreadPoolExecutor(6) as pool:
        counts = collections.Counter(pool.map(lambda case: status_of(server, *case), cases))
    assert min(counts[200], counts[400]) > NUM_REQUESTS / 4, "the generator has become one-sided"
    server.wait_until_idle()
    after = server.status
    assert after["totals"]["faults"] == before["totals"]["faults"]
    assert after["engines"][0]["pids"] == before["engines"][0]["pids"]
    assert set(after["guard_pids"]) >= set(before["guard_pids"])
