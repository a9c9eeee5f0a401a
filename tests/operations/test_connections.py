"""Connections that send nothing time out, and keep nobody out meanwhile."""

import asyncio
import contextlib
import socket
import ssl
from collections import defaultdict
from types import SimpleNamespace

import psutil
import pytest
import uvloop
from aiohttp import web
from prometheus_client import Counter

from selfright.gateway.http.connections import Connections
from support.commands import PATIENCE_S
from support.replies import chat
from support.server import wait_for

REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
HALF_A_REQUEST = REQUEST[:-2]
HALF_A_HANDSHAKE = b"\x16\x03\x01\x02\x00\x01"


@contextlib.asynccontextmanager
async def impatient_server(handler, tls=None):
    """Gives a connection to a server that waits only a moment for headers."""
    dropped = defaultdict(lambda: Counter("dropped", "", registry=None))
    connections = Connections(SimpleNamespace(dropped_connections=dropped), headers_timeout_s=0.2)
    app = web.Application(middlewares=[connections.track])
    app.router.add_get("/", handler)
    await (runner := web.AppRunner(app)).setup()
    connections.serve_with(runner.server, tls)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        connections.accept(listener)
        async with asyncio.timeout(30):
            yield reader, writer, dropped
        writer.close()
        connections.stop_accepting()
    await runner.cleanup()


async def slow_answer(request):
    await asyncio.sleep(0.4)
    return web.Response(text="answer")


@pytest.mark.parametrize(
    ("sent", "has_tls"), [(b"", False), (HALF_A_REQUEST, False), (b"", True), (HALF_A_HANDSHAKE, True)]
)
def test_a_connection_without_a_request_times_out(sent, has_tls):
    async def run():
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if has_tls else None
        async with impatient_server(slow_answer, tls) as (reader, writer, dropped):
            writer.write(sent)
            assert await reader.read() == b""
            assert list(dropped) == ["silent"]

    uvloop.run(run())


def test_the_timeout_spares_slow_replies_and_idle_spells_but_not_later_half_sent_headers():
    async def run():
        async with impatient_server(slow_answer) as (reader, writer, dropped):
            for _ in range(2):
                writer.write(REQUEST)
                await reader.readuntil(b"answer")
                await asyncio.sleep(0.4)
            assert not dropped
            writer.write(HALF_A_REQUEST)
            assert await reader.read() == b""

    uvloop.run(run())


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        HALF_A_REQUEST,
        b"GET /health/live HTTP/1.1\r\nHost: a\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{",
    ],
    ids=["silent", "half-sent headers", "kept alive", "stalled body"],
)
def test_more_waiting_connections_than_descriptors_keep_out_no_probe_and_cut_no_stream(server, sent):
    gateway = psutil.Process(server.process.pid)
    limits = gateway.rlimit(psutil.RLIMIT_NOFILE)
    before = server.metric("selfright_connections_dropped_total", reason="displaced")
    stream = server.stream(chat("Count the waves.", max_tokens=300, ignore_eos=True))
    next(stream)
    with contextlib.ExitStack() as stack:
        stack.callback(gateway.rlimit, psutil.RLIMIT_NOFILE, limits)
        gateway.rlimit(psutil.RLIMIT_NOFILE, (128, limits[1]))
        with server.frozen():
            for _ in range(300):
                stack.enter_context(socket.create_connection(server.address, PATIENCE_S)).sendall(sent)
            assert server.get("/health/live").status_code == 200
        server.answer(chat("Hi", max_tokens=1))
        assert list(stream)[-1]["usage"]["completion_tokens"] == 300
        assert server.metric("selfright_connections_dropped_total", reason="displaced") - before >= 300 - 128


def test_half_sent_headers_are_bounded_in_all(server):
    def num_displaced():
        return server.metric("selfright_connections_dropped_total", reason="displaced")

    before = num_displaced()
    megabyte = HALF_A_REQUEST + b"".join(b"X-%d: %b\r\n" % (number, b"x" * 8000) for number in range(125))
    with contextlib.ExitStack() as stack:
        for _ in range(80):
            with contextlib.suppress(ConnectionError):
                stack.enter_context(socket.create_connection(server.address, PATIENCE_S)).sendall(megabyte)
        wait_for(lambda: num_displaced() >= before + 10)
        server.answer(chat("Hi", max_tokens=1))
    assert num_displaced() <= before + 20
