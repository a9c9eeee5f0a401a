"""The Responses API on a real server: against chat, through its stored routes, and with real clients."""

import asyncio
import itertools
import json
import re

import agents
import openai
import pytest
from pydantic import BaseModel

from selfright.contract.errors import Refusal
from selfright.guards.apis.responses.compaction import parse_compaction
from selfright.guards.apis.responses.request import parse
from support.conformance import check
from support.pictures import data_url, image_part, red_circle
from support.replies import chat
from support.responses import (
    ROUTE,
    assert_in_sequence,
    comparable,
    create,
    follow,
    long_reply,
    stream,
    text_of,
)
from support.scripted import ANSWER

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
TIDE = {"type": "function", "name": "tide", "parameters": CITY}
SAMPLED = {"seed": 3, "temperature": 1}
SHORT = SAMPLED | {"max_output_tokens": 12}
# What the Open Responses specification requires of a response, beyond OpenAI's schema.
OPEN_RESPONSES_FIELDS = {
    *("completed_at", "previous_response_id", "truncation", "text", "presence_penalty", "frequency_penalty"),
    *("top_logprobs", "reasoning", "usage", "max_output_tokens", "max_tool_calls", "store", "background"),
    *("service_tier", "safety_identifier", "prompt_cache_key", "status"),
}


def said(role, content, **fields):
    return {"type": "message", "role": role, "content": content, **fields}


def assert_same_as_chat(server, response, messages, **fields):
    answer = server.answer(SAMPLED | {"messages": messages, "max_tokens": 12} | fields)
    assert text_of(response) == (answer["choices"][0]["message"]["content"] or "")
    assert response["usage"]["input_tokens"] == answer["usage"]["prompt_tokens"]
    assert response["usage"]["output_tokens"] == answer["usage"]["completion_tokens"]


def test_a_stream_and_a_whole_response_equal_chat(llama):
    body = SHORT | {"instructions": "Be brief.", "input": "Hi", "metadata": {"trip": "7"}}
    whole, events = create(llama, body), list(stream(llama, body))
    assert_same_as_chat(llama, whole, [said("system", "Be brief."), said("user", "Hi")])
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (whole["metadata"], whole["model"]) == ({"trip": "7"}, "boat")
    assert_in_sequence(events)
    assert [kind.removeprefix("response.") for kind, _ in itertools.groupby(e["type"] for e in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert "".join(event.get("delta", "") for event in events) == text_of(whole)
    assert comparable(events[-1]["response"]) == comparable(whole)
    assert llama.get(f"{ROUTE}/{events[0]['response']['id']}").json() == events[-1]["response"]


def test_logprobs_are_those_of_chat(llama):
    events = list(stream(llama, SHORT | {"input": "Hi", "top_logprobs": 2}))
    answer = llama.answer(chat("Hi", max_tokens=12, logprobs=True, top_logprobs=2, **SAMPLED))
    scores = events[-1]["response"]["output"][0]["content"][0]["logprobs"]
    expected = answer["choices"][0]["logprobs"]["content"]
    assert [each["bytes"] for each in scores] == [each["bytes"] for each in expected]
    assert [each["logprob"] for each in scores] == pytest.approx(
        [each["logprob"] for each in expected], abs=1e-4
    )
    assert [each for event in events if "delta" in event for each in event["logprobs"]] == scores


def test_an_image_is_seen_and_stays_in_the_conversation(mllama):
    parts = [
        {"type": "input_image", "image_url": data_url(red_circle())},
        {"type": "input_text", "text": "Eh?"},
    ]
    first = create(mllama, SHORT | {"input": [said("user", parts)]})
    messages = [said("user", [image_part(red_circle()), {"type": "text", "text": "Eh?"}])]
    assert_same_as_chat(mllama, first, messages)
    second = create(mllama, SHORT | {"input": "And?", "previous_response_id": first["id"]})
    assert_same_as_chat(mllama, second, [*messages, said("assistant", text_of(first)), said("user", "And?")])
    parts[0]["image_url"] = "data:image/png;base64,AAAA"
    error = create(mllama, {"input": [said("user", "Look."), said("user", parts)]}, 400)["error"]
    assert (error["code"], error["param"]) == ("invalid_image", "input[1].content[0].image_url")


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_thought_text_and_calls_are_items_in_order(scripted, summary):
    body = {"input": "Go.", "tools": [WEATHER, TIDE], "reasoning": {"summary": summary}, "temperature": 0}
    events = list(stream(scripted, body))
    assert_in_sequence(events)
    response = events[-1]["response"]
    thought, message, *calls = response["output"]
    assert [part["text"] for part in thought["summary" if summary else "content"]] == [
        "Two things to look up."
    ]
    assert (response["status"], message["content"][0]["text"]) == ("completed", "One moment.")
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("tide", {"city": "Cork"}),
    ]
    assert (
        0
        < response["usage"]["output_tokens_details"]["reasoning_tokens"]
        < response["usage"]["output_tokens"]
    )
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response[
        "output"
    ]

    # Sent back whole, by reference or through the previous response, the items make the same prompt.
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "Fine"} for call in calls
    ]
    references = [{"type": "item_reference", "id": item["id"]} for item in response["output"]]
    follow_ups = [
        create(scripted, body | fields)
        for fields in (
            {"input": [said("user", "Go."), *response["output"], *results], "store": False},
            {"input": [said("user", "Go."), *references, *results]},
            {"input": results, "previous_response_id": response["id"]},
        )
    ]
    (num_tokens,) = {each["usage"]["input_tokens"] for each in follow_ups}
    assert num_tokens > response["usage"]["input_tokens"]
    listed = scripted.get(f"{ROUTE}/{follow_ups[2]['id']}/input_items?order=asc").json()["data"]
    assert [item["type"] for item in listed] == [
        item["type"] for item in [said("", ""), *response["output"], *results]
    ]


