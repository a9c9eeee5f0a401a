"""From tokens to text: characters and stop strings that span tokens, streamed and not."""

import pytest

from support import oracle
from support.replies import chat, outcome_of, outcome_of_events

BODY = chat("Hi", seed=2, max_tokens=60, return_token_ids=True, logprobs=True)


def both_ways(server, body):
    """The whole reply's only choice, once it is known that a stream says the same."""
    whole, events = server.answer(body), list(server.stream(body))
    assert outcome_of_events(events) == outcome_of(whole)
    (choice,) = whole["choices"]
    streamed = [each["logprobs"] for event in events for each in event["choices"] if each["logprobs"]]
    entries = choice["logprobs"]["content"]
    assert [entry["bytes"] for part in streamed for entry in part["content"]] == [e["bytes"] for e in entries]
    assert len(entries) == len(choice["token_ids"]) == whole["usage"]["completion_tokens"]
    return choice


def spellings(choice):
    return [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]


@pytest.fixture(scope="module")
def letters(llama):
    """A body whose tokens are words and letters, and their texts."""
    tokenizer = oracle.load_tokenizer(llama.folder)
    texts = {token_id: tokenizer.decode([token_id]) for token_id in range(len(tokenizer))}
    words = [token_id for token_id, text in texts.items() if text[1:].isalpha() and text[2:].isascii()]
    body = BODY | {"allowed_token_ids": [i for i in words if texts[i].isascii()], "frequency_penalty": 2}
    return body, [each.decode() for each in spellings(both_ways(llama, body))]


@pytest.mark.parametrize("model", ["llama", "mistral"])
@pytest.mark.parametrize("seed", range(4))
def test_text_is_what_the_tokenizer_decodes(request, model, seed):
    server = request.getfixturevalue(model)
    choice = both_ways(server, BODY | {"seed": seed, "temperature": 0.7})
    decoded = oracle.load_tokenizer(server.folder).decode(choice["token_ids"], skip_special_tokens=True)
    assert choice["message"]["content"] == decoded


def test_a_first_word_keeps_its_space_only_where_it_continues_a_text(mistral):
    word = oracle.load_tokenizer(mistral.folder).convert_tokens_to_ids("▁the")
    fields = {"allowed_token_ids": [word], "max_tokens": 2}
    begun = [*chat("Hi")["messages"], {"role": "assistant", "content": "In"}]
    bodies = [chat("Hi"), {"prompt": "In"}, {"messages": begun, "continue_final_message": True}]
    texts = [outcome_of(mistral.answer(body | fields)).choices[0].text for body in bodies]
    assert texts == ["the the", " the the", " the the"]


@pytest.mark.parametrize("model", ["llama", "mistral"])
def test_characters_that_span_tokens_arrive_whole(request, model):
    text = "𓊝 ⛵ ñ\u2028𓊝"
    choice = both_ways(request.getfixturevalue(model), BODY | {"guided_choice": [text]})
    assert choice["message"]["content"] == text
    assert len(choice["token_ids"]) > len(text)


def test_a_character_that_is_cut_off_is_marked(llama):
    choice = both_ways(llama, BODY | {"guided_choice": ["𓊝"], "max_tokens": 1})
    assert (choice["message"]["content"], choice["finish_reason"]) == ("\ufffd", "length")


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_stop_string_across_three_tokens_cuts_text_usage_and_logprobs(llama, letters, keeps_stop):
    body, tokens = letters
    stop = tokens[9][-1] + tokens[10] + tokens[11][0]
    choice = both_ways(llama, body | {"stop": ["never", stop], "include_stop_str_in_output": keeps_stop})
    assert choice["message"]["content"] == "".join(tokens[:10])[:-1] + (stop if keeps_stop else "")
    assert (choice["finish_reason"], choice["stop_reason"], len(choice["token_ids"])) == ("stop", stop, 12)


def test_text_that_only_begins_like_a_stop_string_is_given_back(llama, letters):
    body, tokens = letters
    choice = both_ways(llama, body | {"stop": [tokens[3] + tokens[4] + "!", tokens[-1] + "!"]})
    assert (choice["message"]["content"], choice["finish_reason"]) == ("".join(tokens), "length")


def test_a_stop_string_does_not_count_before_min_tokens(llama, letters):
    body, tokens = letters
    stops = [tokens[2] + tokens[3], tokens[20] + tokens[21]]
    choice = both_ways(llama, body | {"stop": stops, "min_tokens": 10})
    assert choice["message"]["content"] == "".join(tokens[:20])


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_stop_token(llama, letters, keeps_stop):
    body, tokens = letters
    token_ids = both_ways(llama, body)["token_ids"]
    stop_id = token_ids[5]
    choice = both_ways(llama, body | {"stop_token_ids": [stop_id], "include_stop_str_in_output": keeps_stop})
    assert choice["message"]["content"] == "".join(tokens[: token_ids.index(stop_id) + keeps_stop])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop_id)


@pytest.mark.parametrize(("skips", "text"), [(True, ""), (False, "<|im_start|>" * 2)])
def test_special_tokens_are_shown_only_on_request(llama, skips, text):
    marker = oracle.load_tokenizer(llama.folder).convert_tokens_to_ids("<|im_start|>")
    fields = {"allowed_token_ids": [marker], "max_tokens": 2, "skip_special_tokens": skips}
    assert both_ways(llama, BODY | fields)["message"]["content"] == text


def test_each_choice_of_each_prompt_stops_by_itself(llama):
    body = {
        "prompt": ["One", "Two"],
        "n": 3,
        "seed": 1,
        "stop": "e",
        "max_tokens": 50,
        "return_token_ids": True,
    }
    outcome = outcome_of(llama.answer(body))
    assert outcome == outcome_of_events(llama.stream(body))
    assert len({len(choice.token_ids) for choice in outcome.choices}) > 1
    assert outcome.completion_tokens == sum(len(choice.token_ids) for choice in outcome.choices)
    assert outcome.choices[3:] == outcome_of(llama.answer(body | {"prompt": "Two"})).choices
