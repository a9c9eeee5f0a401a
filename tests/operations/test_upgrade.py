"""With --hand-over-port, one server follows another on a port and no request is lost."""

import contextlib
import http.client
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import commands
from support.checkpoints import checkpoint
from support.commands import PATIENCE_S
from support.replies import chat, outcome_of, outcome_of_events
from support.server import Server, wait_for
from support.streams import sampled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the hand-over needs Linux")

FLAGS = ("--hand-over-port", "--dtype", "float32", "--shutdown-timeout", 600, "--hang-timeout", 600)


def start(name, **options):
    return Server(checkpoint("llama"), *FLAGS, "--served-model-name", name, **options)


def connect(server):
    """This client never retries, so a lost request shows."""
    return contextlib.closing(http.client.HTTPConnection(*server.address, timeout=PATIENCE_S))


def send(connection):
    connection.request("POST", "/v1/chat/completions", json.dumps(chat("Hi", max_tokens=1)))


def who_answers(connection):
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, body
    return json.loads(body)["model"]


def keep_asking(server, names, is_over, *, keeps_alive):
    with connect(server) as connection:
        while not is_over.wait(0.05):
            send(connection)
            names.append(who_answers(connection))
            if not keeps_alive:
                connection.close()


def test_an_upgrade_under_load_loses_no_request():
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(start("old"))
        pool, is_over, port = stack.enter_context(ThreadPoolExecutor()), threading.Event(), old.address[1]
        stack.callback(is_over.set)
        kept, fresh = [], []
        callers = [
            pool.submit(keep_asking, old, names, is_over, keeps_alive=names is kept)
            for names in (kept, fresh)
        ]

        failed = commands.run("serve", "/no/such/model", "--hand-over-port", "--port", port)
        assert (failed.returncode, "port inherited" in failed.stderr) == (1, True)
        assert set(kept + fresh) == {"old"}

        expected = outcome_of(old.answer(sampled(1)))
        idle = stack.enter_context(connect(old))
        send(idle)
        who_answers(idle)
        (old_engine,) = old.engine_pids()
        new = stack.enter_context(start("new", port=port))

        # While both gateways are stopped, connections pile up in the backlog.
        os.kill(new.process.pid, signal.SIGSTOP)
        first = next(stream := old.stream(sampled(1)))
        os.kill(old_engine, signal.SIGSTOP)
        os.kill(old.process.pid, signal.SIGSTOP)
        old.process.terminate()
        backlog = [stack.enter_context(connect(old)) for _ in range(200)]
        for connection in backlog:
            send(connection)
        os.kill(old.process.pid, signal.SIGCONT)
        assert old.wait_for_log("port released")["has_successor"]
        send(idle)
        for pid in (old_engine, new.process.pid):
            os.kill(pid, signal.SIGCONT)

        assert who_answers(idle) == "old"
        assert "new" in set(map(who_answers, backlog))
        assert outcome_of_events([first, *stream]) == expected
        assert old.wait_for_exit() == 0
        wait_for(lambda: kept[-1] == fresh[-1] == "new" or any(each.done() for each in callers))
        is_over.set()
        assert [each.result() for each in callers] == [None, None]
        send(idle)
        assert who_answers(idle) == "new"

        # The other order: the signal comes first, and requests wait for a successor that is still loading.
        new.process.terminate()
        new.wait_for_log("draining")
        assert new.get("/health").status_code == 200
        third = stack.enter_context(start("third", port=port, is_ready=False))
        new.wait_for_log("port released")
        assert third.answer(chat("Hi", max_tokens=1))["model"] == "third"
        assert new.wait_for_exit() == 0

        third.process.terminate()
        third.wait_for_log("draining")
        third.process.send_signal(signal.SIGINT)  # which does not wait for a successor
        assert third.wait_for_exit() == 0
        assert [record["signal"] for record in third.logged("signal received")] == ["SIGTERM", "SIGINT"]
        socket.create_server(("127.0.0.1", port)).close()


def test_a_port_that_is_not_handed_over_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = commands.run("serve", "--hand-over-port", "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "does not hand it over" in json.loads(result.stderr)["reason"]
