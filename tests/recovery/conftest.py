import pytest

from support.checkpoints import checkpoint
from support.server import Server


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A vision model that can be broken on demand."""
    incidents = tmp_path_factory.mktemp("fragile") / "incidents"
    flags = [
        "--dtype",
        "float32",
        "--enable-fault-injection",
        "--hang-timeout",
        1,
        "--incident-dir",
        incidents,
    ]
    with Server(checkpoint("idefics3"), *flags) as server:
        yield server


@pytest.fixture
def server(fragile):
    """After every case, the server is idle and the next ordinary request gets 200."""
    yield fragile
    fragile.disarm()
    fragile.answer({"prompt": "Still there?", "max_tokens": 2})
    fragile.wait_until_idle()
