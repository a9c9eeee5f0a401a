"""The ranks are one engine: whatever befalls either, the group is replaced, and nothing is left behind."""

import ipaddress
import os
import signal

import psutil
import pytest

from support import oracle
from support.checkpoints import checkpoint
from support.replies import chat, disturbed, together
from support.server import Server, is_gone, wait_for

BODIES = [
    chat("Why do boats float?", temperature=0, max_tokens=64, ignore_eos=True, return_token_ids=True),
    chat("Name a harbour.", temperature=1, seed=7, n=2, max_tokens=64, ignore_eos=True),
]


@pytest.fixture(scope="module")
def temp_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(temp_folder):
    flags = "--dtype float32 --tensor-parallel-size 2 --hang-timeout 1.5 --enable-fault-injection"
    with Server(checkpoint("llama"), *flags.split(), env={"TMPDIR": str(temp_folder)}) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return together(server, BODIES)


def descendants(server):
    server.standby_pids()
    return psutil.Process(server.process.pid).children(recursive=True)


def named_shared_memory_of(pids):
    """Only memory that has a name outlives a killed process."""
    paths = {region.path for pid in pids for region in psutil.Process(pid).memory_maps()}
    return [p for p in paths if p.startswith("/SYSV") or (p.startswith("/dev/shm/") and os.path.exists(p))]


def test_two_ranks_of_a_text_model_equal_transformers(undisturbed):
    expected_ids = oracle.greedy(checkpoint("llama"), BODIES[0]["messages"], 64).output_ids
    assert undisturbed[0].choices[0].token_ids == expected_ids


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGKILL, "killed"), (signal.SIGABRT, "abort"), (signal.SIGSTOP, "hang")]
)
def test_a_rank_fails_mid_stream(server, undisturbed, temp_folder, rank, number, kind):
    old_pids, restarts = server.engine_pids(), server.restarts
    num_processes, files = len(descendants(server)), set(temp_folder.rglob("*"))
    assert named_shared_memory_of(old_pids) == []

    assert disturbed(server, BODIES, lambda: server.kill_engine(number, rank=rank)) == undisturbed

    assert server.restarts == restarts + 1
    assert server.status["incidents"][-1]["kind"] == kind
    assert not any(map(psutil.pid_exists, old_pids))
    assert len(descendants(server)) == num_processes
    assert set(temp_folder.rglob("*")) == files


def test_the_leader_hangs_while_the_follower_waits_in_a_collective(server, undisturbed):
    old_pids = server.engine_pids()
    assert disturbed(server, BODIES, lambda: server.inject("hang")) == undisturbed
    assert server.status["incidents"][-1]["kind"] == "hang"
    assert not any(map(psutil.pid_exists, old_pids))


def test_the_follower_dies_while_the_engine_is_idle(server, undisturbed):
    leader, _ = server.engine_pids()
    server.kill_engine(rank=1)
    wait_for(lambda: is_gone(leader), "the leader to be killed too")
    assert together(server, BODIES) == undisturbed


def test_ranks_use_loopback_only(server):
    for pid in server.engine_pids():
        connections = psutil.Process(pid).net_connections("inet")
        assert any(each.status == psutil.CONN_LISTEN for each in connections)
        assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in connections)
