"""The listening socket. Nothing here listens beyond loopback."""

import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import requests

from selfright.cli.server import network
from selfright.contract.errors import StartupError
from selfright.contract.settings import Settings
from support import commands
from support.checkpoints import checkpoint
from support.server import Server

# The real command on loopback, told what kind of address it has, and stopped where the model would load.
SERVE_AS_IF = """
import sys
from selfright.cli import main
from selfright.cli.server import network
from selfright.contract.errors import StartupError
from selfright.supervisor.processes.launcher import Launcher

async def refuse(self):
    raise StartupError("far enough")

Launcher.start, network.is_loopback = refuse, lambda listener: sys.argv[1] == "loopback"
main.main(["serve", "--port", "0", *sys.argv[2:]])
"""


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return SimpleNamespace(certificate=str(folder / "certificate.pem"), key=str(folder / "key.pem"))


@pytest.mark.parametrize(
    ("address", "is_loopback", "url"),
    [
        ("127.0.0.1", True, "http://127.0.0.1:80"),
        ("::1", True, "http://[::1]:80"),
        ("0.0.0.0", False, "http://localhost:80"),
        ("::", False, "http://localhost:80"),
        ("192.0.2.7", False, "http://192.0.2.7:80"),
    ],
)
def test_addresses(address, is_loopback, url):
    listener = SimpleNamespace(getsockname=lambda: (address, 80))
    assert (network.is_loopback(listener), network.url_of(listener, has_tls=False)) == (is_loopback, url)


@pytest.mark.parametrize(
    ("line", "warns"), [("beyond", True), ("beyond --api-key secret", False), ("loopback", False)]
)
def test_listening_beyond_loopback_without_a_key_warns(line, warns):
    log = subprocess.run(
        [sys.executable, "-P", "-c", SERVE_AS_IF, *line.split()], capture_output=True, text=True
    ).stderr
    assert "far enough" in log
    assert ("set --api-key" in log) == warns
    assert "secret" not in log


def test_a_taken_port_is_one_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = commands.run("serve", "--port", port)
    assert result.returncode == 1
    assert (
        json.loads(result.stderr)["reason"]
        == f"Port {port} is taken; stop what uses it, or pass another --port."
    )


def test_tls(pem):
    flags = ["--ssl-certfile", pem.certificate, "--ssl-keyfile", pem.key]
    with Server(checkpoint("llama"), *flags, is_ready=False) as server:
        assert server.url.startswith("https://")
        assert server.get("/health/live", verify=pem.certificate).status_code == 200
        with pytest.raises(requests.ConnectionError):
            requests.get(server.url.replace("https", "http") + "/health/live", timeout=60)


def test_a_kept_alive_tls_connection_is_served_through_a_hand_over(pem):
    flags = [
        checkpoint("llama"),
        "--ssl-certfile",
        pem.certificate,
        "--ssl-keyfile",
        pem.key,
        "--hand-over-port",
    ]
    with Server(*flags, is_ready=False) as old, requests.Session() as session:

        def probe():
            return session.get(f"{old.url}/health/live", verify=pem.certificate, timeout=60)

        assert "Connection" not in probe().headers
        with Server(*flags, is_ready=False, port=old.address[1]):
            old.process.terminate()
            old.wait_for_log("port released")
            last = probe()
            assert (last.headers["Connection"], last.json()["state"] == "draining") == ("close", False)
            assert "Connection" not in probe().headers
            assert old.wait_for_exit() == 0


def test_tls_mistakes(pem):
    for settings, message in [
        (Settings(ssl_keyfile=pem.key), "needs --ssl-certfile too"),
        (Settings(ssl_certfile=pem.certificate), "a matching pair"),
        (Settings(ssl_certfile=pem.key, ssl_keyfile=pem.certificate), "a matching pair"),
        (Settings(ssl_certfile=pem.certificate + ".missing", ssl_keyfile=pem.key), "No such file"),
    ]:
        with pytest.raises(StartupError, match=message):
            network.tls_context(settings)
