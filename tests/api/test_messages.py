"""Anthropic's Messages API, through the `anthropic` package on its default settings."""

import json

import anthropic
import pytest
import requests
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from support.pictures import image_part, picture
from support.replies import text_part

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"name": "weather", "description": "The sky", "input_schema": CITY},
    {"name": "tide", "input_schema": CITY},
]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
EVENTS = TypeAdapter(RawMessageStreamEvent)


def client_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key or "none")


def request_for(server, **fields):
    model = server.get("/v1/models").json()["data"][0]["id"]
    return {"model": model, "max_tokens": 20, "messages": HI, "extra_body": {"seed": 1}} | fields


def create(server, **fields):
    return client_of(server).messages.create(**request_for(server, **fields))


def post(server, route="/v1/messages", **fields):
    body = {"max_tokens": 20, "messages": HI} | fields
    return requests.post(server.url + route, json=body, headers={"x-api-key": server.key or ""}, timeout=60)


def events_of(response):
    for event in response.content.decode().split("\n\n")[:-1]:
        name, data = event.split("\n")
        assert name == f"event: {json.loads(data.removeprefix('data: '))['type']}"
        yield json.loads(data.removeprefix("data: "))


def said(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def image_block():
    data = image_part(picture(40, 40))["image_url"]["url"].partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def loop(*content, **more):
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(content), **more}
    return [*HI, {"role": "assistant", "content": [USE]}, user(result)]


def test_thinking_text_and_calls_are_the_same_whole_and_streamed(scripted):
    request = request_for(scripted, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    whole = client_of(scripted).messages.create(**request)
    thought, text, *calls = whole.content
    assert (thought.thinking, text.text, whole.stop_reason) == (
        "Two things to look up.",
        "One moment.",
        "tool_use",
    )
    assert [(call.name, call.input) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("tide", {"city": "Cork"}),
    ]
    with client_of(scripted).messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == "One moment."
        assert said(stream.get_final_message()) == said(whole)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain."} for call in calls]
    again = [*HI, {"role": "assistant", "content": whole.content}, user(*results)]
    assert create(scripted, tools=TOOLS, messages=again).stop_reason == "tool_use"


def test_the_wire_format(scripted):
    Message.model_validate_json(post(scripted, tools=TOOLS).content, strict=True)
    events = [each for each in events_of(post(scripted, tools=TOOLS, stream=True)) if each["type"] != "ping"]
    for event in events:
        EVENTS.validate_json(json.dumps(event), strict=True)
    frame = [(each["type"], each.get("index")) for each in events if each["type"] != "content_block_delta"]
    blocks = [(f"content_block_{end}", index) for index in range(4) for end in ("start", "stop")]
    assert frame == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "adaptive", "display": "omitted"}}, {"include_reasoning": False}]
)
def test_a_thought_can_be_left_out(scripted, fields):
    assert [block["type"] for block in post(scripted, **fields).json()["content"]] == ["text"]


def test_how_a_reply_ends(scripted, mistral):
    assert create(scripted).stop_reason == "end_turn"
    assert create(scripted, max_tokens=2).stop_reason == "max_tokens"
    stopped = create(scripted, stop_sequences=["moment"])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One ",
        "stop_sequence",
        "moment",
    )
    messages = [user(text_part("7" * 4070))]
    full = post(mistral, messages=messages, max_tokens=4000, ignore_eos=True).json()
    assert full["stop_reason"] == "model_context_window_exceeded"
    assert sum(full["usage"].values()) == 4096


def test_a_request_is_the_chat_that_it_stands_for(llama):
    messages = loop(text_part("No such city."), is_error=True)
    messages += [user(text_part("Go on.")), {"role": "assistant", "content": "Well,"}]
    call = {"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    turns = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error:\nNo such city."},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "Well,"},
    ]
    tools = [{"function": {"name": "weather", "description": "The sky", "parameters": CITY}}]
    sampling = {"seed": 3, "temperature": 0.8, "top_k": 9, "max_tokens": 12, "return_token_ids": True}
    expected = llama.answer({"messages": turns, "tools": tools, "continue_final_message": True} | sampling)
    fields = {"system": "Be brief.", "messages": messages, "tools": TOOLS[:1]}
    assert post(llama, **fields, **sampling).json()["token_ids"] == expected["choices"][0]["token_ids"]
    count = client_of(llama).messages.count_tokens(model="boat", **fields)
    assert count.input_tokens == expected["usage"]["prompt_tokens"]


def test_a_chosen_tool_and_an_output_format_are_enforced(llama):
    class Vote(BaseModel):
        aye: bool

    tools = [*TOOLS, {"name": "vote", "input_schema": Vote.model_json_schema()}]
    (call,) = create(llama, tools=tools, tool_choice={"type": "tool", "name": "vote"}, max_tokens=200).content
    assert (call.name, set(call.input)) == ("vote", {"aye"})
    parsed = client_of(llama).messages.parse(**request_for(llama, max_tokens=200), output_format=Vote)
    assert isinstance(parsed.parsed_output, Vote)


