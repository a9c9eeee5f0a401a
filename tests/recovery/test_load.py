"""Full queues, deadlines, and callers who hang up or stop reading."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import islice

import pytest

from support.checkpoints import checkpoint
from support.oracle import load_tokenizer
from support.server import Server, wait_for
from support.streams import endless, sampled

NUM_SLOTS = 2 + 4
MIB = 2**20
ALL_LOGPROBS = {"logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def narrow():
    flags = ["--max-num-seqs", 2, "--max-queued-requests", 4, "--queue-timeout", 3, "--hang-timeout", 600]
    with Server(checkpoint("llama"), *flags, constants={"gateway.replies.reply._KEEP_ALIVE_S": 1}) as server:
        yield server


@pytest.fixture
def server(narrow):
    yield narrow
    narrow.wait_until_idle()
    narrow.answer(sampled(0, max_tokens=2))
    assert narrow.restarts == 0
    wait_for(lambda: not held(narrow), "the gateway to hold nothing")


def held(server):
    return server.metric("selfright_gateway_memory_bytes")


def send_raw(server, body, receive_buffer_bytes=None, num_unsent_bytes=0):
    caller, data = socket.socket(), json.dumps(body).encode()
    if receive_buffer_bytes:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    caller.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    route = b"/v1/chat/completions" if "messages" in body else b"/v1/completions"
    length = len(data) + num_unsent_bytes
    caller.sendall(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (route, length, data))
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
    flood = sampled(1, max_tokens=4000, n=2, stream=True, **ALL_LOGPROBS)
    with send_raw(server, flood, receive_buffer_bytes=1024) as caller:
        caller.recv(1)
        server.wait_until_idle()
        assert server.status["totals"]["finished"] == finished, "the socket took the whole reply"
        server.answer(sampled(2, max_tokens=5))


def test_stalled_uploads_take_no_slot(server):
    with ExitStack() as stack:
        for seed in range(10 * NUM_SLOTS):
            stack.enter_context(send_raw(server, sampled(seed), num_unsent_bytes=1))
        wait_for(lambda: held(server) > 10 * NUM_SLOTS * 2**15)
        server.answer(sampled(1, max_tokens=2))


def test_a_bias_for_every_token_is_held_once_for_all_choices(server):
    biases = dict.fromkeys(range(len(load_tokenizer(checkpoint("llama")))), 1)
    body = {"prompt": ["a", "b"], "n": 128, "max_tokens": 1}

    def weight(body):
        wait_for(lambda: not held(server))
        with send_raw(server, body):
            wait_for(lambda: server.status["load"]["waiting"] >= 256)
            return held(server)

    with server.frozen():
        assert 50 < (weight(body | {"logit_bias": biases}) - weight(body)) / len(biases) < 500
    assert len(server.answer(body | {"logit_bias": biases})["choices"]) == 256


def test_outputs_past_the_bound_get_413_or_429_and_small_requests_still_get_in(server):
    def flood(num_prompts):
        return {"prompt": ["a"] * num_prompts, "n": 128, "max_tokens": 4000, "logprobs": 20}

    error = server.refusal(flood(8), 413)
    assert (error["code"], error["param"]) == ("request_too_large", "max_tokens")
    with server.frozen(), send_raw(server, flood(4)), send_raw(server, flood(3)):
        wait_for(lambda: held(server) > 1500 * MIB)
        assert "memory" in server.refusal(flood(2), 429)["message"]
        assert server.post("/tokenize", {"prompt": "a"}).status_code == 200


def test_an_unread_reply_counts_until_it_is_read(server):
    body = sampled(1, max_tokens=3000, n=2, **ALL_LOGPROBS)
    with server.generate(body, stream=True) as response:
        server.wait_until_idle()
        assert held(server) > 2 * MIB
        choices = response.json()["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [3000, 3000]
