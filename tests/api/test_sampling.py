"""Each sampling field has the effect that transformers' processors, or plain arithmetic, say that it has."""

import collections
import json

import pytest
import torch
import transformers as hf

from support import oracle
from support.replies import chat, outcome_of, together

PROMPT = "The lifeboat left the harbour"


def choices(server, **fields):
    body = {"prompt": PROMPT, "return_token_ids": True, "seed": 1} | fields
    return server.answer(body)["choices"]


def greedy_ids(server, **fields):
    return choices(server, **{"temperature": 0, "max_tokens": 40} | fields)[0]["token_ids"]


def logits_after(server, token_ids):
    with torch.no_grad():
        return oracle.load_model(server.folder)(torch.tensor([token_ids])).logits[0]


def assert_greedy_under(server, adjust, **fields):
    """`adjust(logits, prompt_ids, output_ids)` is the truth about the fields."""
    (choice,) = choices(server, temperature=0, max_tokens=120, **fields)
    prompt_ids, output_ids = choice["prompt_token_ids"], choice["token_ids"]
    rows = logits_after(server, prompt_ids + output_ids)[len(prompt_ids) - 1 : -1]
    assert rows.argmax(-1).tolist() != output_ids, "the fields changed nothing, so this proves nothing"
    assert [adjust(row, prompt_ids, output_ids[:i]).argmax() for i, row in enumerate(rows)] == output_ids


def assert_drawn_through(server, warpers, **fields):
    """512 first tokens: none that is excluded, and the others as often as they should be."""
    drawn = [c for seed in range(4) for c in choices(server, max_tokens=1, n=128, seed=seed, **fields)]
    logits = logits_after(server, drawn[0]["prompt_token_ids"])[-1:]
    expected = len(drawn) * hf.LogitsProcessorList(warpers)(None, logits)[0].softmax(-1)
    counts = torch.bincount(torch.tensor([each["token_ids"][0] for each in drawn]), minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()
    assert (counts[expected > 8] > 0).all()


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({"top_k": -1}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"temperature": 2}, [hf.TemperatureLogitsWarper(2.0)]),
        ({"top_k": 3}, [hf.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.1}, [hf.MinPLogitsWarper(0.1)]),
        (
            {"temperature": 3, "top_k": 12, "top_p": 0.6},
            [hf.TemperatureLogitsWarper(3.0), hf.TopKLogitsWarper(12), hf.TopPLogitsWarper(0.6)],
        ),
    ],
)
def test_tokens_are_drawn_as_the_fields_say(llama, fields, warpers):
    assert_drawn_through(llama, warpers, **fields)


def test_the_generation_config_gives_the_defaults(qwen3):
    config = json.loads((qwen3.folder / "generation_config.json").read_text())
    defaults = {name: config[name] for name in ("temperature", "top_k", "top_p")}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1}

    def said(**fields):
        return choices(qwen3, max_tokens=60, n=4, **fields)

    assert said() == said(**defaults) == said(**dict.fromkeys(defaults))
    assert all(said(**{name: value}) != said() for name, value in (neutral | {"top_k": 2}).items())


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_narrowest_values_are_greedy(llama, fields):
    expected = oracle.greedy_completion(llama.folder, PROMPT, 40).output_ids
    assert greedy_ids(llama, **{"temperature": 1} | fields) == expected


@pytest.mark.parametrize("penalty", [0.6, 1.7])
def test_repetition_penalty(llama, penalty):
    process = hf.RepetitionPenaltyLogitsProcessor(penalty)
    assert_greedy_under(
        llama,
        lambda logits, prompt, output: process(torch.tensor([prompt + output]), logits[None]),
        repetition_penalty=penalty,
    )


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 2), (-1.5, 0.4)])
def test_presence_and_frequency_penalties_count_only_the_output(llama, presence, frequency):
    def adjust(logits, prompt, output):
        for token_id, count in collections.Counter(output).items():
            logits[token_id] -= presence + count * frequency
        return logits

    assert_greedy_under(llama, adjust, presence_penalty=presence, frequency_penalty=frequency)


