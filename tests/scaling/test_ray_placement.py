"""What is asked of a Ray cluster, for clusters that the tests cannot have."""

import msgspec
import pytest

from selfright.contract.errors import StartupError
from selfright.contract.settings import Settings
from selfright.supervisor.hosts.ray.messages import Node
from selfright.supervisor.hosts.ray.placement import bundle_for, check_room, exclusions, for_node, with_device

HEAD = Node("head", "10.0.0.1", {"CPU": 4})
A, B, C = (Node(name, "10.0.0.2", {"CPU": 32, "GPU": 8}) for name in "abc")
FOUR_CARDS = {"CPU": 4, "GPU": 4}


@pytest.mark.parametrize(
    ("asked", "nodes", "bundle"),
    [("auto", [HEAD, A], {"CPU": 8, "GPU": 4}), ("auto", [HEAD], {"CPU": 8}), ("cpu", [HEAD, A], {"CPU": 8})],
)
def test_the_cluster_decides_the_device(asked, nodes, bundle):
    settings = with_device(Settings(device=asked, tensor_parallel_size=4), nodes)
    assert settings.device == ("cuda" if "GPU" in bundle else "cpu")
    assert bundle_for(settings, threads_per_rank=2) == bundle


def test_a_replica_must_fit_on_one_node():
    check_room([HEAD, A, B], FOUR_CARDS, 4)
    with pytest.raises(StartupError, match=r"4 CPUs and 4 GPUs on one node.* room for 4 of the 5"):
        check_room([HEAD, A, B], FOUR_CARDS, 5)
    with pytest.raises(StartupError, match="room for 0 of the 1"):
        check_room([HEAD, A, B], {"CPU": 16, "GPU": 16}, 1)


@pytest.mark.parametrize(
    ("taken", "lost", "expected"),
    [
        ("", None, []),
        ("a", None, [["a"]]),
        ("abc", None, []),
        ("aab", None, [["a", "b"], ["a"]]),
        ("a", "b", [["a", "b"], ["b"]]),
        ("ac", "b", [["b"]]),
    ],
)
def test_the_emptiest_nodes_are_preferred_and_a_lost_one_comes_last(taken, lost, expected):
    assert exclusions([HEAD, A, B, C], FOUR_CARDS, taken, lost) == expected


def test_a_node_gets_one_replica_the_pinned_commit_and_no_secret():
    settings = Settings(api_key=("secret",), ssl_keyfile="secret.pem", data_parallel_size=3, revision="0f3c")
    sent = for_node(settings)
    assert b"secret" not in msgspec.msgpack.encode(sent)
    assert (sent.model, sent.revision, sent.data_parallel_size) == (settings.model, "0f3c", 1)


def test_a_node_gets_the_full_path_of_a_folder(tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    monkeypatch.chdir(tmp_path)
    sent = for_node(Settings(model="weights", speculative_model="[ngram]"))
    assert (sent.model, sent.speculative_model) == (str(tmp_path / "weights"), "[ngram]")
