"""The gateway's end of one placement: its relay process, and the timeout for a lost node."""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import TypeVar

import structlog

from ....contract.faults import Fault, FaultKind
from ....contract.frames import AsyncChannel
from ....contract.messages import Baseline
from ....contract.settings import Settings
from ...processes.child import Child
from ...processes.launcher import LauncherError
from ...processes.program import Program
from ...processes.secrets import child_environment
from ..base import Death, Event, StandbyLost, StandbyNews, StandbyReady, StandbyStarted
from . import relay_main
from .messages import Failed, FromRelay, LaunchStandby, Logged, Node, Reply, Reserve, Reserved, ToActor

_TICK_S = 0.25
_SHORTEST_SILENCE_S = 3.0
_START_SILENCE_S = 120.0  # for joining the cluster, and for Ray to start the actor's process
_EXIT_TIMEOUT_S = 10.0

_Expected = TypeVar("_Expected", bound=Reply)

log = structlog.get_logger()


class Link:
    node: Node | None = None  # once one is reserved
    loss: str | None = None  # why the placement was given up

    def __init__(self, relay: Child, hang_timeout_s: float) -> None:
        self._relay = relay
        self._inbox: asyncio.Queue[Reply | Event] = asyncio.Queue(64)
        self._longest_silence_s = max(_SHORTEST_SILENCE_S, hang_timeout_s)
        self._on_standby_news: Callable[[StandbyNews], None] | None = None
        self._timeout_s = _START_SILENCE_S
        self._silence_s = 0.0
        self._is_awaited = True  # false while the relay waits for the gateway, and so has nothing to say
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]

    @classmethod
    async def open(cls, settings: Settings) -> "Link":
        ours, theirs = socket.socketpair()
        their_lifeline, our_lifeline = os.pipe()
        output, their_output = os.pipe()
        channel = await AsyncChannel.open(ours, list[FromRelay])
        fds = [theirs.detach(), their_lifeline]
        # Not in our working directory, which Ray would put on every worker's sys.path.
        popen = Program.of(relay_main).start(fds, their_output, child_environment(settings), cwd="/")
        for fd in (*fds, their_output):
            os.close(fd)

        async def poll() -> int | None:
            return popen.poll()

        return cls(Child("relay", popen.pid, channel, our_lifeline, output, poll), settings.hang_timeout)

    def send(self, message: Reserve | ToActor) -> None:
        self._is_awaited = True
        self._relay.channel.send(message)

    def launch_standby(self, baseline: Baseline, on_news: Callable[[StandbyNews], None]) -> None:
        self._on_standby_news = on_news
        self.send(LaunchStandby(baseline))

    async def next_event(self) -> Event:
        """The running engine's next event. A lost node arrives as a `Death`."""
        event = await self._next()
        assert isinstance(event, Event), event
        return event

    async def expect(self, kind: type[_Expected]) -> _Expected:
        """Passes over a dying engine's last events. Raises LauncherError if the placement is lost first."""
        while not isinstance(message := await self._next(), kind):
            if self.loss is not None:
                raise LauncherError(self.loss)
        return message

    def abandon(self, why: str) -> None:
        """Kill the relay. Ray then frees the placement and ends the actor, which ends its engine."""
        if self.loss is not None:
            return
        self.loss = (f"Ray node {self.node.name}: {why}" if self.node else why).removesuffix(".")
        for task in self._tasks:
            task.cancel()
        self._relay.echoes_output = False
        self._relay.kill()
        self._relay.channel.close()
        if self._inbox.empty():
            self._inbox.put_nowait(self._death())

    async def close(self) -> None:
        self.abandon("the server is stopping")
        await self._relay.wait(_EXIT_TIMEOUT_S)

    async def _next(self) -> Reply | Event:
        return self._death() if self.loss is not None and self._inbox.empty() else await self._inbox.get()

    def _death(self) -> Death:
        assert self.loss is not None
        return Death(Fault(FaultKind.NODE_LOST, self.loss), list(self._relay.output))

    async def _listen(self) -> None:
        try:
            while True:
                batch = await self._relay.channel.receive()
                self._silence_s = 0.0
                if self.node:  # so this came from the actor, which sends heartbeats from now on
                    self._timeout_s = self._longest_silence_s
                for message in batch:
                    await self._handle(message)
        except EOFError:
            self.abandon("the relay to Ray ended; check that this machine is still in the cluster")

    async def _handle(self, message: FromRelay) -> None:
        match message:
            case Failed(why):
                self.abandon(why)
            case Logged(is_routine, event, fields):
                (log.info if is_routine else log.warning)(event, **fields, node=self.node and self.node.name)
            case StandbyStarted() | StandbyReady() | StandbyLost():
                assert self._on_standby_news is not None
                self._on_standby_news(message)
            case _ if self.loss is None:
                if isinstance(message, Reserved):
                    self.node = message.node
                self._is_awaited = self.node is not None
                await self._inbox.put(message)

    async def _watch(self) -> None:
        # It counts ticks, since time in which this process was held up says nothing about the node.
        while self._silence_s <= self._timeout_s:
            await asyncio.sleep(_TICK_S)
            self._silence_s += _TICK_S * self._is_awaited
        silent = "it was silent" if self.node else "Ray did not answer"
        self.abandon(f"{silent} for {self._timeout_s:g} s; check it with `ray status`")
