"""Starting on Ray with one replica of two ranks, and every way in which that is refused."""

import asyncio
import socket
import sys

import psutil
import pytest

from selfright.cli.server.hosts import place
from selfright.contract.errors import StartupError
from selfright.contract.settings import Settings
from support import oracle
from support.checkpoints import checkpoint
from support.pictures import image_part, picture
from support.ray_cluster import RayCluster
from support.replies import chat, disturbed, text_part
from support.server import Server, is_gone, wait_for

ON_RAY = ("--distributed-executor-backend", "ray")


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(cpus_of_nodes=(2,)) as cluster:
        yield cluster


def reason_for_refusal(env, *flags):
    with Server(checkpoint("llama"), *ON_RAY, *flags, env=env, is_ready=False) as server:
        reason = server.wait_for_log("cannot serve")["reason"]
        assert server.process.wait(60) == 1
    assert not server.logged("importing torch and transformers")
    return reason


def test_ranks_serve_images_on_ray_and_sigkill_frees_them(cluster):
    model = checkpoint("mllama")
    content = [image_part(picture(300, 200)), text_part("What is it?")]
    body = chat(content, temperature=0, max_tokens=64, ignore_eos=True, return_token_ids=True)
    with Server(model, "--dtype", "float32", "-tp", 2, *ON_RAY, env=cluster.env) as server:
        (outcome,) = disturbed(server, [body], lambda: server.kill_engine(rank=1))
        expected_ids = oracle.greedy(model, body["messages"], 64).output_ids
        assert outcome.choices[0].token_ids[: len(expected_ids)] == expected_ids

        launcher = psutil.Process(server.engine_pids()[0]).parent()
        placed = [*server.engine_pids(), launcher.pid, launcher.ppid()]
        assert not cluster.is_free
        server.process.kill()
    wait_for(lambda: all(map(is_gone, placed)), "the ranks, the launcher and the actor to end")
    wait_for(lambda: cluster.is_free, "Ray to free the placement group")


@pytest.mark.parametrize(
    ("flags", "needs"), [(["-tp", 4], "4 CPUs on one node"), (["--device", "cuda"], "1 CPU and 1 GPU")]
)
def test_a_cluster_that_is_too_small_is_refused(cluster, flags, needs):
    reason = reason_for_refusal(cluster.env, *flags)
    assert needs in reason
    assert "room for 0 of the 1" in reason


def test_an_address_without_a_cluster_is_refused(cluster):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        reason = reason_for_refusal(cluster.env | {"RAY_ADDRESS": address})
    assert f"No Ray cluster can be joined at {address}" in reason


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match=r"pip install 'selfright\[ray\]'"):
        asyncio.run(place(Settings(distributed_executor_backend="ray")))
