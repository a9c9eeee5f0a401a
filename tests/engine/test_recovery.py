"""The recovery policy and the scheduler, over a simulated device that runs out of memory and gives NaN."""

import random
from collections import Counter

import pytest

from selfright.contract.faults import FaultKind
from selfright.contract.images import ImageSpan, ImageUnit
from selfright.contract.jobs import Job
from selfright.contract.messages import Load
from selfright.contract.model import Capacity
from selfright.engine.recovery import RecoveryPolicy
from selfright.engine.sampling.outcomes import NoToken, Sampled
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import ImageInput, Sequence
from selfright.engine.scheduling.step import ChunkResult, Result

PAGE = 4
NUM_DRAFTS = 2
POISON_ID = 3


def continuation(token_ids, count):
    """What the simulated model writes when nothing disturbs it."""
    token_ids = list(token_ids)
    for _ in range(count):
        token_ids.append((sum(token_ids) + len(token_ids)) % 3)
    return token_ids[-count:]


class Device:
    """Each slot of its cache holds the tokens up to there. A NaN anywhere in a page spoils its readers."""

    def __init__(self, chance, poison):
        self.chance, self.poison = chance, poison
        self.max_tokens = chance.choice([2, 7, 99])
        self.pages, self.ooms_to_come = {}, 0
        # Just one, since a sequence that meets two at one place is rightly blamed.
        self.accident = None if poison == FaultKind.NAN else chance.choice(["page", "image"])

    def run(self, step):
        """None if it ran out of memory."""
        result = Result(
            step, features={each.key: "nan" if self.has("image") else "ok" for each in step.images}
        )
        if self.chance.random() < 0.02 and not self.ooms_to_come:
            self.ooms_to_come = 3
        self.ooms_to_come = max(0, self.ooms_to_come - 1)
        if step.chunks and (self.ooms_to_come or step.num_tokens > self.max_tokens):
            return None
        if step.chunks:
            self.pages |= {page: {} for page in step.fresh_pages}
        result.chunks = [self.compute(chunk, result.features) for chunk in step.chunks]
        is_poisoned = self.poison == FaultKind.OOM and any(c.sequence.id == POISON_ID for c in step.chunks)
        return None if is_poisoned else result

    def has(self, accident):
        if self.accident == accident and self.chance.random() < 0.2:
            self.accident = None
            return True
        return False

    def compute(self, chunk, new_features):
        sequence, start, stop = chunk
        token_ids = sequence.token_ids + chunk.draft_ids
        pages = [self.pages[page] for page in sequence.pages]
        features = [
            new_features.get(span.key, sequence.images[span.key].features)
            for span in sequence.spans_within(start, stop)
        ]
        assert None not in features, "an image was not encoded in time"
        if "nan" in features or (self.poison == FaultKind.NAN and sequence.id == POISON_ID):
            pages[start // PAGE]["nan"] = True
        elif self.has("page"):
            self.chance.choice(pages[: start // PAGE + 1])["nan"] = True
        if any("nan" in page for page in pages):
            return ChunkResult(error=NoToken.NOT_FINITE)
        for position in range(stop):
            if position >= start:
                pages[position // PAGE][position % PAGE] = token_ids[: position + 1]
            assert pages[position // PAGE][position % PAGE] == token_ids[: position + 1]
        tokens = []
        if chunk.needs_token:
            drafts = [*chunk.draft_ids, None]
            for token_id, draft in zip(continuation(sequence.token_ids, len(drafts)), drafts, strict=True):
                tokens.append(Sampled(token_id, None))
                if token_id != draft:
                    break
        return ChunkResult(tokens=tokens)


def random_sequences(chance):
    images = {key: ImageInput(key, ImageUnit(pixels="pixels"), None) for key in "ab"}
    for number in range(10):
        keys = chance.choice(["", "", "a", "ab"])
        spans = tuple(ImageSpan(key, 1 + 3 * index, 3) for index, key in enumerate(keys))
        prompt_ids = [0] * 8 + chance.choices(range(3), k=chance.randint(1, 8))
        job = Job(prompt_ids=prompt_ids, seed=0, max_tokens=chance.randint(1, 24), image_spans=spans)
        yield Sequence(number, job, {key: images[key] for key in keys}, request_id=chance.choice("aabc"))


def drafts_for(chance, sequence):
    room = min(
        NUM_DRAFTS, sequence.job.max_length - 1 - len(sequence), len(sequence.pages) * PAGE - len(sequence)
    )
    return [each if chance.random() < 0.7 else 7 for each in continuation(sequence.token_ids, NUM_DRAFTS)][
        :room
    ]


def simulate(seed, poison, seen):
    chance = random.Random(seed)
    config = SchedulerConfig(5, images_per_step=2, caches_prefixes=True, num_draft_tokens=NUM_DRAFTS)
    scheduler = Scheduler(Capacity(PAGE, chance.choice([10, 12, 64])), 2, Budget(16, 5), config)
    policy, device = RecoveryPolicy(scheduler), Device(chance, poison)
    sequences = list(random_sequences(chance))
    to_come, blamed = sequences.copy(), {}
    for _ in range(5000):
        if to_come and (scheduler.is_idle or chance.random() < 0.3):
            scheduler.add(to_come.pop())
        if scheduler.is_idle:
            break
        step = scheduler.schedule()
        if result := device.run(step):
            remedy = policy.after_step(step, scheduler.update(result))
        else:
            remedy = policy.after_out_of_memory(step, "simulated")
        assert not remedy.fatal
        seen[remedy.survived and remedy.survived.kind] += 1
        blamed |= {sequence.id: fault.kind for sequence, fault in remedy.culprits.items()}
        for sequence in step.sequences:
            if sequence.finish_reason or sequence.id in blamed:
                scheduler.remove(sequence)
            elif result and sequence.is_running and sequence.is_decoding:
                scheduler.set_drafts({sequence: drafts_for(chance, sequence)})
    assert blamed == ({POISON_ID: poison} if poison else {}), f"seed {seed}"
    for sequence in sequences:
        if sequence.id not in blamed:
            expected = continuation(sequence.job.prompt_ids, sequence.job.max_tokens)
            assert sequence.take_output().token_ids == expected, f"seed {seed}"
    assert scheduler.load == Load()
    tally = scheduler.tally
    seen.update(preemptions=tally.preemptions, hits=tally.prefix_hits, accepted=tally.accepted_tokens)


@pytest.mark.parametrize("poison", [None, FaultKind.OOM, FaultKind.NAN])
def test_only_poison_is_blamed_and_every_other_reply_is_undisturbed(poison):
    seen = Counter()
    for seed in range(40):
        simulate(seed, poison, seen)
    assert (
        min(seen[each] for each in (FaultKind.OOM, FaultKind.NAN, "preemptions", "hits", "accepted")) > 20
    ), seen


def policy_with(request_ids):
    scheduler = Scheduler(Capacity(PAGE, 1000), 2, Budget(512, 64), SchedulerConfig(64))
    for number, request_id in enumerate(request_ids):
        scheduler.add(Sequence(number, Job(prompt_ids=[0], seed=0, max_tokens=999), request_id=request_id))
    return scheduler, RecoveryPolicy(scheduler)


def run_step(scheduler, policy, *, is_finite):
    step = scheduler.schedule()
    results = [
        ChunkResult(tokens=[Sampled(1, None)] * chunk.needs_token)
        if is_finite
        else ChunkResult(error=NoToken.NOT_FINITE)
        for chunk in step.chunks
    ]
    return policy.after_step(step, scheduler.update(Result(step, results)))


@pytest.mark.parametrize("num_choices", [1, 64])
def test_the_pauses_for_memory_do_not_grow_with_the_number_of_choices(num_choices):
    scheduler, policy = policy_with("a" * num_choices)
    paused_s = 0
    for _ in range(1000):
        remedy = policy.after_out_of_memory(scheduler.schedule(), "simulated")
        paused_s += remedy.pause_s
        if remedy.culprits:
            break
    assert remedy.culprits
    assert 1 < paused_s < 2


@pytest.mark.parametrize("num_failures", [1, 10])
def test_a_budget_that_shrank_grows_back(num_failures):
    scheduler, policy = policy_with("abcdefgh")
    for _ in range(num_failures):
        policy.after_out_of_memory(scheduler.schedule(), "simulated")
    assert scheduler.budget.num_tokens <= 4
    for _ in range(500):
        run_step(scheduler, policy, is_finite=True)
    assert scheduler.budget == Budget(512, 64)


@pytest.mark.parametrize(("request_ids", "is_fatal"), [("ab", True), ("aa", False)])
def test_nan_twice_in_a_whole_step_is_the_engines_fault_only_if_requests_share_it(request_ids, is_fatal):
    scheduler, policy = policy_with(request_ids)
    first, second = (run_step(scheduler, policy, is_finite=False) for _ in range(2))
    assert (first.fatal, first.culprits) == (None, {})
    assert (bool(second.fatal), len(second.culprits)) == (is_fatal, 0 if is_fatal else 2)


@pytest.mark.parametrize(("num_steps_between", "is_blamed"), [(3, True), (20, False)])
def test_a_sequence_that_keeps_giving_nan_is_blamed_unless_it_runs_long_between(num_steps_between, is_blamed):
    scheduler, policy = policy_with("a")
    for _ in range(8):
        for _ in range(num_steps_between):
            run_step(scheduler, policy, is_finite=True)
        remedy = run_step(scheduler, policy, is_finite=False)
    assert bool(remedy.culprits) == is_blamed
