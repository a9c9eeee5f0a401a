"""What the gateway says to a replica on Ray, and hears from it.

    gateway ─socket─▶ relay (a Ray driver) ─Ray calls─▶ actor ─▶ launcher ─fork─▶ engine

The relay answers `Reserve` itself. After that it only carries bytes between the gateway and the actor.
"""

from typing import Any

import msgspec

from ....contract.files import ServedFile
from ....contract.messages import Arm, Baseline, Cancel, Submit
from ....contract.settings import Settings
from ...processes.program import Program
from ...trust import Trust
from ..base import Event, StandbyNews

Resources = dict[str, float]  # by Ray's names: CPU and GPU


class Node(msgspec.Struct, frozen=True):
    id: str
    address: str
    resources: Resources  # all that it has, whether free or not

    @property
    def name(self) -> str:
        return f"{self.address} ({self.id[:8]})"


class Connected(msgspec.Struct, frozen=True, tag=True):
    nodes: list[Node]


class Reserve(msgspec.Struct, frozen=True, tag=True):
    bundle: Resources
    exclusions: list[list[str]]  # node ids to stay off, tried in turn before any node will do
    timeout_s: float


class Reserved(msgspec.Struct, frozen=True, tag=True):
    node: Node


class LoadModel(msgspec.Struct, frozen=True, tag=True):
    """Start the node's launcher, which loads the model."""

    program: Program
    settings: Settings
    threads_per_rank: int
    version: str
    draft_revision: str | None


class ModelLoaded(msgspec.Struct, frozen=True, tag=True):
    files: tuple[ServedFile, ...]


class Launch(msgspec.Struct, frozen=True, tag=True):
    baseline: Baseline | None
    trust: Trust


class LaunchStandby(msgspec.Struct, frozen=True, tag=True):
    baseline: Baseline


class Launched(msgspec.Struct, frozen=True, tag=True):
    pids: list[int]


class Stop(msgspec.Struct, frozen=True, tag=True):
    pass


class Stopped(msgspec.Struct, frozen=True, tag=True):
    """No event of that engine follows."""

    is_gone: bool


class Failed(msgspec.Struct, frozen=True, tag=True):
    """The placement has failed, and must be given up."""

    message: str


class Logged(msgspec.Struct, frozen=True, tag=True):
    is_routine: bool
    event: str
    fields: dict[str, Any]


ToActor = LoadModel | Launch | LaunchStandby | Stop | Submit | Cancel | Arm
Reply = Connected | Reserved | ModelLoaded | Launched | Stopped
# These travel in lists. An empty list is the actor's heartbeat.
FromRelay = Reply | Failed | Logged | Event | StandbyNews
