"""Each request ends in one log record, which says why it failed or was slow."""

import json
import re
import signal
import socket
import uuid
from pathlib import Path

import pytest
import structlog.testing

from selfright.contract.errors import Code, Problem
from selfright.gateway.http.request_log import RequestRecord
from support.replies import chat
from support.server import wait_for

MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"
LONG = chat("Go on and on.", max_tokens=4000, ignore_eos=True, stream=True)


@pytest.fixture
def named():
    return {"X-Request-Id": uuid.uuid4().hex}


def last_record(server, named):
    """After a later request's record, so that a second record of this one would be there too."""
    server.get("/v1/models", headers={"X-Request-Id": (later := uuid.uuid4().hex)})
    assert server.records_of(later)[0]["event"] == "request answered"
    [record] = server.records_of(named["X-Request-Id"])
    return record


def test_a_finished_request_says_who_asked_and_where_its_time_went(server, named):
    body = chat("Tell me about the tide and the moon. " * 12, max_tokens=9, ignore_eos=True, user="ann" * 100)
    server.answer(body)
    usage = server.generate(body, headers=named).json()["usage"]
    record = last_record(server, named)
    expected = {
        "event": "request finished",
        "route": "/v1/chat/completions",
        "status": 200,
        "key": 1,
        "user": body["user"][:128],
        "peer": "127.0.0.1",
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "completion_tokens": 9,
        "replica": 0,
        "resumptions": 0,
        "paused_s": 0,
        "finish_reason": "length",
    }
    assert {name: record.get(name) for name in expected} == expected
    assert record["cached_tokens"] > 0
    phases_s = [record[name] for name in ("check_s", "queue_s", "prefill_s", "decode_s")]
    assert min(phases_s) >= 0
    assert 0 < sum(phases_s) <= record["duration_s"] + 0.003  # each is rounded
    documented = set(re.findall(r"`(\w+)`", MANUAL.read_text()))
    assert record.keys() <= documented


def test_a_refusal_names_its_code_and_field(server, named):
    server.generate(chat("Hi", temperature=-1, stream=True, user="ann"), headers=named)
    record = last_record(server, named)
    facts = [record[name] for name in ("event", "status", "code", "param", "user")]
    assert facts == ["request refused", 400, "invalid_value", "temperature", "ann"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (chat("Hi", structured_outputs={"Is my secret safe?": True}), "structured_outputs"),
        (chat("Hi", logit_bias={"Is my secret safe?": 500}), "logit_bias"),
        ({"messages": [{"role": "Is my secret safe?", "content": "Hi"}]}, "messages[0].role"),
    ],
)
def test_prompt_text_in_the_wrong_place_is_not_logged_as_a_param(server, named, body, param):
    server.generate(body, headers=named)
    assert last_record(server, named)["param"] == param


def test_a_wrong_key_is_no_key_and_a_route_is_bounded(server, named):
    server.get("/" + "x" * 2000 + "?secret", headers=named | {"Authorization": "Bearer wrong"})
    record = last_record(server, named)
    assert (record["status"], record["route"], record.get("key")) == (401, "/" + "x" * 127, None)


def test_a_stream_that_is_cut_is_no_refusal(server, named):
    with server.generate(LONG, headers=named | {"X-Selfright-Timeout": "2"}, stream=True) as response:
        with server.frozen():
            assert "request_timeout" in response.text
        record = last_record(server, named)
    assert [record[name] for name in ("event", "status", "code")] == ["stream cut", 200, "request_timeout"]
    assert record["completion_tokens"] > 0
    assert "finish_reason" not in record


def test_a_caller_who_gives_up_in_the_queue_shows_that_wait(server, named):
    body = json.dumps(LONG)
    headers = named | {"Host": "a", "Authorization": f"Bearer {server.key}", "Content-Length": len(body)}
    lines = ["POST /v1/chat/completions HTTP/1.1", *(f"{n}: {v}" for n, v in headers.items()), "", body]
    server.wait_until_idle()
    with server.frozen():
        with socket.create_connection(server.address) as caller:
            caller.sendall("\r\n".join(lines).encode())
            wait_for(lambda: server.status["engines"][0]["num_requests"])
        [record] = server.records_of(named["X-Request-Id"])
    assert (record["event"], record["status"], record["prefill_s"]) == ("caller hung up", 499, 0)
    assert record["queue_s"] > 0


def test_a_resumed_request_shows_its_pause_and_a_signal_is_logged(server, named):
    with server.generate(LONG, headers=named, stream=True) as response:
        pauses = server.metric("selfright_stream_pause_seconds_count")
        server.kill_engine()
        wait_for(lambda: server.metric("selfright_stream_pause_seconds_count") > pauses)
        response.close()
    [record] = server.records_of(named["X-Request-Id"])
    assert (record["status"], record["resumptions"]) == (200, 1)
    assert 0 < record["paused_s"] <= record["decode_s"]
    restarts = server.restarts
    server.process.send_signal(signal.SIGHUP)
    assert server.wait_for_log("signal received")["signal"] == "SIGHUP"
    wait_for(lambda: server.restarts > restarts)
    server.engine_pids()


@pytest.mark.parametrize(
    ("facts", "events"),
    [
        ({"status": 200}, []),
        ({"has_hung_up": True}, []),
        ({"status": 429, "problem": Problem(Code.OVERLOADED, "")}, ["request refused"]),
        ({"status": 200, "problem": Problem(Code.ENGINE_UNAVAILABLE, "")}, ["stream cut"]),
        ({"status": 500, "problem": Problem(Code.INTERNAL_ERROR, ""), "bug": KeyError()}, ["request failed"]),
    ],
)
def test_only_errors_are_left_when_requests_are_not_logged(facts, events):
    with structlog.testing.capture_logs() as records:
        RequestRecord("id", "POST", "/v1/completions", "127.0.0.1", **facts).write(None, errors_only=True)
    assert [record["event"] for record in records] == events
