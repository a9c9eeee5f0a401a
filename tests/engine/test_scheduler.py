"""The scheduler under seeded traffic, against a cache that records which prefix each slot holds."""

import random

import pytest

from selfright.contract.jobs import Job
from selfright.contract.messages import Load
from selfright.contract.model import Capacity
from selfright.engine.budget import Budget
from selfright.engine.scheduler import Rules, Scheduler
from selfright.engine.sequence import Sequence

PAGE = 4


def compute(cache, chunk):
    sequence, start, stop = chunk
    for position in range(stop):
        slot, prefix = (sequence.pages[position // PAGE], position % PAGE), sequence.token_ids[: position + 1]
        if position >= start:
            cache[slot] = prefix
        assert cache[slot] == prefix, "a sequence would read another's keys"
    if stop == len(sequence):
        sequence.append(sum(sequence.token_ids) % 3, None)


def run(seed):
    chance = random.Random(seed)
    budget = Budget(chance.choice([3, 16, 64]), 6)
    rules = Rules(6, splits_prompts=chance.random() < 0.8, caches_prefixes=chance.random() < 0.8)
    scheduler, cache, live = Scheduler(Capacity(PAGE, chance.choice([10, 16, 64])), 2, budget, rules), {}, []
    to_come = [
        [0] * chance.choice([0, 12]) + chance.choices(range(3), k=chance.randint(1, 12)) for _ in range(20)
    ]
    for _ in range(5000):
        if to_come and chance.random() < 0.4:
            live.append(Sequence(0, Job(prompt_ids=to_come.pop(), seed=0, max_tokens=chance.randint(1, 16))))
            scheduler.add(live[-1])
        if live and chance.random() < 0.02:
            scheduler.remove(live.pop(chance.randrange(len(live))))
        step = scheduler.schedule()
        assert step.num_tokens <= budget.num_tokens
        cache = {slot: held for slot, held in cache.items() if slot[0] not in scheduler.fresh_pages}
        scheduler.fresh_pages.clear()
        for chunk in step.chunks:
            compute(cache, chunk)
            scheduler.advance(chunk)
            if chunk.sequence.finish_reason:
                scheduler.remove(chunk.sequence)
                live.remove(chunk.sequence)
        if not to_come and not live:
            return scheduler
    raise AssertionError(f"with seed {seed}, some sequences never finished")


def test_every_sequence_finishes_reads_only_its_own_prefix_and_gives_its_pages_back():
    schedulers = [run(seed) for seed in range(200)]
    assert all(scheduler.load == Load() for scheduler in schedulers)
    assert sum(scheduler.tally.preemptions for scheduler in schedulers) > 100
    assert sum(scheduler.tally.prefix_hits for scheduler in schedulers) > 1000


@pytest.mark.parametrize("num_failures", [1, 10])
def test_a_budget_that_shrank_grows_back(num_failures):
    budget = Budget(512, 64)
    for _ in range(num_failures):
        budget.shrink_below(budget.num_tokens, budget.num_sequences)
    assert budget.num_tokens <= 256
    for _ in range(500):
        budget.note_success()
    assert (budget.num_tokens, budget.num_sequences) == (512, 64)
