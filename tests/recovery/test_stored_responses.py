"""With --state-dir, background responses outlive their server. Every server here is a real process."""

import contextlib
import hashlib
import itertools
import json
import os
import resource
import signal
import sqlite3
import stat

import psutil
import pytest
import requests

from support import commands
from support.checkpoints import checkpoint
from support.pictures import data_url, red_circle
from support.replies import chat
from support.responses import (
    ROUTE,
    assert_in_sequence,
    comparable,
    create,
    follow,
    long_reply,
    stream,
    text_of,
    without_heartbeats,
)
from support.server import Server

FLAGS = ("--dtype", "float32", "--enable-fault-injection", "--hang-timeout", 600)
QUICK = {
    "gateway.replies.reply._KEEP_ALIVE_S": 0.3,
    "gateway.responses.following._KEEP_ALIVE_S": 0.3,
    "gateway.responses.keeper._RETRY_S": 0.2,
    "cli.server.hand_over._LINGER_S": 0.2,
}
LONG = long_reply(1500, background=True, temperature=1)
CUT = (requests.ConnectionError, requests.exceptions.ChunkedEncodingError)


def start(folder, *flags, constants=QUICK, **options):
    return Server(checkpoint("llama"), *FLAGS, "--state-dir", folder, *flags, constants=constants, **options)


def refusal_to_start(folder, *flags, model="llama"):
    result = commands.run("serve", checkpoint(model), "--port", 0, "--state-dir", folder, *flags)
    assert result.returncode == 1
    return json.loads(result.stderr.splitlines()[-1])["reason"]


def hear(server, heard, count):
    """Reads on from the last event that was heard."""
    with contextlib.closing(
        follow(server, heard[0]["response"]["id"], heard[-1]["sequence_number"])
    ) as events:
        last = heard[-1]["sequence_number"] + count
        for event in events:
            heard.append(event)
            if event["sequence_number"] >= last:
                return


def assert_undisturbed(heard, undisturbed):
    heard = without_heartbeats(heard)
    assert_in_sequence(heard)
    assert comparable(heard) == comparable(undisturbed)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("state") / "made"


@pytest.fixture(scope="module")
def undisturbed(folder):
    with start(folder) as server:
        events = without_heartbeats(list(stream(server, LONG)))
        assert "Another server is using" in refusal_to_start(folder)
        assert "Another server is using" in refusal_to_start(folder, "--hand-over-port")
        return events


def test_a_response_killed_with_its_gateway_three_times_has_the_same_events(folder, undisturbed):
    heard = []
    with start(folder) as server:
        assert without_heartbeats(list(follow(server, undisturbed[0]["response"]["id"]))) == undisturbed
        server.inject("device_assert", seed=666)
        poison = {"input": "Hi", "seed": 666}
        assert create(server, poison, 422)["error"]["code"] == "request_quarantined"
        plain = stream(server, long_reply(8000))
        plain_id = next(plain)["response"]["id"]
        heard += itertools.islice(stream(server, LONG), 30)
        with server.frozen():
            # A pause of either kind of stream is filled with events that add nothing.
            assert next(event for event in plain if event.get("delta") == "")["sequence_number"] > 3
            paused = follow(server, heard[0]["response"]["id"])
            before, heartbeat = next(
                pair for pair in itertools.pairwise(paused) if pair[1].get("delta") == ""
            )
            assert heartbeat["sequence_number"] == before["sequence_number"]
            server.stop()
    for _ in range(2):
        with start(folder) as server:
            hear(server, heard, server.wait_for_log("response resumed")["tokens"] + 30 - len(heard))
    with start(folder) as server:
        hear(server, heard, 10**6)
        assert 0 < server.wait_for_log("response resumed")["tokens"] < 1500
        assert_undisturbed(heard, undisturbed)
        assert server.get(f"{ROUTE}/{heard[0]['response']['id']}").json() == heard[-1]["response"]
        assert server.get(f"{ROUTE}/{plain_id}").json()["error"]["selfright_code"] == "engine_unavailable"
        create(server, poison, 422)
        assert server.restarts == 0
        assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_response_goes_through_a_hand_over_and_a_plain_restart(folder, undisturbed):
    with (
        start(folder, "--hand-over-port", "--shutdown-timeout", 600) as old,
        start(folder, "--hand-over-port", "--shutdown-timeout", 0, port=old.address[1]) as new,
    ):
        os.kill(new.process.pid, signal.SIGSTOP)
        heard = list(itertools.islice(stream(old, LONG), 30))
        other_id = create(old, long_reply(8000, background=True))["id"]
        holding_up = stream(old, long_reply(8000))
        next(holding_up)
        with old.frozen():
            old.process.terminate()
            old.wait_for_log("port released")
            os.kill(new.process.pid, signal.SIGCONT)
            # The old server still has both, and the new one answers for them.
            assert new.post(f"{ROUTE}/{other_id}/cancel").json()["status"] == "cancelled"
            assert new.get(f"{ROUTE}/{heard[0]['response']['id']}").json()["status"] == "in_progress"
            assert not new.logged("response resumed")
            holding_up.close()
            assert old.wait_for_exit() == 0
        num_tokens = new.wait_for_log("response resumed")["tokens"]
        hear(new, heard, num_tokens + 30 - len(heard))
        with new.frozen():
            cut = follow(new, heard[0]["response"]["id"])
            next(cut)
            new.process.terminate()
            with pytest.raises(CUT):
                list(cut)
            assert new.wait_for_exit() == 0
    with start(folder) as third:
        hear(third, heard, 10**6)
        assert len(third.logged("response resumed")) == 1
        assert_undisturbed(heard, undisturbed)
        assert_in_sequence(list(follow(third, other_id)))


