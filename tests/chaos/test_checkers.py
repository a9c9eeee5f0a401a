"""The checkers on small written histories: what is wrong must fail, and what is only slow must pass."""

import pytest

from selfright.chaos.checkers import (
    answers_equal_the_undisturbed,
    health_tells_the_truth,
    only_poison_is_quarantined,
)
from selfright.chaos.client import hear_choice, is_progress
from selfright.chaos.history import DOUBLE_NAN, Attempt, Blow, Case, History, Said, Sample
from selfright.chaos.liveness import harmless_callers_make_progress, poison_is_convicted_soon

QUARANTINED = "request_quarantined"


def attempt(purpose, manner, ending="done", began_at=0.0, **fields):
    return Attempt(
        case=0, purpose=purpose, manner=manner, lane=0, began_at=began_at, endings=[ending], **fields
    )


def history(*attempts, **fields):
    return History(model="m", seed=0, cases=[Case("text", "/", {})], attempts=list(attempts), **fields)


def call(name=None, arguments="", **index):
    return {"function": {"arguments": arguments} | ({"name": name} if name else {}), **index}


WHOLE = {"reasoning": "Hm.", "content": "Ahoy!", "tool_calls": [call("row", "{}"), call("sail", "[1]")]}
DELTAS = [
    {"role": "assistant", "content": ""},
    {"content": "Ah"},
    {"tool_calls": [call("row", index=0)]},
    {"reasoning": "Hm."},
    {"tool_calls": [call(arguments="{", index=0), call("sail", "[1]", index=1)]},
    {"content": "oy!"},
    {"tool_calls": [call(arguments="}", index=0)]},
]


def deviations(deltas, ending):
    whole, streamed = Said(), Said()
    hear_choice(whole, {"message": WHOLE, "finish_reason": None})
    for delta in deltas:
        hear_choice(streamed, {"delta": delta, "finish_reason": None})
    reference = attempt("reference", "whole", choices={0: whole})
    load = attempt("load", "stream", ending, choices={0: streamed})
    return list(answers_equal_the_undisturbed(history(reference, load)))


def test_a_stream_may_interleave_content_reasoning_and_calls():
    assert not deviations(DELTAS, "done")
    for count in range(len(DELTAS)):
        assert not deviations(DELTAS[:count], "hung up")
        assert deviations(DELTAS[:count], "done")


@pytest.mark.parametrize("ending", ["done", "hung up"])
@pytest.mark.parametrize(
    "last", [{"content": "}"}, {"reasoning": "}"}, {"tool_calls": [call(arguments="}", index=1)]}]
)
def test_text_in_the_wrong_part_is_found(last, ending):
    assert deviations([*DELTAS[:-1], last], ending)


def test_an_empty_delta_is_no_progress():
    empty = {"index": 0, "delta": {"content": ""}, "finish_reason": None}
    assert not is_progress({"choices": [empty]})
    assert is_progress({"choices": [empty | {"token_ids": [7]}]})


def poisoning(num_restarts, heard_after, restart_s, manner="stream"):
    """One user's stream beside a poison request. It hears a token after each restart in `heard_after`."""
    end = (num_restarts + 1) * restart_s
    heard_at = [(count + 0.5) * restart_s for count in heard_after]
    return history(
        attempt("poison", manner, QUARANTINED, ended_at=end),
        attempt("load", "stream", ended_at=end, heard_at=heard_at),
        blows=[Blow("poison", 0, end, {"abort": (1, 40)}, num_restarts)],
        samples=[Sample(count * restart_s, 200, 200, 1, count, 1, 1) for count in range(1, num_restarts + 1)],
    )


@pytest.mark.parametrize("restart_s", [0.01, 1000])
@pytest.mark.parametrize("manner", ["stream", "impatient"])
def test_a_conviction_is_judged_by_its_restarts_and_not_by_its_time(manner, restart_s):
    assert not list(poison_is_convicted_soon(poisoning(17, [], restart_s, manner)))
    assert list(poison_is_convicted_soon(poisoning(18, [], restart_s, manner)))


@pytest.mark.parametrize("restart_s", [0.01, 1000])
def test_a_harmless_stream_must_not_wait_out_a_whole_conviction(restart_s):
    assert not list(harmless_callers_make_progress(poisoning(16, [8], restart_s)))
    assert list(harmless_callers_make_progress(poisoning(16, [1], restart_s)))


def waiting(num_samples, *, is_idle, sample_s=0.25, **fields):
    samples = [Sample(count * sample_s, 200, 200, 1, 0, 1, 1, is_idle) for count in range(1, num_samples + 1)]
    caller = attempt("load", "whole", ended_at=(num_samples + 1) * sample_s)
    return list(harmless_callers_make_progress(history(caller, samples=samples, **fields)))


def test_a_caller_may_wait_for_a_busy_starved_or_hung_engine_but_not_for_an_idle_one():
    assert waiting(41, is_idle=True)
    assert not waiting(40, is_idle=True, sample_s=1000)
    assert not waiting(1000, is_idle=False)
    assert not waiting(41, is_idle=True, blows=[Blow("stop the engine", 0, 10, {"hang": (1, 1)})])


@pytest.mark.parametrize(
    ("endings", "num_met", "is_wrong"),
    [
        (["done", "done", "done"], 3, False),
        (["done", QUARANTINED, "done"], 1, False),
        (["done", QUARANTINED, "done"], 3, True),
        (["done", QUARANTINED, QUARANTINED], 1, True),
        (["done", "engine_unavailable", "done"], 1, True),
    ],
)
def test_two_nans_must_not_convict_requests_for_sharing_a_seed(endings, num_met, is_wrong):
    attempts = [attempt("evaluation", "stream", ending) for ending in endings]
    findings = list(
        only_poison_is_quarantined(history(*attempts, blows=[Blow(DOUBLE_NAN, 0, 1, num_met=num_met)]))
    )
    assert bool(findings) == is_wrong


def test_only_an_impatient_caller_may_leave_poison_unconvicted():
    assert not list(only_poison_is_quarantined(history(attempt("poison", "impatient", "hung up"))))
    assert list(only_poison_is_quarantined(history(attempt("poison", "impatient", "done"))))
    assert list(only_poison_is_quarantined(history(attempt("poison", "stream", "hung up"))))


@pytest.mark.parametrize(
    ("outages_s", "is_true"),
    [
        ([1, 1, 7], True),
        ([1, 1, 12], False),
        ([11, 10, 12], True),
        ([11, 10, 40], False),
        ([1, 1, 1, 6, 12], True),
    ],
)
def test_health_may_stay_good_through_a_restart_as_slow_as_the_others(outages_s, is_true):
    states = [(503, 0, 0)] * 60 + [(200, 1, 0)]
    for number, seconds in enumerate(outages_s, 1):
        states += [(200, 0, number)] * seconds + [(200, 1, number)]
    samples = [Sample(at, 200, *state, 0, 0) for at, state in enumerate(states)]
    assert (not list(health_tells_the_truth(history(samples=samples, ready_at=60)))) == is_true
