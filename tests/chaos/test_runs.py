"""`selfright chaos` against a real server, and its checkers against that history once it is spoiled."""

import copy

import msgspec
import psutil
import pytest

from selfright.chaos.checkers import analyze
from selfright.chaos.history import Attempt
from support.chaos import chaos, num_faults
from support.checkpoints import checkpoint
from support.commands import PATIENCE_S, start
from support.engines import IS_VLLM
from support.server import is_gone, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chaos")


@pytest.fixture(scope="module")
def passed(folder):
    return chaos(
        folder,
        checkpoint("idefics3"),
        1,
        10,
        "--rounds",
        1,
        "--hang-timeout",
        0.5,
        "--speculative-model",
        "[ngram]",
        num_gateway_kills=1,
    )


def test_a_run_with_every_fast_path_on_keeps_every_promise(passed, folder):
    assert num_faults(passed) >= 30
    assert passed.after.metrics["vllm:prefix_cache_hits_total"] > 0
    assert passed.after.metrics["vllm:spec_decode_num_accepted_tokens_total"] > 0
    assert any(
        attempt.manner == "impatient" and attempt.endings == ["hung up"] for attempt in passed.attempts
    )
    assert max(attempt.usage[0] for attempt in passed.attempts if attempt.usage) > 1024
    assert passed.gateway_deaths[0].num_resumed > 0
    assert {"response", "background"} <= {passed.cases[attempt.case].name for attempt in passed.attempts}
    page = (folder / "timeline.html").read_text()
    assert page.count("<line ") >= len(passed.blows) - 1
    assert "http" not in page
    crash, scribble = passed.drills[:2]
    assert crash.num_faults == scribble.num_faults == 1
    if not IS_VLLM:
        assert crash.standby_pids
        assert crash.num_recomputed < crash.page_tokens < scribble.num_recomputed
        assert f"<td>{scribble.num_recomputed}</td><td>1</td>" in page
    assert 'class="recomputed" x=' in page


def test_a_run_that_is_told_to_stop_leaves_no_server(tmp_path):
    with start("chaos", checkpoint("llama"), "--out", tmp_path) as run:
        (gateway,) = wait_for(psutil.Process(run.pid).children)
        run.terminate()
        assert run.wait(PATIENCE_S) == 130
    assert is_gone(gateway.pid)


def finished(history):
    """A request under load that got a whole answer."""
    return next(
        attempt
        for attempt in history.attempts
        if attempt.purpose == "load" and attempt.endings == ["done"] and len(attempt.choices[0].token_ids) > 3
    )


def change_sample(history, **changes):
    index = next(
        i for i, sample in enumerate(history.samples) if sample.at > history.ready_at and sample.num_ready
    )
    history.samples[index] = msgspec.structs.replace(history.samples[index], **changes)


def change_samples(history, first_share, **changes):
    first = int(first_share * len(history.samples))
    history.samples[first:] = [msgspec.structs.replace(each, **changes) for each in history.samples[first:]]


def claim_health_while_loading(history):
    """A forked server can be ready by its second sample, so two earlier ones are added."""
    first = msgspec.structs.replace(history.samples[0], health=200, num_ready=0, num_restarts=0)
    history.samples[:0] = [msgspec.structs.replace(first, at=first.at - seconds) for seconds in (2, 1)]


def claim_health_through_an_outage(history):
    """It lasts three times as long as the whole run."""
    down = msgspec.structs.replace(history.samples[-1], live=200, health=200, num_ready=0)
    history.samples += [msgspec.structs.replace(down, at=down.at * times) for times in (2, 3, 4, 5)]
    history.draining_at = None


def change(history, name, **changes):
    setattr(history, name, msgspec.structs.replace(getattr(history, name), **changes))


def change_drill(history, index, **changes):
    history.drills[index] = msgspec.structs.replace(history.drills[index], **changes)


def add_to_metric(history, series, amount):
    history.after.metrics[series] += amount


def acquit_poison(history):
    next(attempt for attempt in history.attempts if attempt.purpose == "poison").endings = ["done"]


def prolong_convictions(history):
    history.blows = [msgspec.structs.replace(each, num_restarts=61) for each in history.blows]


def forget_a_request(history):
    forgotten = finished(history)
    forgotten.heard_at, forgotten.ended_at = [], history.draining_at
    history.blows = [each for each in history.blows if "hang" not in each.causes]
    change_samples(history, 0, is_idle=True)


def leak_memory(history):
    history.samples = [
        msgspec.structs.replace(each, gateway_bytes=each.gateway_bytes + int(each.at * 5e6))
        for each in history.samples
    ]


def change_token(history):
    finished(history).choices[0].token_ids[2] += 1


def resumed(history):
    """The events of a background response that outlived its gateway."""
    killed_at = history.gateway_deaths[0].at
    return next(each.events for each in history.attempts if each.began_at <= killed_at < each.ended_at)


