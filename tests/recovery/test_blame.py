"""A request that breaks the engine fails alone, and leaves a file with which to break another."""

import contextlib
import json
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from support.commands import run
from support.engines import replay_flags
from support.replies import chat, outcome_of, outcome_of_events, together
from support.server import wait_for
from support.streams import endless, sampled

MATES = [sampled(seed, max_tokens=200) for seed in range(7)]


@pytest.fixture(scope="module")
def undisturbed(fragile):
    return [outcome_of(fragile.answer(body)) for body in MATES]


@pytest.mark.parametrize(
    ("kind", "seed", "most_restarts"),
    [("device_assert", 101, 6), ("abort", 102, 6), ("nan", 103, 0), ("oom", 104, 0)],
)
def test_poison_fails_alone_and_is_then_refused_at_the_door(server, undisturbed, kind, seed, most_restarts):
    restarts = server.restarts
    server.inject(kind, seed)
    with ThreadPoolExecutor(len(MATES)) as pool:
        streams = [server.stream(body) for body in MATES]
        firsts = list(pool.map(next, streams))
        error = server.refusal(sampled(seed), 422)
        mates = [outcome_of_events([first, *rest]) for first, rest in zip(firsts, streams, strict=True)]
    assert error["code"] == "request_quarantined"
    assert kind in error["message"]
    assert mates == undisturbed
    assert server.restarts - restarts <= most_restarts

    num_faults = server.status["totals"]["faults"]
    assert server.refusal(sampled(seed, stream=True), 422)["code"] == "request_quarantined"
    assert server.status["totals"]["faults"] == num_faults
    assert server.status["quarantined"][-1]["kind"] == kind


@pytest.mark.parametrize(("kind", "seed", "most_restarts"), [("segfault", 111, 6), ("nan", 112, 0)])
def test_poison_that_strikes_only_while_decoding_is_quarantined(
    server, undisturbed, kind, seed, most_restarts
):
    restarts, mate = server.restarts, server.stream(MATES[0])
    server.post("/admin/faults", {"kind": kind, "seed": seed, "phase": "decode"}).raise_for_status()
    first = next(mate)
    assert (
        server.answer(sampled(seed) | {"max_tokens": 1, "min_tokens": 0})["usage"]["completion_tokens"] == 1
    )
    assert server.refusal(sampled(seed), 422)["code"] == "request_quarantined"
    assert outcome_of_events([first, *mate]) == undisturbed[0]
    assert server.restarts - restarts <= most_restarts


def test_a_caller_who_never_waits_for_the_watchdog_is_quarantined_and_its_mate_is_not(server):
    def attempt():
        error = server.generate(sampled(113), headers={"X-Selfright-Timeout": "0.4"}).json()["error"]
        return error["code"] != "request_timeout" and error["code"]

    restarts, num_quarantined = server.restarts, server.metric("selfright_requests_quarantined_total")
    server.inject("hang", 113)
    with contextlib.closing(server.stream(endless())) as mate:
        next(mate)
        assert wait_for(attempt) == "request_quarantined"
    assert server.restarts - restarts <= 6
    assert server.metric("selfright_requests_quarantined_total") == num_quarantined + 1


def test_requests_that_share_a_seed_are_not_blamed_for_two_passing_nans(server):
    bodies = [sampled(114, max_tokens=200) | chat(f"Question {number}?") for number in range(8)]
    expected = together(server, bodies)
    streams = [server.stream(body) for body in bodies]
    with ThreadPoolExecutor(len(streams)) as pool:
        firsts = list(pool.map(next, streams))
    with server.frozen():
        server.inject("nan")
        server.inject("nan")
    assert [
        outcome_of_events([first, *rest]) for first, rest in zip(firsts, streams, strict=True)
    ] == expected


def test_a_fault_for_one_request_fires_once_and_never_for_another(server):
    drill = {"kind": "illegal_address", "request_id": "mine"}
    assert server.post("/admin/faults", drill).json()["error"]["param"] == "request_id"
    restarts = server.restarts
    with server.generate(endless() | {"stream": True}, headers={"X-Request-Id": "mine"}, stream=True):
        with server.frozen():
            assert [server.post("/admin/faults", drill).status_code for _ in range(2)] == [200, 400]
        wait_for(lambda: server.restarts > restarts)
    server.answer(sampled(1, max_tokens=20))
    assert server.restarts == restarts + 1


def test_busy_mates_do_not_shield_a_request_that_never_fits_in_memory(server):
    num_faults = server.status["totals"]["faults"]
    server.inject("oom", 110)
    with contextlib.ExitStack() as stack:
        for seed in range(7):
            next(stack.enter_context(contextlib.closing(server.stream(endless(seed)))))
        assert server.refusal(sampled(110), 422)["code"] == "request_quarantined"
    # Nine halvings take a step of 512 tokens down to one, where it gets five tries.
    assert server.status["totals"]["faults"] - num_faults <= 9 + 5


def test_a_stream_that_turns_poisonous_ends_with_an_error_that_the_client_raises(server):
    arguments = chat("Go on.", model="", stream=True, extra_body={"ignore_eos": True})
    response = server.client.chat.completions.with_raw_response.create(**arguments)
    server.inject("illegal_address", int(response.headers["X-Selfright-Seed"]))
    with pytest.raises(openai.APIError) as raised:
        list(response.parse())
    assert raised.value.code == "request_quarantined"
    # A retry would get another seed from the server, and must not get past the door by that.
    with pytest.raises(openai.UnprocessableEntityError):
        server.client.chat.completions.create(**arguments)


def test_sighup_clears_the_quarantine(server):
    server.inject("nan", 105)
    server.refusal(sampled(105), 422)
    server.disarm()
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: not server.status["quarantined"])
    server.answer(sampled(105, max_tokens=5))


def test_an_incident_file_is_private_and_reproduces_the_fault(server):
    server.inject("device_assert", 106)
    server.refusal(sampled(106) | chat("A secret about parrots."), 422)
    file = Path(wait_for(lambda: server.status["incidents"][-1]["file"]))
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "parrots" not in json.dumps(server.status) + "".join(server.lines)
    result = run("replay", file, *replay_flags())
    assert result.returncode == 0, result.stderr
    assert "Reproduced: device_assert" in result.stdout


def test_a_fault_that_no_request_caused_is_not_reproduced(server):
    stream = server.stream(endless() | {"max_tokens": 600})
    next(stream)
    server.kill_engine()
    list(stream)
    result = run("replay", wait_for(lambda: server.status["incidents"][-1]["file"]), *replay_flags())
    assert result.returncode == 3, result.stderr
    assert "Not reproduced" in result.stdout
