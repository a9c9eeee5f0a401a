"""The sampler draws from the distribution that transformers' processors give, keyed by position alone."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from selfright.contract.jobs import Job, Sampling
from selfright.engine.sampling.constraints import constrain, unpack_on_device
from selfright.engine.sampling.drafts import sample_with_drafts
from selfright.engine.sampling.grammar import pack_bits
from selfright.engine.sampling.outcomes import NoToken
from selfright.engine.sampling.penalties import SeenTokens
from selfright.engine.sampling.sampler import choose, sample
from selfright.engine.sampling.state import SamplingState
from selfright.engine.sampling.truncation import truncate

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
        constrain(logits := torch.zeros(1, 4), [SamplingState(job)], SeenTokens())
        expected = [any((*reply, token_id)[-len(word) :] == word for word in words) for token_id in range(4)]
        assert logits[0].isinf().tolist() == expected


LLAMA_3 = Sampling(temperature=0.6, top_p=0.9)
QWEN_2_5 = Sampling(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)
QWEN_3 = Sampling(temperature=0.6, top_p=0.95, top_k=20)
EVERYTHING = Sampling(
    top_p=0.9,
    min_p=0.01,
    frequency_penalty=0.3,
    presence_penalty=0.2,
    logit_bias={3: 1.0},
    allowed_token_ids=tuple(range(0, WIDTH, 2)),
    bad_words=((4,),),
    min_tokens=5,
)


def test_a_seed_gives_the_tokens_that_it_always_gave():
    kinds = [Sampling(), LLAMA_3, QWEN_2_5, QWEN_3, EVERYTHING]
    expected = [59, 393, 59, 59, 393, 59, 393, 393, 393, 59, 393, 59, 452, 452, 538]
    assert draw([sequence(seed, kind, length=3) for kind in kinds for seed in range(3)]) == expected


def test_a_cut_off_does_not_depend_on_batch_mates():
    """Each top_p lies between two tokens, where the least change in rounding moves the cut-off."""
    weights = (torch.randn(4096, generator=torch.Generator().manual_seed(1)) - 9).exp()
    weights[0] = 1
    edges = (weights.sort(descending=True).values.cumsum(0) / weights.sum())[:200].tolist()
    for top_p in edges:
        kept = []
        for mates in ([], [Sampling(top_k=4096)], [Sampling(top_k=7), Sampling(top_k=2000)]):
            blocks = weights.repeat(1 + len(mates), 1).view(-1, 32, 128)
            truncate(blocks, [Sampling(top_p=top_p), *mates])
            kept.append(blocks[0].count_nonzero().item())
        assert len(set(kept)) == 1


def penalised_alone(state):
    sampling, logits = state.job.sampling, LOGITS[None].clone()
    known = torch.tensor([[each for each in state.token_ids if each < WIDTH]], dtype=torch.long)
    logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(known, logits)[0]
    for token_id, count in Counter(state.token_ids[len(state.job.prompt_ids) :]).items():
        logits[token_id] -= count * sampling.frequency_penalty + sampling.presence_penalty
    return logits


def test_penalties_follow_choices_that_come_and_go_and_lose_their_drafts(monkeypatch):
    monkeypatch.setattr("selfright.engine.sampling.penalties._WIDTH_STEP", 4)
    chance, seen = random.Random(0), SeenTokens()
    kinds = [Sampling(), QWEN_2_5, Sampling(presence_penalty=1.5)]
    kinds.append(Sampling(repetition_penalty=1.3, frequency_penalty=-0.4))
    prompts = [[WIDTH], *(chance.choices(range(WIDTH - 30, WIDTH + 5), k=k) for k in (3, 40))]
    states = [
        SamplingState(Job(prompt_ids=prompt, output_ids=reply, seed=0, max_tokens=9, sampling=kind))
        for kind in kinds
        for prompt, reply in zip(prompts, ([], [7, 7], []), strict=True)
    ]

    def check(batch):
        constrain(logits := LOGITS.repeat(len(batch), 1), batch, seen)
        torch.testing.assert_close(logits, torch.stack([penalised_alone(each) for each in batch]))

    for _ in range(100):
        check(batch := chance.sample(states, chance.randint(6, 12)))
        dropped = batch[0].fork()
        dropped.add_token(chance.randrange(WIDTH))
        check([dropped])
        check(batch)
        for state in batch:
            for token_id in chance.choices(range(WIDTH - 20, WIDTH), k=chance.randint(0, 2)):
                state.add_token(token_id)


def test_running_out_of_memory_leaves_no_penalty_out(monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    seen, state = SeenTokens(), sequence(0, QWEN_2_5)
    constrain(LOGITS[None].clone(), [state], seen)
    state.add_token(9)
    with monkeypatch.context() as patches:
        patches.setattr("selfright.engine.sampling.penalties.upload", no_memory)
        with pytest.raises(torch.OutOfMemoryError):
            constrain(LOGITS[None].clone(), [state], seen)
    constrain(logits := LOGITS[None].clone(), [state], seen)
    assert torch.equal(logits[0], penalised_alone(state))


def test_drafts_are_penalised_as_tokens_are():
    sampling = Sampling(temperature=0, frequency_penalty=2)
    state, expected = sequence(0, sampling), []
    for _ in range(4):
        expected += draw([state])
        state.add_token(expected[-1])
    (verified,) = sample_with_drafts(
        LOGITS.repeat(4, 1), [sequence(0, sampling)], [expected[:3]], WIDTH, SeenTokens()
    )
    assert [token.token_id for token in verified.tokens] == expected
    assert len(set(expected)) > 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()
        self.uploaded_bytes = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.names[name := operator.overloadpacket.__name__] += 1
        self.uploaded_bytes += args[0].nbytes if name == "lift_fresh" else 0
        return operator(*args, **kwargs or {})


def operations_of_a_decode_step(samplings, prompt_length=50, is_guided=False):
    seen, prompt_ids = SeenTokens(), list(range(prompt_length))
    states = [
        SamplingState(Job(prompt_ids=prompt_ids, seed=seed, max_tokens=9, sampling=each, num_top_logprobs=2))
        for seed, each in enumerate(samplings)
    ]
    for state in states if is_guided else ():
        state.matcher = SimpleNamespace(bitmask=lambda: pack_bits(range(600), WIDTH))
    for _ in range(2):
        logits = LOGITS.repeat(len(states), 1)
        with Operations() as operations:
            outcomes = sample(logits, states, WIDTH, seen)
        for state, outcome in zip(states, outcomes, strict=True):
            state.add_token(outcome.token_id)
    return operations


@pytest.mark.parametrize("is_guided", [False, True])
@pytest.mark.parametrize(
    "kinds", [[LLAMA_3], [QWEN_2_5], [QWEN_3], [LLAMA_3, QWEN_2_5, EVERYTHING, Sampling(temperature=0)]]
)
def test_256_rows_take_no_more_operations_than_8(kinds, is_guided):
    few, many = (
        operations_of_a_decode_step(kinds * (rows // len(kinds)), is_guided=is_guided) for rows in (8, 256)
    )
    assert many.names == few.names


def test_a_step_with_a_small_top_k_sorts_nothing_and_uploads_no_history():
    short, long = (operations_of_a_decode_step([QWEN_2_5] * 8, length) for length in (5, 600))
    assert 0 < long.uploaded_bytes == short.uploaded_bytes
    assert not long.names.keys() & {"sort", "_local_scalar_dense", "nonzero"}


def test_a_device_unpacks_the_masks_that_the_host_packs():
    rows = [[0, 7, 8, WIDTH - 1], [3]]
    packed = torch.stack([torch.from_numpy(pack_bits(ids, WIDTH)) for ids in rows])
    assert [flags.nonzero()[:, 0].tolist() for flags in unpack_on_device(packed, WIDTH)] == rows


def test_on_a_device_nothing_waits_before_the_tokens_are_read(monkeypatch):
    """A meta tensor has no values, so reading one raises. So does mixing it with a CPU's tensor."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    kinds, seen = [LLAMA_3, QWEN_2_5, QWEN_3, EVERYTHING, Sampling(temperature=0)], SeenTokens()
    states = [sequence(0, kind) for kind in kinds]
    for token_id in (6, 8):
        logits = torch.empty(len(states), WIDTH, device="meta")
        constrain(logits, states, seen)
        token_ids, _ = choose(logits, states)
        assert token_ids.is_meta
        for state in states:
            state.add_token(token_id)
