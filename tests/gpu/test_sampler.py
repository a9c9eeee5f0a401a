"""On the card the sampler draws what it draws on a CPU, whatever the batch, with one wait."""

import warnings

import pytest
import torch

from selfright.contract.jobs import Job, Sampling
from selfright.engine.sampling.penalties import SeenTokens
from selfright.engine.sampling.sampler import sample
from selfright.engine.sampling.state import SamplingState
from support.card import IS_REHEARSAL

pytestmark = pytest.mark.gpu

WIDTH = 5000 if IS_REHEARSAL else 151936
SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0.6, top_p=0.9),
    Sampling(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05),
    Sampling(top_k=2000, min_p=0.001, frequency_penalty=1, logit_bias={3: 5}, bad_words=((4,),)),
    Sampling(allowed_token_ids=tuple(range(0, 5000, 3))),
]
LOGITS = 3 * torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(0))


def states_of(rows):
    jobs = [
        Job(prompt_ids=[1, 2], seed=row, max_tokens=9, sampling=SAMPLINGS[row % 5], num_top_logprobs=0)
        for row in rows
    ]
    return [SamplingState(job) for job in jobs]


def replies(rows, device):
    states, seen = states_of(rows), SeenTokens()
    for _ in range(3):
        for state, outcome in zip(states, sample(LOGITS[rows].to(device), states, WIDTH, seen), strict=True):
            state.add_token(outcome.token_id)
    return [state.token_ids for state in states]


def test_tokens_are_those_of_a_cpu_and_of_a_row_alone(cuda):
    rows = list(range(len(LOGITS)))
    together = replies(rows, cuda)
    assert together == [replies([row], cuda)[0] for row in rows]
    # The two round `exp` differently, which could tip one near-tie.
    assert sum(ours != theirs for ours, theirs in zip(together, replies(rows, "cpu"), strict=True)) <= 1


@pytest.mark.usefixtures("real_card")
def test_a_step_waits_for_the_device_once(cuda):
    logits, states, seen = LOGITS.to(cuda), states_of(range(len(LOGITS))), SeenTokens()
    sample(logits.clone(), states, WIDTH, seen)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            sample(logits, states, WIDTH, seen)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1