def test_a_custom_tool_in_a_namespace_follows_its_regex(llama):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r'say "[a-z]{3}"\n'}
    custom = {"type": "custom", "name": "shell", "format": grammar}
    tools = [{"type": "namespace", "name": "deck", "description": "On deck.", "tools": [custom]}]
    body = SAMPLED | {"input": "Go.", "tools": tools, "tool_choice": {"type": "custom", "name": "shell"}}
    events = list(stream(llama, body))
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["name"], call["namespace"]) == ("custom_tool_call", "shell", "deck")
    assert re.fullmatch(grammar["definition"], call["input"])
    assert "".join(event.get("delta", "") for event in events) == call["input"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Said."}
    again = create(llama, SHORT | {"input": [result], "previous_response_id": events[0]["response"]["id"]})
    assert llama.get(f"{ROUTE}/{again['id']}/input_items").json()["data"][1] == call


def test_what_a_coding_agent_sends_is_served_and_hosted_tools_are_left_out(mistral):
    """Its template insists that roles alternate."""
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    tools = [WEATHER | {"strict": False}, {"type": "custom", "name": "apply_patch", "format": grammar}]
    body = SHORT | {
        "instructions": "You write code.",
        "input": [
            said(role, [{"type": "input_text", "text": "Hi"}]) for role in ("developer", "user", "user")
        ],
        "tool_choice": "auto",
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"window": "1"},
        "text": {"verbosity": "low"},
    }
    plain = create(mistral, body | {"tools": tools})
    for _ in range(2):
        hosted = create(mistral, body | {"tools": [{"type": "web_search"}, *tools]})
        assert comparable(hosted) == comparable(plain)
    assert [tool["name"] for tool in plain["tools"]] == ["weather", "apply_patch"]
    assert mistral.get(f"{ROUTE}/{plain['id']}", headers={"X-Request-Id": "unstored"}).status_code == 404
    mistral.records_of("unstored")
    assert [record["tool"] for record in mistral.logged("hosted tool left out")] == ["web_search"]


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"input": None}, "invalid_value", "input"),
        ({"input": [said("user", 5)]}, "invalid_value", "input[0].content"),
        ({"input": [said("captain", "Hi")]}, "invalid_value", "input[0].role"),
        (
            {"input": [said("user", "Hi"), said("user", [{"type": "input_text"}])]},
            "invalid_value",
            "input[1].content[0].text",
        ),
        (
            {"input": [said("user", [{"type": "input_file"}])]},
            "unsupported_parameter",
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "web_search_call"}]}, "unsupported_parameter", "input[0].type"),
        (
            {"input": [{"type": "function_call", "name": "f", "arguments": ""}]},
            "invalid_value",
            "input[0].call_id",
        ),
        ({"input": "word " * 20000}, "context_length_exceeded", "input"),
        ({"max_output_tokens": 10**6}, "context_length_exceeded", "max_output_tokens"),
        ({"max_output_tokens": 0}, "invalid_value", "max_output_tokens"),
        ({"max_tokens": 5}, "unsupported_parameter", "max_tokens"),
        ({"n": 2}, "unsupported_parameter", "n"),
        ({"top_k": 0.5}, "invalid_value", "top_k"),
        ({"truncation": "auto"}, "unsupported_parameter", "truncation"),
        ({"conversation": "conv_1"}, "unsupported_parameter", "conversation"),
        ({"background": True, "store": False}, "invalid_value", "store"),
        ({"previous_response_id": "resp_0"}, "previous_response_not_found", "previous_response_id"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "invalid_value", "tools[0].name"),
        ({"tools": [{"type": "mcp"}, WEATHER, WEATHER]}, "invalid_value", "tools[2].name"),
        (
            {"tools": [{"type": "mcp"}, WEATHER | {"parameters": {"type": 5}}]},
            "invalid_schema",
            "tools[1].parameters",
        ),
        ({"tool_choice": {"type": "web_search"}}, "unsupported_parameter", "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "invalid_value", "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "invalid_value", "text.format.schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}},
            "invalid_schema",
            "text.format.schema",
        ),
    ],
)
def test_a_refusal_names_the_callers_own_field(llama, fields, code, param):
    error = create(llama, {"input": "Hi"} | fields, 400)["error"]
    assert (error["code"], error["param"]) == (code, param)
    if param != "max_tokens":
        assert not re.search(r"messages\[|max_tokens|response_format|\.function\b", error["message"])


