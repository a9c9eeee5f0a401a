"""Every connection here goes to a loopback server that the test starts, and no name reaches real DNS."""

import asyncio
import gzip
import os
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from selfright.contract.errors import Code, Refusal
from selfright.gateway.requests import fetch
from selfright.gateway.requests.addresses import is_public
from selfright.gateway.requests.fetch import ImageFetcher

PARAM = "messages[0].content[0].image_url"
PICTURE = b"the bytes of a picture"
LOOPBACK = "127.0.0.1"


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8", "2002:808:808::1"]
)
def test_public_addresses(address):
    assert is_public(address)


NOT_PUBLIC_V4 = [
    *("0.0.0.0", "127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254", "100.64.0.1"),
    *("168.63.129.16", "192.0.0.192", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
]


@pytest.mark.parametrize("address", NOT_PUBLIC_V4)
def test_ipv4_is_not_public_in_any_wrapping(address):
    digits = socket.inet_aton(address).hex(":", 2)
    forms = [address, f"::ffff:{address}", f"::{address}", f"64:ff9b::{address}", f"2002:{digits}::1"]
    assert not any(map(is_public, [*forms, f"2606:4700::5efe:{address}"]))


@pytest.mark.parametrize(
    "address",
    ["::", "::1", "fe80::1%eth0", "fd00::1", "fec0::1", "ff0e::1", "2001::1", "64:ff9b:1::1", "127.1", ""],
)
def test_other_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.fixture(autouse=True)
def closed_network(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    look_up = socket.getaddrinfo

    def look_up_locally(host, port, family=0, type=0, proto=0, flags=0):
        host = LOOPBACK if host.rstrip(".") in ("pictures.test", "other.test") else host
        return look_up(host, port, family, type, proto, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_locally)


@pytest.fixture
def loopback_is_public(monkeypatch):
    monkeypatch.setattr(fetch, "is_public", lambda address: address == LOOPBACK)


async def answer(request):
    if request.method == "CONNECT":
        return web.Response(status=403)
    match request.path:
        case "/redirect":
            return web.Response(status=302, headers={"Location": request.query["to"], "Set-Cookie": "a=b"})
        case "/loop":
            return web.Response(status=307, headers={"Location": "/loop"})
        case "/missing":
            return web.Response(status=404)
        case "/large":
            return web.Response(body=bytes(5000))
        case "/compressed":
            return web.Response(body=gzip.compress(bytes(5000)), headers={"Content-Encoding": "gzip"})
        case "/endless" | "/drip" | "/half":
            return await answer_slowly(request)
    return web.Response(body=PICTURE)


async def answer_slowly(request):
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(1 if request.path == "/half" else 1000):
        await response.write(bytes(500 if request.path == "/endless" else 1))
        await asyncio.sleep(0.01)
    request.transport.close()
    return response


@asynccontextmanager
async def site():
    """A web server that also passes for a proxy. Its `seen` lists the requests that reached it."""

    async def record(request):
        server.seen.append(request)
        return await answer(request)

    server = RawTestServer(record, host=LOOPBACK)
    server.seen = []
    async with server:
        yield server


def attempt(url, allowed=(), environment=None, on_size=lambda num_bytes: None):
    """The picture or the refusal's message, and the requests made. PORT stands for the site's port."""

    async def run(patch):
        fetcher = ImageFetcher(allowed)
        async with site() as server:
            for name, value in (environment or {}).items():
                patch.setenv(name, value.replace("PORT", str(server.port)))
            try:
                return await fetcher.fetch(url.replace("PORT", str(server.port)), PARAM, on_size), server.seen
            except Refusal as refusal:
                problem = refusal.problem
            finally:
                await fetcher.close()
        assert (problem.code, problem.param) == (Code.INVALID_IMAGE, PARAM)
        return problem.message, server.seen

    with pytest.MonkeyPatch.context() as patch:
        return asyncio.run(run(patch))


@pytest.mark.parametrize("host", [LOOPBACK, "pictures.test", "[::ffff:127.0.0.1]", "0x7f.0.0.1"])
def test_a_private_address_is_never_connected_to(host):
    message, seen = attempt(f"http://{host}:PORT/cat")
    assert "not public" in message
    assert "--allowed-media-domains" in message
    assert not seen


@pytest.mark.usefixtures("loopback_is_public")
def test_a_public_address_is_fetched_through_redirects_without_cookies():
    picture, seen = attempt("http://pictures.test:PORT/redirect?to=/cat")
    assert picture == PICTURE
    assert "Cookie" not in seen[1].headers


def test_the_address_is_judged_again_after_a_redirect(monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(fetch, "is_public", lambda address: next(verdicts))
    message, seen = attempt("http://pictures.test:PORT/redirect?to=http://other.test:PORT/cat")
    assert "not public" in message
    assert [request.path for request in seen] == ["/redirect"]


def test_an_allowed_host_may_be_private():
    assert attempt("http://PICTURES.test.:PORT/cat", ("Pictures.Test",))[0] == PICTURE


@pytest.mark.usefixtures("loopback_is_public")
@pytest.mark.parametrize(
    "url",
    [
        "http://other.test:PORT/cat",
        "http://pictures.test@other.test:PORT/cat",
        "http://pictures.test:PORT/redirect?to=http://other.test:PORT/cat",
    ],
)
def test_the_allow_list_shuts_out_public_hosts(url):
    message, seen = attempt(url, ("pictures.test",))
    assert "'other.test' is not allowed" in message
    assert "/cat" not in [request.path for request in seen]


def test_files_are_not_read(tmp_path):
    (tmp_path / "cat").write_bytes(PICTURE)
    url = (tmp_path / "cat").as_uri()
    for start in (url, f"http://{LOOPBACK}:PORT/redirect?to={url}"):
        assert "only http and https" in attempt(start, (LOOPBACK,))[0]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://pictures.test:PORT/missing?signature=secret", "HTTP 404"),
        ("http://pictures.test:PORT/loop", "more than 5 times"),
        ("http://pictures.test:PORT/large", "5,000 bytes, and the limit is 1,000"),
        ("http://pictures.test:PORT/endless", "the limit is 1,000"),
        ("http://pictures.test:PORT/compressed", "the limit is 1,000"),
        ("http://pictures.test:PORT/half", "cut off"),
        ("https://pictures.test:PORT/cat", "TLS"),
        ("http://unknown.test:PORT/cat", "does not resolve"),
        ("http://pictures.test:port/cat", "malformed"),
        ("http://[/cat", "malformed"),
    ],
)
def test_each_failure_says_what_happened(url, words, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 1000)
    message, _ = attempt(url, ("pictures.test", "unknown.test"))
    assert words in message
    assert "secret" not in message


def test_a_download_is_weighed_while_it_is_under_way():
    sizes = []
    message, _ = attempt(f"http://{LOOPBACK}:PORT/half", (LOOPBACK,), on_size=sizes.append)
    assert ("cut off" in message, sizes) == (True, [1])


def test_a_dripping_download_meets_the_deadline(monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_S", 0.2)
    assert "limit of 0.2 s" in attempt(f"http://{LOOPBACK}:PORT/drip", (LOOPBACK,))[0]


@pytest.mark.parametrize(
    ("given", "sent"), [("/a%7Eb?s=x%2Fy%3d", "/a%7Eb?s=x%2Fy%3d"), ("/é a", "/%C3%A9%20a")]
)
def test_signed_urls_go_out_unchanged_and_others_are_escaped(given, sent):
    _, seen = attempt(f"http://{LOOPBACK}:PORT{given}", (LOOPBACK,))
    assert seen[0].raw_path == sent


PROXY = f"http://user:secret@{LOOPBACK}:PORT"


@pytest.mark.usefixtures("loopback_is_public")
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
def test_a_proxy_is_used_with_its_password(variable):
    picture, seen = attempt("http://pictures.test:PORT/cat", environment={variable: PROXY})
    assert picture == PICTURE
    assert "Proxy-Authorization" in seen[0].headers


@pytest.mark.usefixtures("loopback_is_public")
def test_no_proxy_is_honoured():
    environment = {"HTTP_PROXY": PROXY, "NO_PROXY": "pictures.test"}
    _, seen = attempt("http://pictures.test:PORT/cat", environment=environment)
    assert "Proxy-Authorization" not in seen[0].headers


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("pictures.test", "not public"),
        ("2130706433", "not public"),
        ("unknown.test", "does not resolve here"),
    ],
)
def test_a_proxy_is_no_way_around_the_rule(host, words):
    message, seen = attempt(f"http://{host}:PORT/cat", environment={"HTTP_PROXY": PROXY})
    assert words in message
    assert not seen


def test_an_allowed_name_need_resolve_only_at_the_proxy():
    assert attempt("http://unknown.test:PORT/cat", ("unknown.test",), {"HTTP_PROXY": PROXY})[0] == PICTURE


def test_a_refused_tunnel_does_not_show_the_proxys_password():
    message, seen = attempt("https://pictures.test:PORT/cat", ("pictures.test",), {"HTTPS_PROXY": PROXY})
    assert seen[0].method == "CONNECT"
    assert "proxy refused" in message
    assert "secret" not in message
