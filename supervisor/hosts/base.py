"""What the supervisor needs of the place where a replica's engines run: this machine, or a Ray node."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from ...contract.faults import Fault
from ...contract.messages import Arm, Baseline, Cancel, Fired, Ready, Report, Submit
from ..trust import Trust


class Death(msgspec.Struct, frozen=True, tag=True):
    fault: Fault
    last_output: list[str] = []
    is_hopeless: bool = False  # the engine says that no other would start either


class MemoryUse(msgspec.Struct, frozen=True, tag=True):
    num_bytes: int  # the private host memory of the engine's largest rank


Event = Ready | Report | Fired | MemoryUse | Death


class StandbyStarted(msgspec.Struct, frozen=True, tag=True):
    pids: list[int]


class StandbyReady(msgspec.Struct, frozen=True, tag=True):
    has_weights: bool  # so that taking over is all that it has left to do


class StandbyLost(msgspec.Struct, frozen=True, tag=True):
    death: Death


StandbyNews = StandbyStarted | StandbyReady | StandbyLost


class EngineHandle(Protocol):
    """All the ranks of one engine. They live and die together."""

    @property
    def pids(self) -> list[int]: ...

    @property
    def node(self) -> str | None:
        """The machine that those processes are on, if it is not this one."""

    def send(self, message: Submit | Cancel | Arm) -> None: ...

    async def receive(self) -> Event:
        """A crash and a hang both arrive as `Death`, which is the last event."""

    async def stop(self) -> bool:
        """Kill and reap it. False if it will not die."""


class Host(Protocol):
    @property
    def keeps_standby(self) -> bool:
        """Known once the launcher has started, since the default depends on the device."""

    async def start_engine(self, baseline: Baseline | None, trust: Trust) -> EngineHandle:
        """The standby takes over and the kept pages are used, as far as they are trusted.

        The last engine must be dead. Raises LauncherError if no process could be made.
        """

    def start_standby(self, baseline: Baseline, on_news: Callable[[StandbyNews], None]) -> None:
        """There must be no other. Its news ends before the next engine is ready."""

    async def close(self) -> None: ...
