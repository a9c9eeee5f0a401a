"""Tool calls on the wire: forced on random models, and offered freely by a scripted one."""

import json

import pytest

from support import oracle
from support.replies import chat, outcome_of, outcome_of_events
from support.scripted import ANSWER, THOUGHT

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Cork"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "tide")]


def both_ways(server, body):
    outcome = outcome_of(server.answer(body))
    assert outcome_of_events(server.stream(body)) == outcome
    return outcome.choices


def assert_counted_from_zero(server, body, num_calls):
    choices = [choice for event in server.stream(body) for choice in event["choices"]]
    parts = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    starts = [part for part in parts if "id" in part]
    assert [start["index"] for start in starts] == list(range(num_calls))
    assert [part["index"] for part in parts] == sorted(part["index"] for part in parts)
    assert len({start["id"] for start in starts}) == num_calls


def test_a_model_that_chooses_to_call(scripted):
    body = chat("Hi", tools=TOOLS)
    (choice,) = both_ways(scripted, body)
    assert (choice.text, choice.finish_reason) == ("One moment.", "tool_calls")
    assert choice.calls == [["weather", '{"city": "Oslo"}'], ["tide", '{"city": "Cork"}']]
    assert_counted_from_zero(scripted, body, 2)


def test_a_strict_tool_holds_a_model_that_chooses_to_call_it(scripted):
    only_bergen = CITY | {"properties": {"city": {"const": "Bergen"}}}
    tools = [{"function": {"name": "weather", "parameters": only_bergen, "strict": True}}]
    (choice,) = both_ways(
        scripted, chat("Hi", tools=tools, seed=1, max_tokens=200, parallel_tool_calls=False)
    )
    assert [(name, json.loads(text)) for name, text in choice.calls] == [("weather", {"city": "Bergen"})]


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_is_text(scripted, fields):
    (choice,) = both_ways(scripted, chat("Hi", **fields))
    assert (choice.text, choice.calls, choice.finish_reason) == ("".join(ANSWER), [], "stop")


def test_a_call_that_is_cut_short_shows_no_syntax(scripted):
    (choice,) = both_ways(scripted, chat("Hi", tools=TOOLS, max_tokens=len(THOUGHT) + 2))
    assert (choice.text, choice.calls, choice.finish_reason) == ("One moment.", [], "length")


@pytest.mark.parametrize("max_tokens", [3, 6, 20])
def test_a_required_call_that_is_cut_short_shows_no_syntax(llama, max_tokens):
    body = chat(
        "Hi", tools=TOOLS[:1], tool_choice="required", seed=1, max_tokens=max_tokens, min_tokens=max_tokens
    )
    (choice,) = both_ways(llama, body)
    assert (choice.text, choice.finish_reason) == ("", "length")


def test_a_broken_call_is_content_unless_a_stream_has_begun_it(scripted):
    body = chat("Hi", tools=TOOLS, stop=["slo"])
    (choice,) = outcome_of(scripted.answer(body)).choices
    text = "".join(ANSWER).partition("slo")[0]
    assert (choice.text, choice.calls, choice.finish_reason) == (text, [], "stop")
    assert list(scripted.stream(body))[-1]["error"]["code"] == "schema_violation"


@pytest.mark.parametrize("model", ["llama", "mistral", "mllama"])
@pytest.mark.parametrize(
    ("fields", "names", "counts"),
    [
        ({"tool_choice": "required", "min_tokens": 100}, {"weather", "tide"}, range(2, 33)),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "tide"}, [1]),
        ({"tool_choice": {"type": "function", "function": {"name": "tide"}}}, {"tide"}, [1]),
    ],
)
def test_any_model_can_be_made_to_call(request, model, fields, names, counts):
    server = request.getfixturevalue(model)
    eager_to_end = {oracle.load_tokenizer(server.folder).eos_token_id: 100}
    body = chat("Hi", tools=TOOLS, seed=1, max_tokens=400, logit_bias=eager_to_end) | fields
    (choice,) = both_ways(server, body)
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
    assert len(choice.calls) in counts
    for name, arguments in choice.calls:
        assert name in names
        assert json.loads(arguments) in ({"city": "Oslo"}, {"city": "Cork"})
    assert_counted_from_zero(server, body, len(choice.calls))


def test_the_log_says_when_the_format_is_unknown(mistral, scripted):
    def says_so(server):
        return any("no known format of tool calls" in line for line in list(server.lines))

    assert says_so(mistral)
    assert not says_so(scripted)
