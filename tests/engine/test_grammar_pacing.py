"""A slow grammar delays its own request only. The intake and the scheduler are real, and the clock is not."""

import pytest

from selfright.contract.jobs import Job
from selfright.contract.messages import Submit
from selfright.contract.model import Capacity
from selfright.engine.sampling.grammar import Matcher
from selfright.engine.sampling.grammar_pacing import GrammarPacer
from selfright.engine.sampling.outcomes import Sampled
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.intake import JobIntake
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.step import ChunkResult, Result
from support.structure import rig

STEP_S = 0.01


class PacedEngine:
    """Its model writes "a" in every step, and a grammar takes `slow_s` for each "b"."""

    def __init__(self, monkeypatch, slow_s):
        self.model, self.now, self.errors, self.num_jobs = rig(), 0.0, {}, 0
        (self.a,), (self.b,) = self.model.encode("a"), self.model.encode("b")
        accept = Matcher.accept

        def timed(matcher, token_id):
            self.now += slow_s if token_id == self.b else 0.0001
            accept(matcher, token_id)

        monkeypatch.setattr(Matcher, "accept", timed)
        self.intake = JobIntake(
            lambda spans, length: None,
            self.model.runtime,
            False,
            GrammarPacer(lambda: self.now, lambda: self.now),
        )
        self.scheduler = Scheduler(Capacity(16, 4000), 1, Budget(8192, 128), SchedulerConfig(128))

    def submit(self, lark, n=1, max_tokens=100, output_ids=()):
        grammar = lark and self.model.plan(guided_grammar=f"start: {lark}").grammar
        if grammar:
            self.model.runtime.compile(grammar)
        job = Job(
            prompt_ids=[self.a], seed=0, max_tokens=max_tokens, grammar=grammar, output_ids=list(output_ids)
        )
        self.num_jobs += n
        return list(
            self.intake.accept(Submit(dict.fromkeys(range(self.num_jobs - n, self.num_jobs), job), {}))
        )

    def run_until_done(self, sequences):
        while not all(each.finish_reason or each in self.errors for each in sequences):
            for sequence, error in self.intake.take_ready():
                if error or sequence.finish_reason:
                    self.end(sequence, error)
                else:
                    self.scheduler.add(sequence)
            self.now += STEP_S
            step = self.scheduler.schedule()
            errors = self.scheduler.update(Result(step, [self.sample(each) for each in step.sequences]))
            for sequence in step.sequences:
                if sequence in errors or sequence.finish_reason:
                    self.end(sequence, errors.get(sequence))

    def sample(self, sequence):
        token_id = self.b if sequence.matcher and sequence.matcher.allowed()[self.b] else self.a
        return ChunkResult(tokens=[Sampled(token_id, None)])

    def end(self, sequence, error):
        if error:
            self.errors[sequence] = str(error)
        self.intake.discard(sequence)
        self.scheduler.remove(sequence)


@pytest.mark.parametrize(("num_requests", "n"), [(1, 63), (63, 1)])
@pytest.mark.parametrize("num_replayed", [0, 50])
def test_others_keep_their_pace_beside_slow_grammars(monkeypatch, num_requests, n, num_replayed):
    engine = PacedEngine(monkeypatch, slow_s=0.02)
    for _ in range(num_requests):
        engine.submit("/[ab]/+", n, output_ids=[engine.b] * num_replayed)
    others = engine.submit(None, max_tokens=500) + engine.submit('"a"+', max_tokens=200)
    engine.run_until_done(others)
    assert [each.finish_reason for each in others] == ["length", "length"]
    assert engine.now < 2 * 500 * STEP_S


def test_the_allowance_is_for_all_choices_together(monkeypatch):
    engine = PacedEngine(monkeypatch, slow_s=0.02)
    alone, many = engine.submit("/[ab]/+"), engine.submit("/[ab]/+", n=63)
    engine.run_until_done(alone + many)
    assert alone[0].finish_reason == "length"
    assert all("ms a token" in engine.errors[each] for each in many)


@pytest.mark.parametrize(("lark", "reason"), [("/[ab]{10}/", "stop"), ("/[ab]{11}/", "length")])
def test_a_reply_that_sat_out_steps_ends_where_it_would_have(monkeypatch, lark, reason):
    engine = PacedEngine(monkeypatch, slow_s=0.02)
    engine.submit(None, max_tokens=500)
    slow = engine.submit(lark, max_tokens=10) + engine.submit(lark, max_tokens=10, output_ids=[engine.b] * 10)
    engine.run_until_done(slow)
    assert [(each.num_output_tokens, each.finish_reason) for each in slow] == [(10, reason)] * 2
