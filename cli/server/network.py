"""The listening socket, with each way in which it can fail put in one sentence."""

import contextlib
import errno
import ipaddress
import resource
import socket
import ssl
from typing import Any

from ...contract.errors import StartupError
from ...contract.settings import Settings
from ...gateway.http.connections import Connections

_BACKLOG = 4096
_WANTED_DESCRIPTORS = 65536

Address = tuple[Any, ...]  # a host and a port, and two more numbers in IPv6


class Port:
    """A port that is this server's alone. It accepts from the start until the end of the drain."""

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener

    def attach(self, connections: Connections) -> None:
        self._connections = connections
        self.accept()

    def accept(self) -> None:
        self._connections.accept(self.listener)

    async def hand_over(self) -> None:
        """Comes before the drain."""

    def leave_to_others(self) -> None:
        """Comes when this server can serve no more."""

    def close(self) -> None:
        self._connections.stop_accepting()
        self.listener.close()


def address_of(settings: Settings) -> tuple[socket.AddressFamily, Address]:
    host, port = settings.host or "0.0.0.0", settings.port
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, ValueError) as error:
        raise _cannot_listen(settings, error) from None
    family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def listen(settings: Settings) -> socket.socket:
    family, address = address_of(settings)
    try:
        is_dual = settings.host == "::"
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual)
    except (OSError, ValueError) as error:
        raise _cannot_listen(settings, error) from None


def _cannot_listen(settings: Settings, error: Exception) -> StartupError:
    host, port = settings.host or "0.0.0.0", settings.port
    if getattr(error, "errno", None) != errno.EADDRINUSE:
        return StartupError(f"Cannot listen on {host}:{port} ({error}); correct --host or --port.")
    if settings.hand_over_port:
        return StartupError(
            f"Port {port} is taken, and its holder does not hand it over. That takes a server of the same "
            "user, with the same --host and with --hand-over-port. Stop it, or pass another --port."
        )
    return StartupError(f"Port {port} is taken; stop what uses it, or pass another --port.")


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile too.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise StartupError(
            f"The certificate or its key does not load ({error}); give --ssl-certfile and --ssl-keyfile "
            "a matching pair of PEM files, without a passphrase."
        ) from None
    return context


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, *, has_tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"{'https' if has_tls else 'http'}://{host}:{port}"


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_WANTED_DESCRIPTORS, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
