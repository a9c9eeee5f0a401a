"""A replica on Ray is held to the files that the server started with. Its gateway stays small."""

import os
import signal
from pathlib import Path

import psutil

from support.model_files import copy_of, other_weights, replace_by_renaming
from support.ray_cluster import RayCluster
from support.server import Server, wait_for

KEY = "only-the-gateway-knows-this"
QUESTION = {"prompt": "Why do boats float?", "temperature": 0, "max_tokens": 12, "ignore_eos": True}


def test_a_node_keeps_its_files_and_a_new_placement_with_others_is_refused(tmp_path):
    weights = copy_of("llama", tmp_path / "model") / "model.safetensors"
    flags = ["--distributed-executor-backend", "ray", "--no-standby"]  # so that each engine is a new fork
    environment = {"SELFRIGHT_API_KEY": KEY, "SPT_NOENV": "1"}  # the second keeps /proc's environment whole
    with (
        RayCluster(cpus_of_nodes=(1,)) as cluster,
        Server(weights.parent, *flags, env=cluster.env | environment, is_cold=True, key=KEY) as server,
    ):
        libraries = {Path(region.path).name for region in psutil.Process(server.process.pid).memory_maps()}
        assert not libraries & {"_raylet.so", "libtorch.so"}
        for child in psutil.Process(server.process.pid).children(recursive=True):
            assert KEY.encode() not in Path(f"/proc/{child.pid}/environ").read_bytes()
        choices = server.answer(QUESTION)["choices"]
        replace_by_renaming(weights, other_weights(weights))
        launcher = psutil.Process(server.engine_pids()[0]).parent()
        actor_pid = launcher.ppid()
        launcher.kill()
        server.kill_engine()
        assert server.answer(QUESTION)["choices"] == choices

        os.kill(actor_pid, signal.SIGKILL)
        faults = wait_for(lambda: server.logged("engine fault")[2:], "the next placement to fail")
        assert faults[0]["kind"] == "start"
        assert f"{weights} is not what this server loaded" in faults[0]["cause"]
