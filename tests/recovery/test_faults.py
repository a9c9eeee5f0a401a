"""Each fault has a name and a cure, and no stream notices more than a pause."""

import contextlib
import os
import signal
import socket

import psutil
import pytest
from transformers import AutoTokenizer

from support.checkpoints import checkpoint
from support.pictures import image_part, picture
from support.replies import chat, disturbed, outcome_of, outcome_of_events, text_part, together
from support.server import is_gone, wait_for
from support.streams import sampled

EIGHT = [sampled(seed) for seed in range(8)]


@pytest.fixture(scope="module")
def undisturbed(fragile):
    return [outcome_of(fragile.answer(body)) for body in EIGHT]


def last_incident(server):
    return wait_for(lambda: (last := server.status["incidents"][-1])["recovery_seconds"] is not None and last)


def test_eight_sampled_streams_are_unchanged_by_three_kills(server, undisturbed):
    restarts = server.restarts
    assert disturbed(server, EIGHT, server.kill_engine, times=3) == undisturbed
    assert server.restarts == restarts + 3
    assert len({outcome.choices[0].text for outcome in undisturbed}) == 8


@pytest.mark.parametrize(
    ("kind", "last_words"),
    [
        ("illegal_address", "illegal memory access"),
        ("device_assert", "device-side assert"),
        ("abort", "Aborted"),
        ("segfault", "Segmentation fault"),
        ("hang", "injection.py"),  # its stack
    ],
)
def test_a_fatal_fault_is_named_and_the_engine_replaced(server, undisturbed, kind, last_words):
    (pid,), count = server.engine_pids(), server.metric("selfright_engine_faults_total", kind=kind)
    assert disturbed(server, EIGHT[:2], lambda: server.inject(kind)) == undisturbed[:2]
    incident = last_incident(server)
    assert (incident["kind"], incident["num_requests"], incident["restarted"]) == (kind, 2, True)
    assert last_words in "\n".join(incident["last_output"])
    assert server.metric("selfright_engine_faults_total", kind=kind) == count + 1
    assert [
        record["kind"] for record in server.logged("engine fault") if record["incident"] == incident["id"]
    ] == [kind]
    assert is_gone(pid)


def test_a_stopped_engine_is_a_hang(server, undisturbed):
    assert disturbed(server, EIGHT[:2], lambda: server.kill_engine(signal.SIGSTOP)) == undisturbed[:2]
    assert last_incident(server)["kind"] == "hang"


@pytest.mark.parametrize("kind", ["oom", "nan"])
def test_a_curable_fault_costs_no_restart(server, undisturbed, kind):
    pids, stream = server.engine_pids(), server.stream(EIGHT[0])
    events = [next(stream) for _ in range(3)]
    server.inject(kind)
    assert together(server, EIGHT[1:4]) == undisturbed[1:4]
    assert outcome_of_events([*events, *stream]) == undisturbed[0]
    incident = last_incident(server)
    assert (incident["kind"], incident["restarted"]) == (kind, False)
    assert server.engine_pids() == pids


@pytest.mark.parametrize(("kind", "count", "num_streams"), [("nan", 2, 4), ("oom", 4, 1)])
def test_faults_in_a_row_that_are_the_devices_convict_nobody(server, undisturbed, kind, count, num_streams):
    streams = [server.stream(body) for body in EIGHT[:num_streams]]
    firsts = [next(stream) for stream in streams]
    with server.frozen():
        for _ in range(count):
            server.inject(kind)
    outcomes = [outcome_of_events([first, *rest]) for first, rest in zip(firsts, streams, strict=True)]
    assert outcomes == undisturbed[:num_streams]
    assert [incident["kind"] for incident in server.status["incidents"][-count:]] == [kind] * count


def test_idle_connections_cannot_take_the_descriptors_that_a_restart_needs(server, undisturbed):
    gateway = psutil.Process(server.process.pid)
    limits, address = gateway.rlimit(psutil.RLIMIT_NOFILE), ("127.0.0.1", int(server.url.rpartition(":")[2]))
    (pid,), stream = server.engine_pids(), server.stream(EIGHT[0])
    first = next(stream)
    gateway.rlimit(psutil.RLIMIT_NOFILE, (128, limits[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(gateway.rlimit, psutil.RLIMIT_NOFILE, limits)
        idlers = [stack.enter_context(socket.create_connection(address)) for _ in range(200)]
        assert idlers[0].recv(1) == b""
        os.kill(pid, signal.SIGKILL)
        assert outcome_of_events([first, *stream]) == undisturbed[0]


def test_choices_stop_strings_and_a_sampled_image_token_survive_a_kill(server, undisturbed):
    image_token_id = AutoTokenizer.from_pretrained(checkpoint("idefics3")).convert_tokens_to_ids("<image>")
    pictured = sampled(3, logit_bias={image_token_id: 40}, frequency_penalty=2) | chat(
        [image_part(picture(80, 60)), text_part("Well?")]
    )
    bodies = [sampled(1, n=3), EIGHT[2] | {"stop": undisturbed[2].choices[0].text[-40:-20]}, pictured]
    expected = [outcome_of(server.answer(body)) for body in bodies]
    assert expected[1].choices[0].finish_reason == "stop"
    assert image_token_id in expected[2].choices[0].token_ids[:3]
    assert disturbed(server, bodies, server.kill_engine) == expected


def test_a_request_sent_while_there_is_no_engine_waits_for_one(server, undisturbed):
    os.kill(server.engine_pids()[0], signal.SIGKILL)
    assert server.get("/health").status_code == 200
    assert outcome_of(server.answer(EIGHT[0])) == undisturbed[0]


def test_silent_damage_is_found_by_the_canary_before_any_request_is_blamed(server):
    server.inject("canary")
    server.inject("nan", seed=77)
    assert server.refusal(sampled(77), 422)["code"] == "request_quarantined"
    assert [incident["kind"] for incident in server.status["incidents"][-4:]] == [
        "nan",
        "canary",
        "nan",
        "nan",
    ]


def test_sighup_replaces_the_engine_and_loses_nothing(server, undisturbed):
    pids, num_faults = server.engine_pids(), server.status["totals"]["faults"]
    stream = server.stream(EIGHT[0])
    events = [next(stream) for _ in range(3)]
    server.process.send_signal(signal.SIGHUP)
    assert outcome_of_events([*events, *stream]) == undisturbed[0]
    assert server.engine_pids() != pids
    assert server.status["totals"]["faults"] == num_faults


def test_the_death_of_every_guard_worker_is_survived(server, undisturbed):
    for pid in server.status["guard_pids"]:
        os.kill(pid, signal.SIGKILL)
    assert outcome_of(server.answer(EIGHT[0])) == undisturbed[0]


def test_the_death_of_the_launcher_and_then_of_its_engine_is_survived(server, undisturbed):
    def kill_both():
        os.kill(server.status["launcher_pid"], signal.SIGKILL)
        server.kill_engine()

    (engine_pid,) = server.engine_pids()
    assert disturbed(server, EIGHT[:2], kill_both) == undisturbed[:2]
    assert not os.path.exists(f"/proc/{engine_pid}"), "the orphan was not reaped"