def test_logit_bias(llama):
    bias = {greedy_ids(llama)[0]: -100, 70: 6.5, 71: 4}

    def adjust(logits, prompt, output):
        return logits.index_add(0, torch.tensor(list(bias)), torch.tensor(list(bias.values())))

    assert_greedy_under(llama, adjust, logit_bias=bias)


def test_allowed_token_ids(llama):
    allowed = torch.arange(60, 90)
    assert_greedy_under(
        llama,
        lambda logits, *_: torch.full_like(logits, -torch.inf).index_copy(0, allowed, logits[allowed]),
        allowed_token_ids=allowed.tolist(),
    )


@pytest.mark.parametrize("model", ["llama", "mistral"])
@pytest.mark.parametrize("word", ["q", "qz", "\n"])
def test_a_bad_word_is_not_written(request, model, word):
    server = request.getfixturevalue(model)
    vocabulary = oracle.load_tokenizer(server.folder).get_vocab()
    letters = [vocabulary[name] for name in ("q", "z", "j", "Ċ", "<0x0A>") if name in vocabulary]
    fields = {"allowed_token_ids": letters, "temperature": 50, "max_tokens": 100}
    assert word in choices(server, **fields)[0]["text"]
    assert word not in choices(server, **fields, bad_words=[word])[0]["text"]


@pytest.mark.parametrize(
    ("fields", "num_tokens", "reason"),
    [({}, 1, "stop"), ({"min_tokens": 5}, 6, "stop"), ({"ignore_eos": True}, 9, "length")],
)
def test_when_a_model_that_wants_to_end_may(llama, fields, num_tokens, reason):
    end_id = oracle.load_tokenizer(llama.folder).eos_token_id
    (choice,) = choices(llama, logit_bias={end_id: 100}, max_tokens=9, **fields)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (num_tokens, reason)


def test_the_length_fields(llama):
    def length(body):
        return llama.answer(body | {"ignore_eos": True})["usage"]["completion_tokens"]

    assert length({"prompt": PROMPT}) == 16
    assert length(chat("Hi", max_tokens=3)) == length(chat("Hi", max_completion_tokens=3)) == 3


def test_choices_differ_and_the_first_is_what_a_lone_one_would_be(llama):
    body = chat("Hi", seed=5, max_tokens=12, ignore_eos=True)
    three, one = (outcome_of(llama.answer(body | {"n": n})) for n in (3, 1))
    assert len({choice.text for choice in three.choices}) == 3
    assert three.choices[0] == one.choices[0]
    assert (three.prompt_tokens, three.completion_tokens) == (one.prompt_tokens, 36)


def test_the_seed_in_the_header_repeats_the_reply(llama):
    body = chat("Hi", max_tokens=30)
    first, second = llama.generate(body), llama.generate(body)
    again = llama.generate(body | {"seed": int(first.headers["X-Selfright-Seed"])})
    assert outcome_of(again.json()) == outcome_of(first.json()) != outcome_of(second.json())
    assert again.headers["X-Selfright-Seed"] == first.headers["X-Selfright-Seed"]


def test_logits_past_the_tokenizer_are_never_sampled(llava_next):
    size = len(oracle.load_tokenizer(llava_next.folder))
    bias = dict.fromkeys(range(size, size + 62), 100)
    assert max(choices(llava_next, logit_bias=bias, max_tokens=30)[0]["token_ids"]) < size


def test_each_request_in_a_batch_gets_what_it_would_get_alone(llama):
    kinds = [
        {},
        {"logprobs": True, "top_logprobs": 5},
        {"guided_regex": "[a-z ]{200}"},
        {"guided_json": {"type": "string", "minLength": 200}, "temperature": 0},
        {"allowed_token_ids": [70, 71, 72], "temperature": 0},
        {"top_k": 4, "top_p": 0.8, "frequency_penalty": 1},
        {"min_p": 0.2, "repetition_penalty": 1.4, "n": 2},
    ]
    bodies = [chat("Hi", seed=3, max_tokens=80, return_token_ids=True) | kind for kind in kinds]
    assert together(llama, bodies) == [outcome_of(llama.answer(body)) for body in bodies]
