"""The Ray driver of one replica: it places the replica, then carries bytes between it and the gateway.

It is a process of its own because Ray takes over its driver's process. It sets signal handlers, publishes
the command line, which may hold a key, to the cluster, and exits when it loses the cluster's head.
Ray frees all that a driver placed when the driver ends, so the way to let go of a replica is to kill this.
"""

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec
import ray
from ray.exceptions import RayActorError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ....contract.errors import StartupError
from ....contract.frames import Channel
from .messages import Connected, Failed, Node, Reserve, Reserved, Resources
from .node import ReplicaActor
from .placement import describe

_CONNECT_TIMEOUT_S = 10.0
_PREFERENCE_TIMEOUT_S = 5.0
_POLL_S = 0.05
_SHORTEST_ROUND_S = 0.005  # under load, this is what makes one call carry many frames
_BATCH_BYTES = 8 * 2**20
_HOW_TO_JOIN = "run `ray start` on this machine, and set RAY_ADDRESS to the head's HOST:PORT"


class Relay:
    def __init__(self, sock: socket.socket) -> None:
        self._channel = Channel(sock, msgspec.Raw)
        self._sending = threading.Lock()

    def run(self) -> None:
        try:
            _connect(os.environ.get("RAY_ADDRESS") or "auto")
            self._send([Connected(_live_nodes())])
            order = msgspec.msgpack.decode(self._channel.receive(), type=Reserve)
            group = _reserve(order)
            node_id = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
            self._send([Reserved(next(node for node in _live_nodes() if node.id == node_id))])
            self._forward(_start_actor(group, order.bundle))
        except StartupError as error:
            self._send([Failed(str(error))])
        except RayError as error:
            self._send([Failed(_explain(error))])

    def _forward(self, actor: Any) -> None:
        """Ends only by raising what either direction raised."""
        errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()

        def repeat(one_round: Callable[[Any], None]) -> None:
            try:
                while True:
                    began_at = time.monotonic()
                    one_round(actor)
                    time.sleep(max(0.0, began_at + _SHORTEST_ROUND_S - time.monotonic()))
            except Exception as error:
                errors.put(error)

        for one_round in (self._forward_to_actor, self._forward_to_gateway):
            threading.Thread(target=repeat, args=(one_round,), daemon=True).start()
        # The gateway bounds every wait here: it kills a relay that has gone quiet.
        raise errors.get()

    def _forward_to_actor(self, actor: Any) -> None:
        batch = [self._channel.receive()]
        num_bytes = len(batch[0])
        while num_bytes < _BATCH_BYTES and self._channel.poll(0):
            batch.append(self._channel.receive())
            num_bytes += len(batch[-1])
        ray.get(actor.write.remote(msgspec.msgpack.encode(batch)))

    def _forward_to_gateway(self, actor: Any) -> None:
        self._send(msgspec.Raw(ray.get(actor.read.remote())))

    def _send(self, batch: object) -> None:
        with self._sending:
            self._channel.send(batch)


def _connect(address: str) -> None:
    # Given "local", Ray would start a cluster, and given a URL it would go through Ray Client.
    if address == "local" or "://" in address:
        raise StartupError(f"RAY_ADDRESS={address} cannot be used; {_HOW_TO_JOIN}.")
    try:
        if address != "auto":
            # Ray would keep trying a dead address for minutes.
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        where = "on this machine" if address == "auto" else f"at {address}"
        raise StartupError(f"No Ray cluster can be joined {where}; {_HOW_TO_JOIN}.") from error
    except Exception as error:  # another version, a missing token: each has a type and a remedy of its own
        raise StartupError(f"The Ray cluster cannot be joined: {' '.join(str(error).split())}") from error


def _live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"])
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def _reserve(order: Reserve) -> PlacementGroup:
    """One bundle, so that all the ranks are on one node."""
    group: PlacementGroup
    for node_ids in order.exclusions:
        selector = {"ray.io/node-id": f"!in({','.join(node_ids)})"}
        group = ray.util.placement_group([order.bundle], bundle_label_selector=[selector])
        if _is_placed_at_once(group):
            return group
        ray.util.remove_placement_group(group)
    group = ray.util.placement_group([order.bundle])
    if not group.wait(order.timeout_s):
        raise StartupError(
            f"No Ray node had {describe(order.bundle)} free within {order.timeout_s:g} s; "
            "add a node, or end the work that `ray status` shows."
        )
    return group


def _is_placed_at_once(group: PlacementGroup) -> bool:
    deadline = time.monotonic() + _PREFERENCE_TIMEOUT_S
    while time.monotonic() < deadline:
        table = ray.util.placement_group_table(group)
        if table["state"] == "CREATED":
            return True
        if table["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE"):
            break
        time.sleep(_POLL_S)
    return False


def _start_actor(group: PlacementGroup, bundle: Resources) -> Any:
    actor_class: Any = ray.remote(ReplicaActor)
    return actor_class.options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
        enable_task_events=False,  # or each call would be recorded at the head
    ).remote()


def _explain(error: RayError) -> str:
    last_line = str(error).strip().rpartition("\n")[2][:300]
    if "ModuleNotFoundError" in str(error):
        return f"it cannot import Selfright ({last_line}); install selfright[ray] on every node."
    return "its actor died" if isinstance(error, RayActorError) else f"Ray failed: {last_line}"
