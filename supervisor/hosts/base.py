"""What the supervisor needs of the place where a replica's engines run: this machine, or a Ray node."""

from typing import Protocol

import msgspec

from ...contract.faults import Fault
from ...contract.messages import Arm, Baseline, Cancel, Fired, Ready, Report, Submit


class Death(msgspec.Struct, frozen=True, tag=True):
    fault: Fault
    last_output: list[str] = []
    is_hopeless: bool = False  # the engine says that no other would start either


Event = Ready | Report | Fired | Death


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
    async def start_engine(self, baseline: Baseline | None) -> EngineHandle:
        """Raises LauncherError if no process could be made."""

    async def close(self) -> None: ...