def test_only_the_key_that_made_a_response_can_use_it(mistral):
    response = create(mistral, SHORT | {"input": "Hi"})
    other, route = {"Authorization": "Bearer second-secret"}, f"{ROUTE}/{response['id']}"
    for method, suffix in [
        ("GET", ""),
        ("GET", "?stream=true"),
        ("GET", "/input_items"),
        ("POST", "/cancel"),
        ("DELETE", ""),
    ]:
        assert mistral.request(method, route + suffix, other).json()["error"]["code"] == "response_not_found"
    create(mistral, {"input": "Hi", "previous_response_id": response["id"]}, 400, headers=other)
    error = create(mistral, {"input": [{"id": response["output"][0]["id"]}]}, 404, headers=other)["error"]
    assert error["param"] == "input[0].id"
    assert mistral.get(route).json() == response


def test_each_reference_to_a_stored_item_counts_towards_the_size_of_the_request():
    item = json.dumps(said("user", "Hi", padding="x" * 2**23)).encode()
    with pytest.raises(Refusal, match=r"Up to input\[15\], the stored items"):
        parse({"input": [{"id": "large"}] * 20}).translate({"large": [item]})


def test_input_items_are_paged_and_outlive_the_response_before(llama):
    turns = [said("assistant" if number % 2 else "user", str(number), id="same") for number in range(5)]
    first = create(llama, SHORT | {"input": turns})
    second = create(llama, SHORT | {"input": "6", "previous_response_id": first["id"]})
    llama.client.responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        llama.client.responses.retrieve(first["id"])
    expected = [*"01234", text_of(first), "6"]
    for order, texts in [("asc", expected), ("desc", expected[::-1])]:
        items = llama.client.responses.input_items.list(second["id"], limit=2, order=order)
        assert [item.content[0].text for item in items] == texts
    for query in ["/input_items?limit=0", "/input_items?after=x", "?stream=true", "?starting_after=1"]:
        assert llama.get(f"{ROUTE}/{second['id']}{query}").status_code == 400


