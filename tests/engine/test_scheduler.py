"""The scheduler under seeded traffic, against a cache that records which prefix each slot holds."""

import random
from collections import Counter

from selfright.contract.jobs import Job
from selfright.contract.messages import Load
from selfright.contract.model import Capacity
from selfright.engine.sampling.outcomes import Sampled
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence
from selfright.engine.scheduling.step import ChunkResult, Result

PAGE = 4


def compute(cache, chunk):
    sequence, start, stop = chunk
    for position in range(stop):
        slot, prefix = (sequence.pages[position // PAGE], position % PAGE), sequence.token_ids[: position + 1]
        if position >= start:
            cache[slot] = prefix
        assert cache[slot] == prefix, "a sequence would read another's keys"


def finish(scheduler, step):
    tokens = [[Sampled(sum(chunk.sequence.token_ids) % 3, None)] * chunk.needs_token for chunk in step.chunks]
    scheduler.update(Result(step, [ChunkResult(tokens=each) for each in tokens]))


def run(seed):
    chance = random.Random(seed)
    budget = Budget(chance.choice([3, 16, 64]), 6)
    config = SchedulerConfig(6, splits_prompts=chance.random() < 0.8, caches_prefixes=chance.random() < 0.8)
    scheduler, cache, live = Scheduler(Capacity(PAGE, chance.choice([10, 16, 64])), 2, budget, config), {}, []
    to_come = [
        [0] * chance.choice([0, 12]) + chance.choices(range(3), k=chance.randint(1, 12)) for _ in range(20)
    ]
    for _ in range(5000):
        if to_come and chance.random() < 0.4:
            job = Job(prompt_ids=to_come.pop(), seed=0, max_tokens=chance.randint(1, 16))
            live.append(Sequence(0, job, request_id=chance.choice("aaabc")))
            scheduler.add(live[-1])
        if live and chance.random() < 0.02:
            scheduler.remove(live.pop(chance.randrange(len(live))))
        step = scheduler.schedule()
        assert step.num_tokens <= budget.num_tokens
        cache = {slot: held for slot, held in cache.items() if slot[0] not in step.fresh_pages}
        for chunk in step.chunks:
            compute(cache, chunk)
        finish(scheduler, step)
        for chunk in step.chunks:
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


def scheduler_with(lengths, config):
    """Each of `lengths` is a prompt's and that of the reply so far."""
    scheduler = Scheduler(Capacity(PAGE, 1000), 2, Budget(16, 8), config)
    for number, (prompt, reply) in enumerate(lengths):
        scheduler.add(
            Sequence(number, Job(prompt_ids=[0] * prompt, output_ids=[1] * reply, seed=0, max_tokens=99))
        )
    return scheduler


def test_after_a_fault_the_shortest_replay_goes_first_and_new_prompts_last():
    step = scheduler_with([(2, 0), (500, 5), (3, 3)], SchedulerConfig(8)).schedule()
    assert [sequence.id for sequence in step.sequences] == [2, 1]


def test_a_short_prompt_shares_a_step_with_a_long_replay():
    scheduler = scheduler_with([(2, 0), (100, 0), (500, 5), (500, 5)], SchedulerConfig(8))
    finish(scheduler, scheduler.schedule())
    assert [(sequence.id, stop - start) for sequence, start, stop in scheduler.schedule().chunks] == [
        (0, 2),
        (2, 14),
    ]


def test_a_short_prompt_does_not_take_the_slot_of_a_paused_stream():
    scheduler = scheduler_with([(2, 0), (500, 5), (500, 5)], SchedulerConfig(2))
    finish(scheduler, scheduler.schedule())
    assert [sequence.id for sequence in scheduler.schedule().sequences] == [1]


def test_without_chunked_prefill_live_streams_cannot_keep_a_prompt_out():
    step = scheduler_with([(1, 0), (1, 0), (16, 0)], SchedulerConfig(8, splits_prompts=False)).schedule()
    assert [sequence.id for sequence in step.sequences] == [0, 1, 2]


def test_a_request_with_many_choices_gives_up_slots_to_others_and_takes_them_back():
    scheduler = Scheduler(Capacity(PAGE, 1000), 2, Budget(64, 8), SchedulerConfig(8))

    def submit(request_id, num_choices, max_tokens):
        for _ in range(num_choices):
            job = Job(prompt_ids=[0], seed=0, max_tokens=max_tokens)
            scheduler.add(Sequence(0, job, request_id=request_id))

    def run_step():
        finish(scheduler, step := scheduler.schedule())
        for chunk in step.chunks:
            if chunk.sequence.finish_reason:
                scheduler.remove(chunk.sequence)
        return Counter(chunk.sequence.request_id for chunk in step.chunks)

    submit("wide", 20, 99)
    assert run_step() == {"wide": 8}
    submit("plain", 1, 2)
    assert run_step() == run_step() == {"wide": 7, "plain": 1}
    assert run_step() == {"wide": 8}
    submit("also wide", 20, 99)
    assert run_step() == run_step() == {"wide": 6, "also wide": 2}
    assert scheduler.tally.preemptions == 3
