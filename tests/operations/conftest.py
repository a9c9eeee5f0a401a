"""One server and one browser for the tests of what an operator sees."""

import contextlib
import os
import shutil
import signal

import pytest
from selenium import webdriver

from support.checkpoints import checkpoint
from support.server import Server

_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--no-first-run",
)


@pytest.fixture(scope="session")
def server():
    """Its model's name is markup, to show wherever text is taken for something else."""
    key, name = "key-7f3a91", '<img src=x onerror="document.title=1">'
    flags = ["--api-key", key, "--served-model-name", name, "--enable-fault-injection", "--dtype", "float32"]
    limits = ["--max-num-seqs", 4, "--max-queued-requests", 4, "--hang-timeout", 600]
    with Server(checkpoint("llava"), *flags, *limits, key=key) as server:
        yield server


@pytest.fixture
def no_restarts(server):
    """A context in which a dead engine stays dead, because the launcher and the standby are stopped."""

    @contextlib.contextmanager
    def hold():
        pids = [*server.standby_pids(), server.status["launcher_pid"]]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):  # the server replaces a stopped standby
                    os.kill(pid, signal.SIGCONT)

    return hold


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_CHROMIUM_FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it does not start as root otherwise
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
