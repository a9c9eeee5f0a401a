"""--hand-over-port: a server passes its listening socket to the next one that is started on its address.

Both then hold the same socket, and so the same backlog. Two sockets on one port (SO_REUSEPORT) would each
have their own, and closing one resets the connections that wait in it.

The socket travels over a Unix socket that is named after the address. The name is in Linux's abstract
namespace, which reaches as far as the port does and leaves no file behind. The two servers stay connected
there, so that each knows whether the other still holds the port.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys

import structlog

from ...contract.errors import StartupError
from ...contract.settings import Settings
from ...gateway.http.connections import Connections
from . import network

_ANSWER_TIMEOUT_S = 30.0
_SUCCESSOR_WAIT_S = 10.0  # for a successor that is started only after the signal
# For a kept-alive connection's next request. OpenAI's Python client gives up an idle connection after 5 s.
_LINGER_S = 6.0

log = structlog.get_logger()


class SharedPort(network.Port):
    """A successor accepts once it is ready, or as soon as no other server holds the port."""

    def __init__(self, settings: Settings) -> None:
        if sys.platform != "linux":
            raise StartupError("--hand-over-port needs Linux; drop the flag.")
        self._loop = asyncio.get_running_loop()
        self._peers: set[socket.socket] = set()
        self._has_peer = asyncio.Event()
        self._is_closed = False
        listener, self._offer_socket = self._inherit(settings) or _open_anew(settings)
        super().__init__(listener)

    def attach(self, connections: Connections) -> None:
        self._connections = connections
        for peer in self._peers:
            self._watch(peer)
        if not self._peers:
            self.accept()

    def accept(self) -> None:
        if not self._is_closed:
            super().accept()
            self._offer_socket.setblocking(False)
            self._loop.add_reader(self._offer_socket, self._pass_on)

    async def hand_over(self) -> None:
        """Until this returns, requests are served as ever, but each reply closes its connection."""
        self._connections.keeps_alive = False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_peer.wait(), _SUCCESSOR_WAIT_S)
        log.info("port released", has_successor=bool(self._peers))
        self.close()
        await self._connections.wait_until_unused(_LINGER_S)

    def leave_to_others(self) -> None:
        self.close()

    def close(self) -> None:
        """The port stays open if another server holds it too."""
        if not self._is_closed:
            self._is_closed = True
            super().close()
            for sock in (self._offer_socket, *self._peers):
                self._loop.remove_reader(sock)
                sock.close()

    def _inherit(self, settings: Settings) -> tuple[socket.socket, socket.socket] | None:
        peer, fds = socket.socket(socket.AF_UNIX), list[int]()
        peer.settimeout(_ANSWER_TIMEOUT_S)
        # If nobody gives the port, binding it will say whether it is taken.
        with contextlib.suppress(OSError):
            peer.connect(_name_of(network.address_of(settings)[1]))
            if _is_same_user(peer):
                fds = socket.recv_fds(peer, 1, 2)[1]
        if len(fds) != 2:
            peer.close()
            return None
        self._peers.add(peer)
        log.info("port inherited")
        return socket.socket(fileno=fds[0]), socket.socket(fileno=fds[1])

    def _pass_on(self) -> None:
        try:
            peer, _ = self._offer_socket.accept()
        except OSError:  # another holder of the port was quicker
            return
        with contextlib.suppress(OSError):
            if _is_same_user(peer):
                socket.send_fds(peer, [b"."], [self.listener.fileno(), self._offer_socket.fileno()])
                self._peers.add(peer)
                self._watch(peer)
                log.info("port shared")
                return
        peer.close()

    def _watch(self, peer: socket.socket) -> None:
        self._loop.add_reader(peer, self._forget, peer)  # nothing more is sent, so readable means closed
        self._has_peer.set()

    def _forget(self, peer: socket.socket) -> None:
        self._loop.remove_reader(peer)
        self._peers.remove(peer)
        peer.close()
        if not self._peers:
            self._has_peer.clear()
            self.accept()


def _open_anew(settings: Settings) -> tuple[socket.socket, socket.socket]:
    listener = network.listen(settings)
    name = _name_of(listener.getsockname())
    try:
        return listener, socket.create_server(name, family=socket.AF_UNIX)
    except OSError as error:
        listener.close()
        message = f"Cannot offer the port at @{name[1:]} ({error}); `ss -xlp` shows what holds that name."
        raise StartupError(message) from None


def _name_of(address: network.Address) -> str:
    return f"\0selfright/{address[0]}/{address[1]}"


def _is_same_user(peer: socket.socket) -> bool:
    """An abstract name has no permissions, and whoever holds the port reads the callers' keys."""
    credentials = struct.Struct("iII")
    _, uid, _ = credentials.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return bool(uid == os.geteuid())