def test_a_background_response_goes_on_alone_and_is_read_from_any_point(llama):
    expected = text_of(create(llama, long_reply(200)))
    stop = expected[len(expected) // 2 :][:8]
    queued = create(llama, long_reply(200, background=True, stop=stop))
    assert queued["status"] == "queued"
    llama.wait_until_idle()
    events = list(follow(llama, queued["id"]))
    assert_in_sequence(events)
    assert [event["type"] for event in events[:3]] == [
        "response.created",
        "response.queued",
        "response.in_progress",
    ]
    assert text_of(events[-1]["response"]) == expected[: expected.index(stop)]
    assert llama.get(f"{ROUTE}/{queued['id']}").json() == events[-1]["response"]
    for after in (0, 1, 17, len(events) - 2, len(events) - 1, 10**6):
        assert list(follow(llama, queued["id"], after)) == events[after + 1 :]
    assert comparable(list(stream(llama, long_reply(200, background=True, stop=stop)))) == comparable(events)
    with llama.client.responses.stream(response_id=queued["id"], starting_after=9) as helper:
        assert next(iter(helper)).sequence_number == 10
        assert helper.get_final_response().output_text == text_of(events[-1]["response"])


@pytest.mark.parametrize("background", [False, True])
def test_a_reply_that_breaks_its_schema_fails(llama, background):
    text = {"format": {"type": "json_schema", "name": "place", "schema": CITY}}
    events = list(
        stream(llama, SAMPLED | {"input": "Hi", "text": text, "stop": "city", "background": background})
    )
    assert_in_sequence(events)
    assert (events[-2]["code"], events[-2]["param"]) == ("schema_violation", "text.format.schema")
    assert events[-1]["response"]["status"] == "failed"
    follow_up = {"input": "And?", "previous_response_id": events[0]["response"]["id"]}
    assert "failed" in create(llama, follow_up, 400)["error"]["message"]
    assert llama.get(f"{ROUTE}/{events[0]['response']['id']}").json() == events[-1]["response"]


def test_cancelling_deleting_and_hanging_up_stop_the_work(llama):
    cancelled, deleted, left = (
        stream(llama, long_reply(8000, background=each)) for each in (True, True, False)
    )
    heard = list(itertools.islice(cancelled, 10))
    response_id = heard[0]["response"]["id"]
    assert (
        create(llama, {"input": "Hi", "previous_response_id": response_id}, 400)["error"]["code"]
        == "invalid_value"
    )
    response = llama.post(f"{ROUTE}/{response_id}/cancel").json()
    heard += cancelled
    assert_in_sequence(heard)
    assert (response["status"], response) == ("cancelled", heard[-1]["response"])
    assert text_of(response) == "".join(event.get("delta", "") for event in heard)
    assert llama.post(f"{ROUTE}/{response_id}/cancel").json() == response

    llama.client.responses.delete(next(deleted)["response"]["id"])
    deleted.close()
    response_id = next(left)["response"]["id"]
    left.close()
    llama.wait_until_idle()
    assert llama.get(f"{ROUTE}/{response_id}").json()["status"] == "cancelled"


def test_a_time_limit_ends_a_background_response(llama):
    queued = create(llama, long_reply(8000, background=True), headers={"X-Selfright-Timeout": "1"})
    with llama.frozen():
        events = list(follow(llama, queued["id"]))
    assert_in_sequence(events)
    assert events[-1]["response"]["error"]["selfright_code"] == "request_timeout"


@pytest.mark.parametrize(
    "conversation",
    [
        [said("user", "Greet me.")],
        [said("system", "Talk like a sailor."), said("user", "Greet me.")],
        [said("user", "I am Ada."), said("assistant", "Hello."), said("user", "Who am I?")],
        [
            said("assistant", "Hm.", phase="commentary"),
            said("assistant", "4", phase="final_answer"),
            said("user", "Eh?"),
        ],
    ],
)
def test_the_plain_cases_of_open_responses(scripted, conversation):
    body = {"input": conversation, "temperature": 0}
    snapshots = [event["response"] for event in stream(scripted, body) if "response" in event]
    for response in [*snapshots, create(scripted, body)]:
        assert response.keys() >= OPEN_RESPONSES_FIELDS
    assert (response["status"], bool(response["output"])) == ("completed", True)


def test_a_compacted_conversation_is_the_users_messages_and_a_summary(scripted):
    model = scripted.client.models.list().data[0].id
    first = create(scripted, {"input": "We sail on Tuesday.", "temperature": 0})
    compacted = scripted.client.responses.compact(
        model=model, previous_response_id=first["id"], input="Early."
    )
    *kept, summary = compacted.to_dict(warnings=False)["output"]
    assert [item["content"][0]["text"] for item in kept] == ["We sail on Tuesday.", "Early."]
    assert (compacted.object, summary["type"]) == ("response.compaction", "compaction")
    with_summary, without = (create(scripted, SHORT | {"input": items}) for items in ([*kept, summary], kept))
    assert with_summary["usage"]["input_tokens"] > without["usage"]["input_tokens"] + len(ANSWER)
    assert scripted.get(f"{ROUTE}/{with_summary['id']}/input_items").json()["data"][0]["type"] == "compaction"
    assert scripted.post(f"{ROUTE}/compact", {"input": "Hi"}).json()["error"]["param"] == "model"
    error = create(scripted, {"input": [summary | {"encrypted_content": "gAAA-_"}]}, 400)["error"]
    assert error["param"] == "input[0].encrypted_content"


def test_compaction_keeps_a_salted_conversation_out_of_the_shared_cache():
    assert parse_compaction({"model": "boat", "input": "Hi", "cache_salt": "ann"}).request.cache_salt == "ann"


class Vessel(BaseModel):
    is_afloat: bool


def test_the_openai_helpers_go_through_a_crash(mistral):
    client, restarts = mistral.client, mistral.restarts
    ask = {"model": mistral.get("/v1/models").json()["data"][0]["id"], "input": "Hi", "text_format": Vessel}
    expected = client.responses.parse(**ask, extra_body=SAMPLED).output_parsed
    mistral.post("/admin/faults", {"kind": "abort", "phase": "decode"}).raise_for_status()
    with client.responses.stream(**ask, extra_body=SAMPLED) as helper:
        for event in helper:
            if event.type == "response.output_item.done":
                check(event.to_dict())
        assert helper.get_final_response().output_parsed == expected
    assert (type(expected), mistral.restarts) == (Vessel, restarts + 1)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_agent_calls_a_tool_and_answers_through_a_crash(mistral, monkeypatch, is_streamed):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mistral.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", mistral.key)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents.set_tracing_disabled(True)
    asked, restarts = [], mistral.restarts

    @agents.function_tool
    def sound(is_deep: bool) -> str:
        """Measures the depth."""
        asked.append(is_deep)
        mistral.post("/admin/faults", {"kind": "abort", "phase": "decode"}).raise_for_status()
        return "Six fathoms."

    async def run():
        # Random weights call a tool only if they must.
        settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, extra_body=SAMPLED)
        name = mistral.get("/v1/models").json()["data"][0]["id"]
        async with openai.AsyncOpenAI() as client:
            model = agents.OpenAIResponsesModel(name, client)
            agent = agents.Agent(
                "Pilot", tools=[sound], model=model, model_settings=settings, output_type=Vessel
            )
            if not is_streamed:
                return await agents.Runner.run(agent, "How deep?")
            result = agents.Runner.run_streamed(agent, "How deep?")
            assert [event async for event in result.stream_events()]
            return result

    assert isinstance(asyncio.run(run()).final_output, Vessel)
    assert mistral.restarts == restarts + len(asked) > restarts
