"""Full queues, deadlines, and callers who hang up or stop reading."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

import pytest

from support.checkpoints import checkpoint
from support.server import Server, wait_for
from support.streams import endless, sampled

NUM_SLOTS = 2 + 4


@pytest.fixture(scope="module")
def narrow():
    flags = ["--max-num-seqs", 2, "--max-queued-requests", 4, "--queue-timeout", 3, "--hang-timeout", 600]
    with Server(checkpoint("llama"), *flags) as server:
        yield server


@pytest.fixture
def server(narrow):
    yield narrow
    narrow.wait_until_idle()
    narrow.answer(sampled(0, max_tokens=2))
    assert narrow.restarts == 0


def send_raw(server, body, receive_buffer_bytes=None):
    caller, data = socket.socket(), json.dumps(body).encode()
    if receive_buffer_bytes:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    caller.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    caller.sendall(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )
    return caller


def test_ten_times_the_capacity_gets_429_without_waiting_for_the_engine(server):
    with server.frozen(), ThreadPoolExecutor(10 * NUM_SLOTS) as pool:
        responses = as_completed(
            [pool.submit(server.generate, sampled(seed)) for seed in range(10 * NUM_SLOTS)]
        )
        at_once = [each.result() for each in islice(responses, 9 * NUM_SLOTS)]
        assert server.get("/health/live").status_code == 200
        waited = [each.result() for each in responses]
    assert {(each.status_code, each.json()["error"]["code"]) for each in at_once + waited} == {
        (429, "overloaded")
    }
    assert all(each.headers["Retry-After"] for each in at_once + waited)
    assert sum("--max-queued-requests" in each.text for each in at_once + waited) >= 8 * NUM_SLOTS
    assert all("--queue-timeout" in each.text for each in waited)


def test_a_deadline_ends_a_request_that_waits_and_one_that_streams(server):
    with server.frozen():
        response = server.generate(sampled(1), headers={"X-Selfright-Timeout": "0.2"})
    assert (response.status_code, response.json()["error"]["code"]) == (504, "request_timeout")

    response = server.generate(
        endless() | {"stream": True}, headers={"X-Selfright-Timeout": "2"}, stream=True
    )
    with server.frozen():
        *_, error, done = filter(None, response.iter_lines())
    assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == "request_timeout"
    assert done == b"data: [DONE]"


def test_a_quiet_stream_is_kept_alive_with_an_empty_delta(server):
    stream = server.stream(endless())
    next(stream)
    with server.frozen():
        quiet = next(event for event in stream if not event["choices"][0]["token_ids"])
    assert quiet["choices"][0]["delta"] == {}
    stream.close()


def test_300_streams_that_are_dropped_leave_nothing_behind(server):
    finished = server.status["totals"]["finished"]
    for seed in range(300):
        with send_raw(server, endless(seed) | {"stream": True}) as caller:
            if seed % 2:
                caller.recv(1)
    server.wait_until_idle()
    assert server.status["totals"]["finished"] == finished


def test_a_caller_who_hangs_up_on_a_whole_reply_stops_its_work(server):
    totals = server.status["totals"]
    with send_raw(server, endless()):
        wait_for(lambda: server.status["load"]["running"])
    server.wait_until_idle()
    assert server.status["totals"]["finished"] == totals["finished"]
    assert server.status["totals"]["generation_tokens"] - totals["generation_tokens"] < 4000


def test_a_caller_who_stops_reading_holds_up_nobody(server):
    finished = server.status["totals"]["finished"]
    flood = sampled(1, max_tokens=4000, n=2, stream=True, logprobs=True, top_logprobs=20)
    with send_raw(server, flood, receive_buffer_bytes=1024) as caller:
        caller.recv(1)
        server.wait_until_idle()
        assert server.status["totals"]["finished"] == finished, "the socket took the whole reply"
        server.answer(sampled(2, max_tokens=5))
