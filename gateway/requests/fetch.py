"""Downloads the images that requests name, without letting callers reach the server's private network.

A direct connection is checked as its socket is made, so a name cannot resolve one way for the check and
another for the connection. Redirects are followed here, one at a time, so that each passes the same rules.
"""

import asyncio
import io
import socket
from collections.abc import Callable
from urllib.parse import urljoin
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from ...contract.bounds import MAX_IMAGE_BYTES
from ...contract.errors import Code, Refusal, shown
from .addresses import is_public

TIMEOUT_S = 20.0  # for one image, from the first look-up to the last byte
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 16384

_REDIRECTS = (301, 302, 303, 307, 308)
# Some image hosts turn away the default agents of HTTP libraries.
_HEADERS = {"User-Agent": "Selfright (image fetcher)", "Accept": "image/*, */*;q=0.5"}
_ALLOW_IT = "the server's operator can allow it with --allowed-media-domains"


class _Unfetchable(Exception):
    """The reason, worded for the caller."""


class _PrivateAddress(OSError):
    """An OSError, so that the connector goes on to a name's other addresses."""


class ImageFetcher:
    """Without `allowed_domains`, fetches from any public address. With them, from those hosts alone."""

    def __init__(self, allowed_domains: tuple[str, ...]) -> None:
        self._allowed_hosts = frozenset(map(_canonical_host, allowed_domains))
        # Two pools, so that a connection opened to a private proxy is never reused for a caller's URL.
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def fetch(self, url: str, param: str, on_size: Callable[[int], None]) -> bytes:
        """`on_size` is called with the size of each chunk, and may raise to end the download."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await self._follow(url, on_size)
        except (_Unfetchable, aiohttp.ClientError, OSError, ValueError) as error:
            # The query is left out because it often holds a signature.
            message = f"{param}: cannot fetch {shown(url.partition('?')[0])}: {_reason(error)}."
            raise Refusal(
                Code.INVALID_IMAGE, f"{message} The image can also be sent as a base64 data URL.", param
            ) from error

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    async def _follow(self, location: str, on_size: Callable[[int], None]) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            url = _parse(location)
            proxy = _proxy_for(url)
            session = await self._admit(url, proxy)
            async with session.get(url, proxy=proxy, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await _read(response, on_size)
                location = urljoin(str(url), response.headers["Location"])
        raise _Unfetchable(f"it redirects more than {MAX_REDIRECTS} times")

    async def _admit(self, url: URL, proxy: URL | None) -> aiohttp.ClientSession:
        """Apply the rules for one hop, and return the session that may make it."""
        host = url.raw_host or ""
        if self._allowed_hosts:
            if _canonical_host(host) not in self._allowed_hosts:
                raise _Unfetchable(f"the host {shown(host)} is not allowed; {_ALLOW_IT}")
        elif proxy:
            await _require_public_name(host)
        return self._session(public_only=not self._allowed_hosts and not proxy)

    def _session(self, *, public_only: bool) -> aiohttp.ClientSession:
        if public_only not in self._sessions:
            self._sessions[public_only] = aiohttp.ClientSession(
                # One slow host may take only part of the pool.
                connector=aiohttp.TCPConnector(
                    limit=128, limit_per_host=32, socket_factory=_public_socket if public_only else None
                ),
                headers=_HEADERS,
                cookie_jar=aiohttp.DummyCookieJar(),  # callers must not share cookies
                trust_env=False,  # it would send the operator's .netrc passwords on a caller's behalf
            )
        return self._sessions[public_only]


def _parse(location: str) -> URL:
    if len(location) > MAX_URL_LENGTH:
        raise _Unfetchable(f"the URL has {len(location):,} characters, and the limit is {MAX_URL_LENGTH:,}")
    location = location.strip()
    url = URL(location)
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise _Unfetchable("only http and https URLs with a host are fetched")
    if not (location.isascii() and location.isprintable()) or " " in location:
        return url
    # Normalising escapes would break the signature of a signed URL.
    exact = URL(location, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=exact.raw_path,
        query_string=exact.raw_query_string,
        encoded=True,
    )


def _canonical_host(host: str) -> str:
    return (URL.build(scheme="http", host=host.strip("[]")).raw_host or "").rstrip(".")


def _proxy_for(url: URL) -> URL | None:
    proxies = getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or proxy_bypass(f"{url.raw_host}:{url.port}"):
        return None
    proxy = URL(address if "://" in address else f"http://{address}")
    if proxy.scheme not in ("http", "https"):
        raise _Unfetchable(f"the server is set to use a {proxy.scheme} proxy, and only HTTP proxies work")
    return proxy


async def _require_public_name(host: str) -> None:
    """The proxy picks the address, so every one that it could pick has to be public."""
    try:
        answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        raise _Unfetchable(
            f"the host {shown(host)} does not resolve here, so it is not known to be public; {_ALLOW_IT}"
        ) from None
    if not all(is_public(str(address[0])) for *_, address in answers):
        raise _PrivateAddress


def _public_socket(answer: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, address = answer
    if not is_public(address[0]):
        raise _PrivateAddress
    return socket.socket(family, kind, protocol)


async def _read(response: aiohttp.ClientResponse, on_size: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise _Unfetchable(f"the answer was HTTP {response.status}")
    limit = f"the limit is {MAX_IMAGE_BYTES:,} bytes"
    if (response.content_length or 0) > MAX_IMAGE_BYTES:
        raise _Unfetchable(f"it has {response.content_length:,} bytes, and {limit}")
    with io.BytesIO() as body:  # whose getvalue() makes no copy
        async for chunk in response.content.iter_chunked(2**16):  # counted after decompression
            if body.tell() + len(chunk) > MAX_IMAGE_BYTES:
                raise _Unfetchable(f"it is too large: {limit}")
            on_size(len(chunk))
            body.write(chunk)
            await asyncio.sleep(0)  # a compressed body can go on and on without waiting for the network
        return body.getvalue()


# The first match wins. aiohttp's own texts are not passed on: they name inner addresses and proxy passwords.
_REASONS: tuple[tuple[type[Exception], str], ...] = (
    (_PrivateAddress, f"it leads to an address that is not public; {_ALLOW_IT}"),
    (TimeoutError, "it took longer than the limit of {timeout_s:g} s"),
    (aiohttp.ClientProxyConnectionError, "the server's proxy cannot be reached"),
    (aiohttp.ClientHttpProxyError, "the server's proxy refused it"),
    (aiohttp.ClientConnectorDNSError, "its host name does not resolve"),
    (aiohttp.ClientSSLError, "its TLS certificate or handshake is not valid"),
    (aiohttp.ClientConnectorError, "its host cannot be reached"),
    (aiohttp.ClientPayloadError, "the download was cut off"),
    (ValueError, "the URL is malformed"),
    (Exception, "its host gave no valid HTTP answer"),
)


def _reason(error: Exception) -> str:
    if isinstance(error, _Unfetchable):
        return str(error)
    causes = (error, error.__cause__)
    reason = next(text for kind, text in _REASONS if any(isinstance(cause, kind) for cause in causes))
    return reason.format(timeout_s=TIMEOUT_S)
