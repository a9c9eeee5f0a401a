"""The runner and the sampler, over a model whose logits depend only on the last token."""

import pytest
import torch

from selfright.contract.jobs import Job, Sampling
from selfright.contract.model import Capacity
from selfright.engine.runner import Runner
from selfright.engine.sampling.grammar_pacing import GrammarPacer, PacedMatcher, TimeAccount
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence
from support.structure import rig

NUM_TOKENS = 12


class Model:
    def __init__(self, width):
        self.table = torch.randn(64, width, generator=torch.Generator().manual_seed(0))

    def embed(self, token_ids):
        return torch.tensor(token_ids)[:, None]

    def run(self, batch, inputs, image_states):
        return inputs

    def logits(self, hidden):
        return self.table[hidden[:, 0] % 64]


def generate(regex, drafts=(), *, drops_results=False):
    """Returns the reply, and how many drafts were accepted."""
    model, sampling = rig(), Sampling(frequency_penalty=2, repetition_penalty=1.5)
    sequence = Sequence(0, Job(prompt_ids=[5, 6], seed=1, max_tokens=NUM_TOKENS, sampling=sampling))
    if regex:
        compiled = model.runtime.compile(model.plan(guided_regex=regex).grammar)
        sequence.matcher = PacedMatcher(compiled, [], NUM_TOKENS, TimeAccount(1), GrammarPacer(int, int))
        sequence.matcher.catch_up(1)
    runner = Runner(Model(model.vocabulary.num_logits), model.vocabulary.num_sampleable)
    scheduler = Scheduler(Capacity(64, 1), 2, Budget(16, 1), SchedulerConfig(1))
    scheduler.add(sequence)
    while not sequence.finish_reason:
        step = scheduler.schedule()
        before = repr(vars(sequence))
        result = runner.run(step)
        assert repr(vars(sequence)) == before
        if drops_results and sequence.draft_ids:
            scheduler.abandon(step)
            sequence.matcher.catch_up(1)
        else:
            assert not scheduler.update(result)
            scheduler.set_drafts({sequence: list(drafts[sequence.num_output_tokens : NUM_TOKENS - 1][:3])})
    return sequence.take_output().token_ids, scheduler.tally.accepted_tokens


@pytest.mark.parametrize("regex", [None, "([0-9][x-z]){5}"])
def test_drafts_change_no_token_and_the_runner_changes_no_sequence(regex):
    reply, _ = generate(regex)
    with_drafts, num_accepted = generate(regex, [*reply[:6], 0, *reply[7:]])
    assert with_drafts == reply
    assert num_accepted >= 4


def test_a_grammar_forgets_the_drafts_of_a_step_that_failed():
    reply, _ = generate("([0-9][x-z]){5}")
    assert generate("([0-9][x-z]){5}", reply, drops_results=True) == (reply, 0)