def test_an_image_a_call_and_logprobs_go_on_too_and_a_store_in_memory_ends_its_responses(tmp_path):
    notes = {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 9},
        "minItems": 150,
        "maxItems": 150,
    }
    tool = {
        "type": "function",
        "name": "log",
        "parameters": {"properties": {"notes": notes}, "required": ["notes"]},
    }
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": data_url(red_circle())}]}
    flags = (checkpoint("idefics3"), *FLAGS, "--shutdown-timeout", 0)

    def begin(server):
        previous = {"previous_response_id": create(server, long_reply(4, input=[picture]))["id"]}
        bodies = [
            long_reply(400, top_logprobs=1),
            {"input": "Log.", "seed": 1, "tools": [tool], "tool_choice": {"type": "function", "name": "log"}},
        ]
        return [stream(server, body | previous | {"background": True}) for body in bodies]

    with Server(*flags) as server:
        expected = [list(events)[-1]["response"] for events in begin(server)]
        unfinished = stream(server, long_reply(None, background=True))
        next(unfinished)
        with server.frozen():
            server.process.terminate()
            assert list(unfinished)[-2]["code"] == "engine_unavailable"
    with Server(*flags, "--state-dir", tmp_path) as server:
        heard = [list(itertools.islice(events, 12)) for events in begin(server)]
    with Server(*flags, "--state-dir", tmp_path) as server:
        for events, whole in zip(heard, expected, strict=True):
            hear(server, events, 10**6)
            assert_in_sequence(without_heartbeats(events))
            (item,), (wanted,) = events[-1]["response"]["output"], whole["output"]
            assert "".join(event.get("delta", "") for event in events) == (
                wanted.get("arguments") or text_of(whole)
            )
            if item["type"] == "message":
                got, due = (
                    [score["logprob"] for score in each["content"][0]["logprobs"]] for each in (item, wanted)
                )
                assert got == pytest.approx(due, abs=1e-3)
        assert len(server.logged("response resumed")) == len(heard)


def test_a_response_that_is_there_at_each_death_is_tried_alone_and_then_quarantined(tmp_path):
    """The test kills the gateway whenever the poison runs."""
    constants = QUICK | {
        "gateway.responses.keeper._DEATHS_TO_ISOLATE": 1,
        "gateway.responses.keeper._DEATHS_TO_QUARANTINE": 2,
    }
    poison = long_reply(8000, background=True, seed=666)
    with start(tmp_path, constants=constants) as server, server.frozen():
        poison_id, harmless_id = (
            create(server, body)["id"] for body in (poison, long_reply(40, background=True))
        )
        server.stop()
    # No run is long enough to count as progress here.
    with start(
        tmp_path, constants=constants | {"gateway.responses.background.LONG_RUN_STEPS": 10**6}
    ) as server:
        assert server.wait_for_log("response resumed")["response_id"] == poison_id
        assert list(itertools.islice(follow(server, poison_id), 100))
        assert server.get(f"{ROUTE}/{harmless_id}").json()["status"] == "queued"
    with start(tmp_path, constants=constants) as server:
        events = without_heartbeats(list(follow(server, poison_id)))
        assert_in_sequence(events)
        assert events[-2]["code"] == "request_quarantined"
        assert list(follow(server, harmless_id))[-1]["response"]["usage"]["output_tokens"] == 40
        create(server, poison, 422)


