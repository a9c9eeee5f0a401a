"""The sampler draws from the distribution that transformers' processors give, keyed by position alone."""

import math
import random

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from selfright.contract.jobs import Job, Sampling
from selfright.engine.sampling.constraints import constrain
from selfright.engine.sampling.outcomes import NoToken
from selfright.engine.sampling.sampler import sample
from selfright.engine.sampling.state import SamplingState

WIDTH = 700  # several blocks, and not a whole number of them
LOGITS = 2.5 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def sequence(seed, sampling, length=1, choice_index=0):
    return SamplingState(
        Job(prompt_ids=[0] * length, seed=seed, max_tokens=9, sampling=sampling, choice_index=choice_index)
    )


def draw(sequences, logits=LOGITS, num_sampleable=WIDTH):
    return [
        outcome.token_id for outcome in sample(logits.repeat(len(sequences), 1), sequences, num_sampleable)
    ]


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        (Sampling(), []),
        (Sampling(temperature=0.6), [TemperatureLogitsWarper(0.6)]),
        (Sampling(top_k=5), [TopKLogitsWarper(5)]),
        (Sampling(top_p=0.7), [TopPLogitsWarper(0.7)]),
        (Sampling(min_p=0.1), [MinPLogitsWarper(0.1)]),
        (Sampling(temperature=9, top_p=0.9), [TemperatureLogitsWarper(9.0), TopPLogitsWarper(0.9)]),
        (Sampling(top_k=30, top_p=0.8), [TopKLogitsWarper(30), TopPLogitsWarper(0.8)]),
    ],
)
def test_the_distribution(sampling, warpers):
    logits, count = LOGITS[None], 20_000
    for warper in warpers:
        logits = warper(None, logits)
    expected = logits[0].softmax(-1) * count
    seen = torch.bincount(
        torch.tensor(draw([sequence(seed, sampling) for seed in range(count)])), minlength=WIDTH
    )
    assert seen[expected == 0].sum() == 0
    common = expected >= 5
    chi_squared, freedom = ((seen - expected)[common] ** 2 / expected[common]).sum(), common.sum().item()
    assert chi_squared < freedom + 4 * math.sqrt(2 * freedom)


def test_a_draw_depends_on_seed_choice_and_position_but_not_on_its_batch():
    hot = Sampling(temperature=50)
    sequences = [
        sequence(1, hot),
        sequence(2, hot),
        sequence(1, hot, length=2),
        sequence(1, hot, choice_index=1),
    ]
    alone = [draw([each])[0] for each in sequences]
    assert len(set(alone)) == 4
    mates = [sequence(3, Sampling(temperature=0)), sequence(4, Sampling(top_p=0.5, min_p=0.2))]
    assert draw(mates + sequences)[2:] == alone


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    assert (
        max(draw([sequence(seed, Sampling(temperature=50)) for seed in range(500)], num_sampleable=100)) < 100
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_row_that_is_not_finite_gives_no_token_and_spoils_no_other(value):
    logits, sequences = LOGITS.repeat(2, 1), [sequence(seed, Sampling(top_p=0.9)) for seed in (1, 2)]
    logits[0, 5] = value
    spoiled, sound = sample(logits, sequences, WIDTH)
    assert spoiled is NoToken.NOT_FINITE
    assert [sound.token_id] == draw(sequences[1:])


def test_bad_words_ban_exactly_the_tokens_that_would_complete_one_in_the_reply():
    chance = random.Random(0)
    for _ in range(300):
        words = tuple(tuple(chance.choices(range(4), k=chance.randint(1, 4))) for _ in range(6))
        prompt, reply = chance.choices(range(4), k=3), chance.choices(range(4), k=chance.randint(0, 4))
        job = Job(
            prompt_ids=prompt, output_ids=reply, seed=0, max_tokens=9, sampling=Sampling(bad_words=words)
        )
        constrain(logits := torch.zeros(4), SamplingState(job))
        expected = [any((*reply, token_id)[-len(word) :] == word for word in words) for token_id in range(4)]
        assert logits.isinf().tolist() == expected
