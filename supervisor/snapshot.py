"""The supervisor's state at one moment, for /status and /metrics."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..contract.faults import FaultKind
from ..contract.messages import Load, Ready, Tally
from ..contract.model import Capacity
from .evidence import Quarantined
from .incidents.incident import Incident
from .policy.lifecycle import ReplicaState
from .policy.standby import StandbyState


@dataclass
class Totals:
    """Counts since the server started."""

    resumed: int = 0
    recomputed_tokens: int = 0
    quarantined: int = 0
    engine: Tally = field(default_factory=Tally)

    def add_tally(self, tally: Tally) -> None:
        for name in Tally.__struct_fields__:
            setattr(self.engine, name, getattr(self.engine, name) + getattr(tally, name))


class StandbySnapshot(NamedTuple):
    state: StandbyState
    pids: list[int]
    num_lost: int

    @property
    def is_ready(self) -> bool:
        return self.state == StandbyState.READY


class ReplicaSnapshot(NamedTuple):
    state: ReplicaState
    pids: list[int]
    node: str | None
    num_restarts: int
    num_requests: int
    load: Load
    ready: Ready | None
    memory_bytes: int
    standby: StandbySnapshot | None  # None if the replica keeps no standby


class Snapshot(NamedTuple):
    replicas: list[ReplicaSnapshot]
    capacity: Capacity | None  # of each engine's KV cache, once one has started
    num_requests: int
    num_unfinished_jobs: int
    totals: Totals
    fault_counts: dict[FaultKind, int]
    incidents: list[Incident]
    quarantined: list[Quarantined]

    @property
    def num_running_jobs(self) -> int:
        return sum(replica.load.num_running for replica in self.replicas)

    @property
    def cache_usage(self) -> float:
        return sum(replica.load.cache_usage for replica in self.replicas) / len(self.replicas)
