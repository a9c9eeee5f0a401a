"""A real Ray cluster on loopback, which talks to nothing else.

    with RayCluster() as cluster:
        Server(model, "--distributed-executor-backend", "ray", env=cluster.env)

Each node is this file run as a script, which keeps Ray's state and signal handlers out of the tests.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile

import psutil

_PATIENCE_S = 240
_ISOLATION = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it holds on Linux too: Ray stays on loopback, and does not look for a route outside.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
}


class RayNode:
    def __init__(self, env, folder, num_cpus):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", __file__, folder, str(num_cpus)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | env,
            cwd=folder,
            text=True,
        )
        try:
            self.id, self.head_address = self.ask("identity")
        except BaseException:
            self.kill()
            raise

    def ask(self, question):
        print(question, file=self._keeper.stdin, flush=True)
        answer = (
            select.select([self._keeper.stdout], [], [], _PATIENCE_S)[0] and self._keeper.stdout.readline()
        )
        self._log.seek(0)
        assert answer, f"the Ray node did not answer:\n{self._log.read()}"
        return json.loads(answer)

    @property
    def processes(self):
        """Ray's, and whatever runs on the node."""
        if self._keeper.poll() is not None:
            return []
        keeper = psutil.Process(self._keeper.pid)
        return [keeper, *keeper.children(recursive=True)]

    def freeze(self):
        """As when the node's cable is pulled: nothing more is said, and no connection is closed."""
        _signal_all(self.processes, signal.SIGSTOP)

    def kill(self):
        # Stopped first, so that no process lives to report the death of another.
        self.freeze()
        _signal_all(self.processes, signal.SIGKILL)
        self._keeper.wait(_PATIENCE_S)
        for file in (self._keeper.stdin, self._keeper.stdout, self._log):
            file.close()


class RayCluster:
    """`env` is for a server. `nodes[0]` is the head, through which a server joins; the others can be lost."""

    def __init__(self, cpus_of_nodes=(2, 2)):
        self._cpus_of_nodes = cpus_of_nodes
        self.nodes = []
        self.env = dict(_ISOLATION)

    def __enter__(self):
        with contextlib.ExitStack() as self._exits:
            # Not pytest's folder, whose path is too long for the Unix sockets that Ray puts in it.
            self._folder = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
            for num_cpus in self._cpus_of_nodes:
                self.env["RAY_ADDRESS"] = self.add_node(num_cpus).head_address
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def add_node(self, num_cpus):
        node = RayNode(self.env, self._folder, num_cpus)
        self._exits.callback(node.kill)
        self.nodes.append(node)
        return node

    def node_of(self, pid):
        (node,) = [node for node in self.nodes if any(each.pid == pid for each in node.processes)]
        return node

    @property
    def holdings(self):
        """The numbers of `placement_groups` and `actors` that exist now, and all drivers' `commands`."""
        return self.nodes[0].ask("holdings")

    @property
    def is_free(self):
        holdings = self.holdings
        return holdings["placement_groups"] == holdings["actors"] == 0


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _be_a_node(folder, num_cpus):
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.state import GlobalState
    from ray._raylet import GcsClientOptions

    class QuietNode(Node):
        def start_api_server(self, **_):
            """Even with the dashboard and usage reporting off, it queries cloud metadata services."""

    head_address = os.environ.get("RAY_ADDRESS")
    parameters = RayParams(
        gcs_address=head_address,
        node_ip_address="127.0.0.1",
        temp_dir=folder,
        num_cpus=num_cpus,
        num_gpus=0,
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        _system_config={}
        if head_address
        else {"enable_worker_prestart": False, "memory_monitor_refresh_ms": 0},
    )
    node = QuietNode(parameters, head=head_address is None)
    state = GlobalState()
    state._initialize_global_state(
        GcsClientOptions.create(node.gcs_address, node.cluster_id.hex(), False, False)
    )
    answers = {
        "identity": lambda: [node.node_id, node.gcs_address],
        "holdings": lambda: {
            "placement_groups": sum(
                each["state"] != "REMOVED" for each in state.placement_group_table().values()
            ),
            "actors": sum(each["State"] != "DEAD" for each in state.actor_table(None).values()),
            "commands": [job["Entrypoint"] for job in state.job_table()],
        },
    }
    # If the test is killed, this input ends, and the node with it.
    for question in sys.stdin:
        print(json.dumps(answers[question.strip()]()), flush=True)


if __name__ == "__main__":
    _be_a_node(sys.argv[1], int(sys.argv[2]))
