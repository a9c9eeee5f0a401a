"""The promises hold with several ranks, with replicas of a hybrid, and on Ray with the general backbone."""

from support.chaos import chaos, num_faults
from support.checkpoints import checkpoint
from support.ray_cluster import RayCluster


def test_two_ranks_keep_every_promise(tmp_path):
    assert num_faults(chaos(tmp_path, checkpoint("mllama"), 10, 12, "--tensor-parallel-size", 2)) >= 5


def test_two_replicas_keep_every_promise(tmp_path):
    assert num_faults(chaos(tmp_path, checkpoint("qwen3_5_text"), 3, 12, "--data-parallel-size", 2)) >= 5


def test_two_nodes_keep_every_promise(tmp_path):
    flags = ["--data-parallel-size", 2, "--distributed-executor-backend", "ray"]
    with RayCluster((2, 2)) as cluster:
        assert num_faults(chaos(tmp_path, checkpoint("gpt_oss"), 4, 12, *flags, env=cluster.env)) >= 5
