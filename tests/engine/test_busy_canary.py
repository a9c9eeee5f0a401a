"""An engine that is never idle still runs its canary, in the same steps as its jobs."""

import pytest

from selfright.contract.faults import Fault, FaultKind
from selfright.contract.jobs import Job
from selfright.contract.messages import Ready, Submit
from selfright.engine import loop, main
from selfright.engine.models.fused_decoder import FusedDecoder
from support.decoders import CPU, config_of
from support.engine_start import engine_of

JOBS = {number: Job(prompt_ids=[5 + number] * 40, seed=number, max_tokens=30) for number in range(2)}


@pytest.fixture(autouse=True)
def keep_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr(main, "claim", lambda *_: CPU)


def serve():
    """The reports up to the jobs' end, or up to a fault."""
    with engine_of(config_of("llama", dtype="float32")) as channel:
        assert isinstance(channel.receive(), Ready)
        channel.send(Submit(JOBS, {}))
        reports, num_finished = [], 0
        while num_finished < len(JOBS):
            if isinstance(report := channel.receive(), Fault):
                return reports, report
            reports.append(report)
            num_finished += sum(output.finish_reason is not None for output in report.outputs)
        return reports, None


def seen_by_callers(reports):
    tokens = [(output.job_id, output.token_ids) for report in reports for output in report.outputs]
    most_jobs = max(report.load.num_running + report.load.num_waiting for report in reports)
    return tokens, most_jobs, sum(report.tally.prefix_queries for report in reports)


def test_it_shares_steps_with_jobs_and_changes_nothing_that_callers_see(monkeypatch):
    undisturbed, _ = serve()
    monkeypatch.setattr(loop, "_CANARY_INTERVAL_S", 0)
    reports, fault = serve()
    assert fault is None
    assert sum(len(report.next_step.job_ids) == 3 for report in reports if report.next_step) >= 29
    assert seen_by_callers(reports) == seen_by_callers(undisturbed)


def test_it_finds_damage_that_shows_only_in_a_batch(monkeypatch):
    run = FusedDecoder.run

    def wrong_in_a_batch(self, cache, all_reduce, batch, *rest):
        hidden = run(self, cache, all_reduce, batch, *rest)
        return hidden.neg_() if len(batch.segments) > 2 else hidden

    monkeypatch.setattr(FusedDecoder, "run", wrong_in_a_batch)
    monkeypatch.setattr(loop, "_CANARY_INTERVAL_S", 0)
    assert serve()[1].kind == FaultKind.CANARY
