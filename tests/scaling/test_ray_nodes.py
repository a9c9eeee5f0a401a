"""Two replicas on a real Ray cluster that loses nodes. Each node has room for one."""

import os
import signal

import psutil
import pytest

from support.checkpoints import checkpoint
from support.ray_cluster import RayCluster, RayNode
from support.replies import chat, disturbed, together
from support.server import Server, is_gone, wait_for

KEY = "only-the-gateway-knows-this"
BODIES = [
    chat(f"Name harbour {n}.", temperature=1, seed=n, max_tokens=400, ignore_eos=True) for n in range(4)
]


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(cpus_of_nodes=(1, 1)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(cluster):
    flags = f"--api-key {KEY} --dtype float32 --hang-timeout 4 --data-parallel-size 2"
    flags += " --distributed-executor-backend ray"
    with Server(checkpoint("llama"), *flags.split(), env=cluster.env, key=KEY, is_ready=False) as server:
        assert server.get("/health/live").ok
        assert not server.logged("replica placed"), "the port had to wait for Ray"
        server.wait_for_log("ready")
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return together(server, BODIES)


def nodes_of_engines(cluster, server):
    return [cluster.node_of(server.engine_pids(engine)[0]) for engine in (0, 1)]


def test_each_replica_has_a_placement_group_and_status_names_its_node(cluster, server):
    nodes = nodes_of_engines(cluster, server)
    assert nodes[0] is not nodes[1]
    assert cluster.holdings["placement_groups"] == 2
    assert [each["node"] for each in server.status["engines"]] == [f"127.0.0.1 ({n.id[:8]})" for n in nodes]


def test_the_gateway_keeps_its_key_from_the_cluster_and_ray_out_of_its_log(cluster, server):
    commands = cluster.holdings["commands"]
    assert commands
    assert KEY not in "".join(commands)
    assert all(line.startswith("{") for line in server.lines)


def test_a_restart_on_a_live_node_is_a_fork_of_the_same_launcher(server, undisturbed):
    (old_pid,), num_placements = server.engine_pids(1), len(server.logged("replica placed"))
    launcher_pid, standby = psutil.Process(old_pid).ppid(), server.standby_pids(1)
    assert psutil.Process(*standby).ppid() == launcher_pid
    assert disturbed(server, BODIES, lambda: server.kill_engine(engine=1)) == undisturbed
    assert psutil.Process(server.engine_pids(1)[0]).ppid() == launcher_pid
    assert server.status["incidents"][-1]["kind"] == "killed"
    assert len(server.logged("replica placed")) == num_placements


@pytest.mark.parametrize("lose", [RayNode.kill, RayNode.freeze], ids=["killed", "silent"])
def test_a_lost_node_loses_no_request_and_its_replica_moves(cluster, server, undisturbed, lose):
    nodes = nodes_of_engines(cluster, server)
    engine = 1 - nodes.index(cluster.nodes[0])
    num_incidents = len(server.status["incidents"])

    assert disturbed(server, BODIES, lambda: lose(nodes[engine])) == undisturbed

    incident = server.status["incidents"][num_incidents]
    assert (incident["kind"], incident["engine"]) == ("node_lost", engine)
    assert nodes[engine].id[:8] in incident["cause"]
    assert server.get("/health").ok
    assert server.metric("selfright_engine_up") == 1
    newcomer = cluster.add_node(1)
    assert nodes_of_engines(cluster, server)[engine] is newcomer
    assert together(server, BODIES) == undisturbed


def test_sigterm_frees_all_that_was_placed(cluster, server):
    engines = [psutil.Process(server.engine_pids(engine)[0]) for engine in (0, 1)]
    placed = [each.pid for engine in engines for each in (engine, engine.parent(), engine.parent().parent())]
    placed += [each.pid for each in psutil.Process(server.process.pid).children(recursive=True)]
    os.kill(server.process.pid, signal.SIGTERM)
    assert server.wait_for_exit() == 0
    wait_for(lambda: all(map(is_gone, placed)), "every engine, launcher, actor and relay to end")
    wait_for(lambda: cluster.is_free, "Ray to free the placement groups")
