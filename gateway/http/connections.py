"""Accepts connections, and closes silent ones so that they cannot crowd out the others.

A connection is *waiting* while the server needs bytes from its caller: a TLS handshake, headers, a body, or
the next request. When file descriptors run short, the one that has waited longest is closed to make room.
"""

import asyncio
import contextlib
import resource
import socket
import ssl
import time
from collections import OrderedDict

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from ..monitoring.metrics import Metrics

_HEADERS_TIMEOUT_S = 20.0  # for a TLS handshake and a request's headers together
_IDLE_TIMEOUT_S = 630.0  # between requests; longer than load balancers keep their connections
_MAX_HEADER_BYTES = 64 * 2**20  # of half-sent headers, on all connections together
_OWN_DESCRIPTORS = 32  # about what a server with no callers has open
_SHARE_OF_DESCRIPTORS = 3 / 4  # the rest are for image downloads and for restarting an engine
_ACCEPTS_AT_ONCE = 16  # few, so that a caller's request is read before later arrivals can displace it
_POLL_S = 0.05


class Connections:
    def __init__(self, metrics: Metrics, headers_timeout_s: float = _HEADERS_TIMEOUT_S) -> None:
        self.keeps_alive = True
        self.headers_timeout_s = headers_timeout_s
        self._dropped = metrics.dropped_connections
        self._loop = asyncio.get_running_loop()
        self._open: set[_Connection] = set()
        self._waiting: OrderedDict[_Connection, None] = OrderedDict()  # the longest wait first
        self._header_bytes: OrderedDict[_Connection, int] = OrderedDict()  # the oldest first
        self._num_header_bytes = 0
        self._listener: socket.socket | None = None

    def serve_with(self, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self._server, self._tls = server, tls

    def accept(self, listener: socket.socket) -> None:
        """Accepts by hand, since asyncio's server shows a connection only after its TLS handshake."""
        listener.setblocking(False)
        self._listener = listener
        self._resume_accepting()

    def stop_accepting(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener = None

    async def wait_until_unused(self, idle_s: float) -> None:
        """Until each connection has closed, or has stood idle for `idle_s` from now on."""
        began_at = time.monotonic()

        def is_in_use(connection: _Connection) -> bool:
            return connection.is_busy or time.monotonic() < max(began_at, connection.used_at) + idle_s

        while any(map(is_in_use, self._open)):  # noqa: ASYNC110, since no event marks the end of an idle time
            await asyncio.sleep(_POLL_S)

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, _Connection)
        connection.begin_request(request.content)
        try:
            return await handler(request)
        finally:
            connection.end_request()

    async def announce_close(self, request: web.Request, response: web.StreamResponse) -> None:
        """Once keep-alive is off, tells each client to open a new connection for its next request."""
        if not self.keeps_alive:
            response.force_close()
            response.headers["Connection"] = "close"

    def note_waiting(self, connection: "_Connection") -> None:
        if connection in self._open:
            self._waiting[connection] = None
            self._waiting.move_to_end(connection)

    def note_served(self, connection: "_Connection") -> None:
        self._waiting.pop(connection, None)

    def hold_headers(self, connection: "_Connection", num_bytes: int) -> None:
        if connection in self._open:
            self._header_bytes[connection] = self._header_bytes.get(connection, 0) + num_bytes
            self._num_header_bytes += num_bytes
        while self._num_header_bytes > _MAX_HEADER_BYTES:
            self.drop(next(iter(self._header_bytes)), "displaced")

    def release_headers(self, connection: "_Connection") -> None:
        self._num_header_bytes -= self._header_bytes.pop(connection, 0)

    def forget(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)
        self.release_headers(connection)
        connection.cancel_timeout()

    def drop(self, connection: "_Connection", reason: str) -> None:
        self._dropped[reason].inc()
        self.forget(connection)
        connection.abort()

    def _resume_accepting(self) -> None:
        if self._listener:
            self._loop.add_reader(self._listener, self._accept_some, self._listener)

    def _accept_some(self, listener: socket.socket) -> None:
        limit = _SHARE_OF_DESCRIPTORS * (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS)
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors or memory, so callers stay in the backlog for now
                self._make_room()
                self._loop.remove_reader(listener)
                self._loop.call_later(_POLL_S, self._resume_accepting)
                return
            if len(self._open) < limit or self._make_room():
                self._open.add(connection := _Connection(self, self._server, sock, self._tls))
                self.note_waiting(connection)
            else:
                self._dropped["full"].inc()
                sock.close()

    def _make_room(self) -> bool:
        if longest := next(iter(self._waiting), None):
            self.drop(longest, "displaced")
        return longest is not None


class _Connection(web.RequestHandler):
    def __init__(
        self, owner: Connections, server: web.Server, sock: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, access_log=None)  # type: ignore[arg-type]
        self.used_at = time.monotonic()
        self._owner = owner
        self._socket = sock
        # aiohttp drops its own reference as soon as it starts to close.
        self._open_transport: asyncio.Transport | None = None
        self._body: StreamReader | None = None  # of the latest request
        self._num_begun = 0
        self._has_request = False
        self._is_idle = False
        self._timeout = loop.call_later(owner.headers_timeout_s, owner.drop, self, "silent")
        self._opening = loop.create_task(self._open(tls))

    @property
    def is_busy(self) -> bool:
        return self._has_request or bool(
            self._open_transport and self._open_transport.get_write_buffer_size()
        )

    def begin_request(self, body: StreamReader) -> None:
        self._body, self._has_request, self._is_idle = body, True, False
        self._num_begun += 1
        self._owner.release_headers(self)
        self.cancel_timeout()  # `read_body` has a timeout of its own
        body.on_eof(self._note_whole_request)

    def end_request(self) -> None:
        self._has_request, self._is_idle, self.used_at = False, True, time.monotonic()
        if self._open_transport:
            self._owner.note_waiting(self)
            self._time_out(_IDLE_TIMEOUT_S, "idle")

    def cancel_timeout(self) -> None:
        self._timeout.cancel()

    def abort(self) -> None:
        # The transport's abort would end neither a handshake nor a close that waits for the caller.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._open_transport:
            self._open_transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._open_transport = self.transport

    def data_received(self, data: bytes) -> None:
        is_body = self._body is not None and not self._body.is_eof()
        if is_body:
            self._owner.note_waiting(self)  # an upload that moves outlasts one that has stalled
        elif self._is_idle and data:
            self._is_idle, self.used_at = False, time.monotonic()
            self._owner.note_waiting(self)
            self._time_out(self._owner.headers_timeout_s, "silent")
        super().data_received(data)
        has_whole_headers = self._request_count > self._num_begun
        if data and not is_body and not has_whole_headers:
            self._owner.hold_headers(self, len(data))

    def connection_lost(self, exc: BaseException | None) -> None:
        self._open_transport = self._body = None
        self._owner.forget(self)
        super().connection_lost(exc)

    async def _open(self, tls: ssl.SSLContext | None) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, self._socket, ssl=tls)
        except OSError:  # a failed handshake
            self._owner.forget(self)

    def _note_whole_request(self) -> None:
        if self._has_request:
            self._owner.note_served(self)

    def _time_out(self, after_s: float, reason: str) -> None:
        self.cancel_timeout()
        self._timeout = asyncio.get_running_loop().call_later(after_s, self._owner.drop, self, reason)
