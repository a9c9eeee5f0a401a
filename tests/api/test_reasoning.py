"""A reasoning model's thought is kept apart from its answer."""

import pytest

from support.replies import chat
from support.scripted import ANSWER, THOUGHT

REASONING = "Two things to look up."


def test_a_thought_is_split_from_the_answer(scripted):
    message = scripted.answer(chat("Hi"))["choices"][0]["message"]
    deltas = [choice["delta"] for event in scripted.stream(chat("Hi")) for choice in event["choices"]]
    for name, text in [
        ("reasoning", REASONING),
        ("reasoning_content", REASONING),
        ("content", "".join(ANSWER)),
    ]:
        assert message[name] == "".join(delta.get(name, "") for delta in deltas) == text


def test_a_plain_completion_is_not_split(scripted):
    assert scripted.answer({"prompt": "Hi"})["choices"][0]["text"] == "".join(THOUGHT + ANSWER)


@pytest.mark.parametrize("fields", [{"guided_json": {"const": 7}}, {"guided_regex": "7"}])
def test_a_constraint_starts_after_the_thought(scripted, fields):
    message = scripted.answer(chat("Hi", seed=1, max_tokens=50, **fields))["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (REASONING, "7")


def test_a_thought_that_is_cut_short_is_no_answer(scripted):
    (choice,) = scripted.answer(chat("Hi", max_tokens=2, guided_regex="7"))["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Two things", "")
    assert choice["finish_reason"] == "length"


def test_a_thought_can_be_left_out(scripted):
    body = chat("Hi", include_reasoning=False)
    message = scripted.answer(body)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "".join(ANSWER), "refusal": None}
    assert "Two things" not in str(list(scripted.stream(body)))


def test_stop_strings_apply_only_after_the_thought(scripted):
    (choice,) = scripted.answer(chat("Hi", stop=["things", "moment"]))["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (REASONING, "One ")
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "moment")
