"""The scheduler under seeded traffic, against a cache that records which prefix each slot holds."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from selfright.contract.jobs import Job
from selfright.contract.messages import Load
from selfright.contract.model import Capacity, PageLayout
from selfright.engine.batch import segments_of
from selfright.engine.sampling.outcomes import Sampled
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence
from selfright.engine.scheduling.step import ChunkResult, Result

PAGE = 4


LAYOUTS = {
    "plain": PageLayout(),
    "a window": PageLayout((6,)),
    "several windows": PageLayout((5, None, 5, 1)),
    "a recurrent state": PageLayout(state_pages=3),
    "both": PageLayout((None, 9), state_pages=1),
}


def compute(cache, layout, chunk):
    """`cache` has what each page holds: keys by their offset, or a part of a state."""
    (segment,), token_ids, (_, start, stop) = segments_of([chunk]), chunk.sequence.token_ids, chunk
    for group, window in enumerate(layout.windows):
        for position in range(max(0, start + 1 - (window or stop)), stop):
            page, keys = segment.in_group(group).pages[position // PAGE], (group, token_ids[: position + 1])
            if position >= start:
                cache[page][position % PAGE] = keys
            assert cache[page][position % PAGE] == keys, "a sequence would read another's keys"
    assert len(segment.state) == len(segment.next_state) == layout.state_pages
    for part, (read, written) in enumerate(zip(segment.state, segment.next_state, strict=True)):
        assert start == 0 or cache[read] == (part, token_ids[:start]), "it would go on from a wrong state"
        cache[written] = part, token_ids[:stop]


def finish(scheduler, step):
    tokens = [[Sampled(sum(chunk.sequence.token_ids) % 3, None)] * chunk.needs_token for chunk in step.chunks]
    scheduler.update(Result(step, [ChunkResult(tokens=each) for each in tokens]))


def run(seed, layout):
    chance = random.Random(seed)
    budget = Budget(chance.choice([3, 16, 64]), 6)
    config = SchedulerConfig(6, splits_prompts=chance.random() < 0.8, caches_prefixes=chance.random() < 0.8)
    layout = replace(layout, lookahead=budget.num_tokens)
    least = Capacity(PAGE, 0, layout=layout).pages_held(40)
    capacity = Capacity(PAGE, chance.choice([least, least + 6, 6 * least]), layout=layout)
    scheduler, cache, live = Scheduler(capacity, 2, budget, config), {}, []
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
        cache |= {page: {} for page in step.fresh_pages}
        for chunk in step.chunks:
            compute(cache, layout, chunk)
        if chance.random() < 0.05:  # out of memory, after the layers have written
            scheduler.abandon(step)
            continue
        finish(scheduler, step)
        for chunk in step.chunks:
            if chunk.sequence.finish_reason:
                scheduler.remove(chunk.sequence)
                live.remove(chunk.sequence)
        if not to_come and not live:
            return scheduler
    raise AssertionError(f"with seed {seed}, some sequences never finished")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_sequence_finishes_reads_only_its_own_prefix_and_gives_its_pages_back(layout):
    schedulers = [run(seed, LAYOUTS[layout]) for seed in range(100 if layout == "plain" else 50)]
    assert all(scheduler.load == Load() for scheduler in schedulers)
    assert sum(scheduler.tally.preemptions for scheduler in schedulers) > len(schedulers) / 2
    assert sum(scheduler.tally.prefix_hits for scheduler in schedulers) > 5 * len(schedulers)


def answer(scheduler, prompt_ids, max_tokens=1):
    """The finished sequence, and the highest share of the cache that was in use."""
    sequence, usage = Sequence(0, Job(prompt_ids=prompt_ids, seed=0, max_tokens=max_tokens)), 0
    scheduler.add(sequence)
    while not sequence.finish_reason:
        step = scheduler.schedule()
        usage = max(usage, scheduler.load.cache_usage)
        finish(scheduler, step)
    scheduler.remove(sequence)
    return sequence, usage


def caching_scheduler(num_pages, layout):
    capacity = Capacity(PAGE, num_pages, layout=replace(layout, lookahead=16, max_length=1000))
    return Scheduler(capacity, 2, Budget(16, 8), SchedulerConfig(8, caches_prefixes=True)), capacity


def test_windowed_layers_hold_only_their_windows_and_the_next_turn_still_finds_its_prefix():
    scheduler, capacity = caching_scheduler(130, PageLayout((None, 8, 8, 8)))
    assert capacity.num_tokens == (130 - 3 * 7) * PAGE
    first, usage = answer(scheduler, [1] * 200, max_tokens=201)
    assert round(usage * 130) == 100 + 3 * 3
    assert answer(scheduler, [*first.token_ids, 2])[0].num_cached_tokens == 400


def test_a_model_with_only_windowed_layers_serves_its_whole_context_from_a_small_cache():
    scheduler, capacity = caching_scheduler(7, PageLayout((8,)))
    assert capacity.num_tokens == len(answer(scheduler, [1] * 500, max_tokens=500)[0]) == 1000


def test_a_recurrent_state_is_reused_at_a_prompts_end_a_replys_end_and_where_prompts_have_parted():
    scheduler, _ = caching_scheduler(200, PageLayout(state_pages=3))
    system = [1] * 26
    first, _ = answer(scheduler, system + [0] * 17, max_tokens=20)
    prompts = [system + [0] * 17 + [5], [*first.token_ids, 5], system + [6] * 9, system + [7] * 9]
    assert [answer(scheduler, prompt)[0].num_cached_tokens for prompt in prompts] == [40, 60, 16, 24]


def test_a_long_prompts_checkpoints_do_not_push_another_conversation_out_of_the_cache():
    scheduler, _ = caching_scheduler(400, PageLayout(state_pages=20))
    answer(scheduler, [1] * 41)
    answer(scheduler, [2] * 401)  # in 25 chunks, with 100 pages of keys
    prompts = [[1] * 42, [2] * 402, [2] * 200 + [3]]
    assert [answer(scheduler, prompt)[0].num_cached_tokens for prompt in prompts] == [40, 400, 176]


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