def test_what_a_coding_agent_sends_works_and_is_cached_despite_its_billing_header(llama):
    def ask(checksum):
        header = f"x-anthropic-billing-header: cc_version=2.1.37; cc_entrypoint=cli; cch={checksum};"
        rules = text_part("Mind the rigging. " * 60) | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        fields = request_for(
            llama,
            system=[text_part(header), rules],
            messages=[*HI, {"role": "system", "content": "It is Friday."}],
            tools=[SEARCH, *TOOLS],
            metadata={"user_id": "ann"},
            thinking={"type": "adaptive"},
            output_config={"effort": "max"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["claude-code-20250219", "context-management-2025-06-27"],
        )
        return client_of(llama).beta.messages.create(**fields).usage

    first, second = ask("1a2b3"), ask("ffffffff")
    assert second.cache_read_input_tokens > 10 * second.input_tokens
    assert (
        first.input_tokens + first.cache_read_input_tokens
        == second.input_tokens + second.cache_read_input_tokens
    )
    logged = {record["field"] for record in llama.logged("unknown field ignored")}
    assert "server_tool_web_search" in logged
    assert "context_management" not in logged


def test_images_reach_the_model_from_a_user_and_from_a_tool(mllama):
    def cost(messages):
        request = {"model": request_for(mllama)["model"], "system": "Be brief.", "messages": messages}
        usage = create(mllama, max_tokens=1, **request).usage
        total = usage.input_tokens + usage.cache_read_input_tokens
        assert client_of(mllama).messages.count_tokens(**request).input_tokens == total
        return total

    assert cost([user(image_block(), image_block())]) == cost([user(image_block())]) + 1
    assert (
        cost(loop(image_block(), text_part("A"), image_block()))
        == cost(loop(image_block(), text_part("A"))) + 1
    )


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "boat"}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n"),
        ({"stop_sequences": ["a", ""]}, "stop_sequences[1]"),
        ({"system": "A", "messages": [user({"type": "text"})]}, "messages[0].content[0].text"),
        ({"system": "A", "messages": loop(PDF)}, "messages[2].content[0].content[0].source.type"),
        ({"messages": [user(USE)]}, "messages[0].content[0].type"),
        ({"system": "A", "messages": loop()[:2]}, "messages[1]"),
        ({"tools": [SEARCH, {"name": "a b", "input_schema": CITY}]}, "tools[1].name"),
        ({"tools": [SEARCH, {"name": "a", "input_schema": BAD_SCHEMA}]}, "tools[1].input_schema"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}},
            "output_config.format.schema",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_a_refusal_names_the_callers_own_field(llama, fields, param):
    response = post(llama, **fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    error = response.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


def test_a_damaged_image_is_named_by_its_block(mllama):
    damaged = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    error = post(mllama, system="A", messages=loop(text_part("See:"), damaged)).json()["error"]
    assert error["param"] == "messages[2].content[0].content[1].source"
    assert error["message"].startswith(error["param"])


def test_models_are_listed_with_anthropics_key_header_and_fields(mistral):
    models = client_of(mistral).models
    (model,) = models.list()
    ModelInfo.model_validate_json(model.to_json(), strict=True)
    (plain,) = mistral.get("/v1/models").json()["data"]
    assert (model.id, model.max_input_tokens) == (plain["id"], plain["max_model_len"])
    assert models.retrieve(model.id) == model
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=mistral.url, api_key="wrong").models.list()


def test_each_failure_has_anthropics_shape(mistral):
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        anthropic.Anthropic(base_url=mistral.url, api_key="wrong").messages.create(**request_for(mistral))
    assert anthropic.Anthropic(base_url=mistral.url, auth_token=mistral.key).messages.create(
        **request_for(mistral)
    )
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(mistral, model="claude")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client_of(mistral).messages.batches.list()
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(mistral, messages=[user(text_part("7" * 5000))])


def test_a_failure_in_a_stream_is_an_error_event(llama):
    output_config = {"format": {"type": "json_schema", "schema": {"const": "a|b"}}}
    request = request_for(llama, output_config=output_config, stop_sequences=["|"])
    with (
        pytest.raises(anthropic.APIStatusError, match=r"does not satisfy output_config\.format\.schema"),
        client_of(llama).messages.stream(**request) as stream,
    ):
        stream.until_done()


def test_a_stream_goes_on_through_a_crash(llama):
    essay = {"type": "object", "properties": {"text": {"type": "string", "minLength": 900, "maxLength": 900}}}
    tools = [{"name": "write", "input_schema": essay | {"required": ["text"]}}]
    request = request_for(llama, tools=tools, tool_choice={"type": "tool", "name": "write"}, max_tokens=1000)
    undisturbed, resumed = client_of(llama).messages.create(**request), llama.status["totals"]["resumed"]
    with client_of(llama).messages.stream(**request) as stream:
        next(event for event in stream if event.type == "input_json")
        llama.kill_engine()
        assert said(stream.get_final_message()) == said(undisturbed)
    assert llama.status["totals"]["resumed"] == resumed + 1
    assert len(undisturbed.content[0].input["text"]) == 900