def split_an_event(history):
    """The same text in the same number of events, but cut at another place."""
    events = resumed(history)
    first, second = [event for event in events if event.delta][:2]
    events[first.number] = msgspec.structs.replace(first, delta=first.delta + second.delta[0])
    events[second.number] = msgspec.structs.replace(second, delta=second.delta[1:])


SPOILERS = {
    "every request ends once": [
        lambda h: finished(h).endings.clear(),
        lambda h: finished(h).endings.append("done"),
        lambda h: setattr(finished(h), "endings", ["cut off"]),
        lambda h: finished(h).choices[0].finish_reasons.append("stop"),
    ],
    "answers equal the undisturbed": [
        change_token,
        lambda h: finished(h).choices[0].logprobs.append(-1.0),
        lambda h: finished(h).choices[0].token_ids.pop(),
        lambda h: setattr(finished(h).choices[0], "text", finished(h).choices[0].text + "!"),
        lambda h: setattr(finished(h), "usage", (1, 1)),
        lambda h: setattr(finished(h), "endings", ["engine_unavailable"]),
    ],
    "background responses keep their events": [
        lambda h: resumed(h).pop(7),
        lambda h: resumed(h).pop(),
        lambda h: resumed(h).insert(7, resumed(h)[7]),
        lambda h: resumed(h).clear(),
        split_an_event,
    ],
    "only poison is quarantined": [
        lambda h: setattr(finished(h), "endings", ["request_quarantined"]),
        acquit_poison,
    ],
    "poison is convicted soon": [prolong_convictions],
    "harmless callers make progress": [forget_a_request],
    "a crash recomputes at most a page": [lambda h: change_drill(h, 0, num_recomputed=33, page_tokens=32)],
    "only scribbled pages are damaged": [
        lambda h: change_drill(h, 0, num_damaged_pages=1),
        lambda h: change_drill(h, 1, num_damaged_pages=0, page_tokens=32),
    ],
    "the standby takes over": [lambda h: change_drill(h, 0, standby_pids=[123])],
    "pauses are short": [lambda h: setattr(h, "max_pause_s", 1e-6)],
    "health tells the truth": [
        lambda h: change_sample(h, live=0),
        lambda h: change_sample(h, health=503),
        claim_health_through_an_outage,
        claim_health_while_loading,
    ],
    "metrics match what happened": [
        lambda h: add_to_metric(h, "selfright_engine_restarts_total/0", 1),
        lambda h: add_to_metric(h, "selfright_engine_faults_total/exception", 1),
        lambda h: add_to_metric(h, "selfright_guard_rejections_total/invalid_value", -1),
        lambda h: add_to_metric(h, "selfright_standbys_lost_total/0", 10),
        lambda h: add_to_metric(h, "vllm:generation_tokens_total", 10**6),
    ],
    "nothing leaks": [
        lambda h: change(h, "after", num_descriptors=h.after.num_descriptors + 1),
        lambda h: change(h, "after", stray_processes=[123]),
        lambda h: add_to_metric(h, "vllm:kv_cache_usage_perc", 0.01),
        lambda h: change(h, "remains", processes=[123]),
        lambda h: change(h, "remains", files=["/dev/shm/ring"]),
    ],
    "memory is flat": [leak_memory],
    "the run is complete": [lambda h: h.mishaps.append("the server exited")],
}


@pytest.mark.parametrize(("promise", "spoil"), [(name, each) for name in SPOILERS for each in SPOILERS[name]])
def test_each_checker_fails_on_a_bad_history(passed, promise, spoil):
    history = copy.deepcopy(passed)
    spoil(history)
    verdict = analyze(history)
    assert verdict.outcome == "fail"
    assert verdict.findings[promise]
    assert verdict.findings.keys() == SPOILERS.keys()


def test_a_difference_is_excused_only_if_a_nudge_reproduces_it_and_never_for_an_exact_engine(passed):
    history = copy.deepcopy(passed)
    history.is_exact = False
    attempt = finished(history)
    unmoved = copy.deepcopy(attempt.choices)
    change_token(history)
    place = next(number for number, each in enumerate(history.attempts) if each is attempt), 0
    probe = Attempt(case=attempt.case, purpose="probe", manner="whole", lane=0, began_at=1e9, probe_of=place)
    probe.endings, probe.choices = ["done"], unmoved
    history.attempts.append(probe)
    assert analyze(history).outcome == "fail"
    probe.choices = copy.deepcopy(attempt.choices)
    assert analyze(history).outcome == "pass"
    assert analyze(history).summary != analyze(passed).summary, "the tie was not counted"
    history.is_exact = True
    assert analyze(history).outcome == "fail"


def test_a_run_in_which_no_fault_met_a_request_is_no_pass(passed):
    history = copy.deepcopy(passed)
    history.after.metrics["selfright_requests_resumed_total"] = 0
    assert analyze(history).outcome == "unknown"


def test_a_run_in_which_the_gateways_death_met_no_response_is_no_pass(passed):
    history = copy.deepcopy(passed)
    history.gateway_deaths = [msgspec.structs.replace(history.gateway_deaths[0], num_resumed=0)]
    assert analyze(history).outcome == "unknown"
