"""How a server starts, stops, gives up and is killed."""

import contextlib
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch

from support.checkpoints import checkpoint
from support.replies import outcome_of, outcome_of_events
from support.server import Server, is_gone, wait_for
from support.streams import endless, sampled

SHORT_WAITS = {
    "supervisor.policy.lifecycle._FIRST_BACKOFF_S": 0.08,
    "gateway.service._MIN_RESTART_ALLOWANCE_S": 0.5,
}


def children_of(server):
    return [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]


def test_a_server_that_is_loading_is_live_but_not_ready_and_its_death_ends_the_load():
    with Server(checkpoint("llama"), is_ready=False, is_cold=True) as server:
        launcher_pid = wait_for(lambda: server.status["launcher_pid"])
        os.kill(launcher_pid, signal.SIGSTOP)
        assert server.get("/health/live").status_code == 200
        assert server.get("/health").status_code == server.get("/health/ready").status_code == 503
        assert server.status["state"] == "starting"
        assert server.generate(sampled(1), headers={"X-Selfright-Timeout": "0.1"}).status_code == 504
        os.kill(launcher_pid, signal.SIGCONT)
        server.wait_for_log("importing torch and transformers")
        server.process.kill()
        wait_for(lambda: is_gone(launcher_pid))


def test_no_child_outlives_a_killed_gateway_not_even_a_stopped_one():
    with Server(checkpoint("llama"), is_cold=True) as server:
        assert server.post("/admin/faults", {"kind": "abort"}).status_code == 404
        mapped = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
        assert not [path for path in mapped if "libtorch" in path]
        children = children_of(server)
        assert len(children) >= 3
        os.kill(server.engine_pids()[0], signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: all(map(is_gone, children)))


def test_sigterm_lets_streams_finish_even_through_a_fault():
    with Server(checkpoint("llama"), "--dtype", "float32", "--shutdown-timeout", 600) as server:
        expected, stream = outcome_of(server.answer(sampled(1))), server.stream(sampled(1))
        first, (pid,), children = next(stream), server.engine_pids(), children_of(server)
        os.kill(pid, signal.SIGSTOP)
        server.process.terminate()
        server.wait_for_log("draining")
        assert server.get("/health").status_code == 503
        refused = server.generate(sampled(2))
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "engine_unavailable")
        assert refused.headers["Retry-After"]
        os.kill(pid, signal.SIGKILL)
        assert outcome_of_events([first, *stream]) == expected
        assert server.wait_for_exit() == 0
        assert all(map(is_gone, children))


def test_a_drain_waits_until_a_large_reply_has_been_read():
    with Server(checkpoint("llama"), "--shutdown-timeout", 600) as server:
        body = {"prompt": [300] * 2000, "n": 12, "echo": True, "logprobs": 20, "max_tokens": 0}
        unread = server.generate(body, stream=True)
        server.process.terminate()
        server.wait_for_log("draining")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        assert len(unread.json()["choices"]) == 12
        assert server.wait_for_exit() == 0


def test_a_server_that_can_no_longer_check_requests_says_so(tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    with Server(model, constants=SHORT_WAITS) as server:
        status = server.status
        os.kill(status["launcher_pid"], signal.SIGKILL)
        model.rename(tmp_path / "moved")
        for pid in status["guard_pids"]:
            os.kill(pid, signal.SIGKILL)

        def is_unavailable():
            # A new launcher would end the outage, so each is killed while it loads.
            if pid := server.status["launcher_pid"]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return server.get("/health").status_code == 503

        wait_for(is_unavailable)
        assert server.status["engines"][0]["state"] == "ready"
        (tmp_path / "moved").rename(model)
        server.answer(sampled(1, max_tokens=2))
        assert server.get("/health").status_code == 200


def test_a_drain_that_runs_out_of_time_tells_its_callers():
    with Server(checkpoint("llama"), "--shutdown-timeout", 0.1, "--hang-timeout", 600) as server:
        stream = server.stream(endless())
        next(stream)
        os.kill(server.engine_pids()[0], signal.SIGSTOP)
        server.process.terminate()
        assert list(stream)[-1]["error"]["code"] == "engine_unavailable"
        assert server.wait_for_exit() == 0


def leave_no_room_for_a_cache(launcher):
    launcher.rlimit(psutil.RLIMIT_AS, (launcher.memory_info().vms + 2**28,) * 2)


def writable_spans(process):
    """Neighbouring regions are joined, since a fork splits the heap in two and a tensor may lie across."""
    spans = []
    for region in process.memory_maps(grouped=False):
        start, stop = (int(address, 16) for address in region.addr.split("-"))
        if region.perms.startswith("rw") and region.anonymous:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
    return spans


def damage_the_embeddings(launcher):
    """In its memory, as a bad module would. A change to the file never reaches a forked engine."""
    weights = safetensors.torch.load_file(checkpoint("llama") / "model.safetensors")
    table = weights["model.embed_tokens.weight"].view(torch.uint8).numpy().tobytes()
    num_copies = 0
    with open(f"/proc/{launcher.pid}/mem", "r+b", buffering=0) as memory:
        for start, stop in writable_spans(launcher):
            contents, offset = os.pread(memory.fileno(), stop - start, start), -1
            while (offset := contents.find(table, offset + 1)) >= 0:  # freed copies may come first
                os.pwrite(memory.fileno(), bytes(len(table)), start + offset)
                num_copies += 1
    assert num_copies


@pytest.mark.parametrize(
    ("spoil", "kind"), [(damage_the_embeddings, "canary"), (leave_no_room_for_a_cache, "oom")]
)
def test_a_server_whose_engines_keep_dying_turns_unhealthy_answers_503_and_exits(spoil, kind):
    flags = ["--kv-cache-memory-bytes", "512MiB", "--no-standby"]  # one might predate the damage
    with Server(checkpoint("llama"), *flags, constants=SHORT_WAITS) as server, ThreadPoolExecutor(1) as pool:
        spoil(psutil.Process(server.status["launcher_pid"]))  # every later engine is forked from it
        server.kill_engine()
        waiting = pool.submit(server.generate, sampled(1))
        wait_for(lambda: server.get("/health").status_code == 503)
        assert server.metric("selfright_engine_up") == 0
        assert server.metric("selfright_engine_faults_total", kind=kind) > 0
        assert waiting.result().status_code == 503
        assert server.wait_for_exit() == 1
        assert "in a row" in server.logged("cannot serve")[0]["reason"]
        assert {fault["kind"] for fault in server.logged("engine fault")[1:]} == {kind}


def test_a_launcher_that_spawns_is_replaced_while_its_children_live():
    with Server(checkpoint("llama"), "--start-method", "spawn") as server:
        old_pid = server.status["launcher_pid"]
        os.kill(old_pid, signal.SIGKILL)
        server.wait_for_log("launcher lost")
        wait_for(lambda: server.status["launcher_pid"] not in (None, old_pid), "a new launcher")
        server.kill_engine()
        assert server.wait_for_log("engine fault")["kind"] == "killed"
