"""A standby takes over from an engine that dies or grows, and its own death disturbs nobody."""

import os
import signal

import psutil
import pytest

from support.checkpoints import checkpoint
from support.replies import disturbed, outcome_of
from support.server import Server, is_gone, wait_for
from support.streams import sampled


@pytest.fixture(scope="module")
def undisturbed(fragile):
    return outcome_of(fragile.answer(sampled(1)))


@pytest.mark.parametrize("cause", ["kill", "illegal_address"])
def test_the_standby_takes_over_and_another_is_made(server, undisturbed, cause):
    standbys = []

    def break_engine():
        standbys.append(server.standby_pids())
        server.kill_engine() if cause == "kill" else server.inject(cause)

    server.standby_pids()
    assert disturbed(server, [sampled(1)], break_engine) == [undisturbed]
    assert server.engine_pids() == standbys[-1] != server.standby_pids()
    assert server.metric("selfright_standby_up") == 1
    titles = [psutil.Process(pid).cmdline() for (pid,) in (server.engine_pids(), server.standby_pids())]
    assert [" ".join(title).strip() for title in titles] == ["selfright engine", "selfright standby"]


def test_a_waiting_standby_never_runs(server, undisturbed):
    standby = psutil.Process(*server.standby_pids())
    wait_for(lambda: standby.status() == psutil.STATUS_SLEEPING)
    switches = standby.num_ctx_switches()
    assert outcome_of(server.answer(sampled(1))) == undisturbed
    assert standby.num_ctx_switches() == switches


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "hang")])
def test_a_dead_standby_is_replaced_and_is_no_fault(server, number, kind):
    (pid,), before = server.standby_pids(), server.status
    num_lost = server.metric("selfright_standbys_lost_total")
    os.kill(pid, number)
    wait_for(lambda: is_gone(pid))
    assert server.standby_pids() != [pid]
    assert server.metric("selfright_standbys_lost_total") == num_lost + 1
    assert wait_for(lambda: server.logged("standby lost")[int(num_lost) :])[0]["kind"] == kind
    assert server.status["totals"]["faults"] == before["totals"]["faults"]
    assert server.engine_pids() == before["engines"][0]["pids"]


def test_a_standby_is_not_trusted_after_a_wrong_answer(server):
    (standby,) = server.standby_pids()
    server.inject("canary")
    server.inject("nan", seed=78)
    server.refusal(sampled(78), 422)
    assert is_gone(standby)
    assert "canary" in [incident["kind"] for incident in server.status["incidents"][-4:]]


def grow(pid, num_bytes):
    """Writing a library's own bytes back gives the process a private copy of them, and nothing more."""
    regions = psutil.Process(pid).memory_maps(grouped=False)
    code = max((each for each in regions if each.perms == "r-xp"), key=lambda each: each.size)
    assert code.size >= num_bytes
    start = int(code.addr.partition("-")[0], 16)
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), os.pread(memory.fileno(), num_bytes, start), start)


def test_an_engine_that_has_grown_hands_over_to_its_standby():
    flags = ["--max-engine-growth-bytes", "48MiB", "--kv-cache-memory-bytes", "16MiB"]
    constants = {"supervisor.policy.lifecycle._SHORTEST_LIFE_S": 0}
    with Server(checkpoint("llama"), *flags, constants=constants) as server:
        wait_for(lambda: server.metric("selfright_engine_memory_bytes"))
        expected, standby = outcome_of(server.answer(sampled(1, 20))), server.standby_pids()
        assert server.restarts == 0
        grow(*server.engine_pids(), 96 * 2**20)
        assert server.wait_for_log("engine replaced")["grown_mib"] >= 48
        assert outcome_of(server.answer(sampled(1, 20))) == expected
        assert server.engine_pids() == standby
        assert (server.restarts, server.status["totals"]["faults"]) == (1, 0)