def test_a_response_that_is_cancelled_before_it_is_resumed_keeps_its_output(tmp_path):
    """It waits because the one before it is tried alone."""
    constants = QUICK | {
        "gateway.responses.keeper._DEATHS_TO_ISOLATE": 1,
        "gateway.responses.background.LONG_RUN_STEPS": 10**6,
    }
    body = long_reply(8000, background=True, temperature=1)
    with start(tmp_path, constants=constants) as server:
        create(server, body)
        heard = list(itertools.islice(stream(server, body | {"top_logprobs": 1}), 30))
    response_id = heard[0]["response"]["id"]
    with start(tmp_path, constants=constants) as server:
        with server.frozen():
            cancelled = server.post(f"{ROUTE}/{response_id}/cancel").json()
        assert response_id not in [record["response_id"] for record in server.logged("response resumed")]
        hear(server, heard, 10**6)
        assert_in_sequence(without_heartbeats(heard))
        assert (cancelled["status"], cancelled) == ("cancelled", heard[-1]["response"])
        assert cancelled["output"] == [heard[-2]["item"]]
        deltas = [event for event in heard if event.get("delta")]
        assert text_of(cancelled) == "".join(event["delta"] for event in deltas)
        scores = cancelled["output"][0]["content"][0]["logprobs"]
        assert scores == [score for event in deltas for score in event["logprobs"]]
        assert cancelled["usage"]["output_tokens"] >= len(scores) > 0
        later_id = create(server, long_reply(1, previous_response_id=response_id))["id"]
        items = server.get(f"{ROUTE}/{later_id}/input_items").json()["data"]
        assert [item["role"] for item in items] == ["user", "assistant", "user"]


def test_a_full_disk_refuses_stored_work_serves_the_rest_and_loses_nothing(folder, undisturbed):
    with start(folder) as server:
        gateway = psutil.Process(server.process.pid)
        heard = list(itertools.islice(stream(server, LONG), 30))
        gateway.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))  # no file can be written
        error = create(server, {"input": "Hi"}, 507)["error"]
        assert (error["code"], error["param"]) == ("store_unavailable", "store")
        assert create(server, long_reply(4, store=False))["usage"]["output_tokens"] == 4
        assert server.answer(chat("Hi", max_tokens=1))["choices"]
        assert server.get(f"{ROUTE}/{undisturbed[0]['response']['id']}").json() == undisturbed[-1]["response"]
        server.wait_until_idle()
        gateway.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        hear(server, heard, 10**6)
        assert_undisturbed(heard, undisturbed)
        assert server.logged("store cannot be written")


@pytest.mark.parametrize(
    ("harm", "words"),
    [("version", "version 99"), ("header", "damaged"), ("page", "damaged"), ("model", "another model")],
)
def test_a_store_that_cannot_be_used_is_explained_and_left_alone(folder, undisturbed, tmp_path, harm, words):
    file = tmp_path / "store.sqlite"
    with (
        contextlib.closing(sqlite3.connect(folder / "store.sqlite")) as source,
        contextlib.closing(sqlite3.connect(file)) as copy,
    ):
        source.backup(copy)
        if harm == "version":
            copy.execute("PRAGMA user_version = 99")
    if harm in ("header", "page"):
        with file.open("r+b") as opened:
            opened.seek(0 if harm == "header" else 3 * 4096)
            opened.write(b"\xff" * 4096)
    before = hashlib.sha256(file.read_bytes()).digest()
    reason = refusal_to_start(tmp_path, model="mistral" if harm == "model" else "llama")
    assert words in reason
    assert "--state-dir" in reason
    assert hashlib.sha256(file.read_bytes()).digest() == before
