"""The listening socket, with each way in which it can fail put in one sentence."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import resource
import socket
import ssl
from collections.abc import Callable

from ..contract.errors import StartupError
from ..contract.settings import Settings

_BACKLOG = 4096
_WANTED_DESCRIPTORS = 65536
_RESERVED_SHARE = 1 / 8  # of descriptors, without which no engine could be restarted


def listen(settings: Settings) -> socket.socket:
    _allow_many_connections()
    host, port = settings.host or "0.0.0.0", settings.port
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is taken; stop what uses it, or pass another --port.") from None
        raise StartupError(f"Cannot listen on {host}:{port} ({error}); correct --host or --port.") from None


async def accept(
    listener: socket.socket, serve: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> asyncio.Server:
    def greet() -> asyncio.Protocol:
        return serve() if _has_spare_descriptors(listener) else _TurnedAway()

    return await asyncio.get_running_loop().create_server(greet, sock=listener, ssl=tls, backlog=_BACKLOG)


class _TurnedAway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _has_spare_descriptors(listener: socket.socket) -> bool:
    """A new descriptor gets the lowest free number, which so tells how many are in use."""
    try:
        os.close(lowest_free := os.dup(listener.fileno()))
    except OSError:
        return False
    return lowest_free < (1 - _RESERVED_SHARE) * resource.getrlimit(resource.RLIMIT_NOFILE)[0]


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


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_WANTED_DESCRIPTORS, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
