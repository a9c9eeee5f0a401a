"""Replicas on a Ray cluster. The gateway supervises them with the same policy as engines of its own.

A dead engine is forked again by the launcher on its node. A lost node costs a new placement and a load.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterable
from importlib.metadata import version
from typing import TypeVar

import structlog

from ....contract.errors import StartupError
from ....contract.files import ServedFile
from ....contract.messages import Arm, Baseline, Cancel, Submit
from ....contract.model import ModelCard
from ....contract.settings import Settings
from ...processes.launcher import Launcher, LauncherError
from ...processes.program import Program
from ...trust import Trust
from ..base import Event, StandbyNews
from ..local import keeps_standby
from . import placement as ray_placement
from .link import Link
from .messages import (
    Connected,
    Launch,
    Launched,
    LoadModel,
    ModelLoaded,
    Node,
    Reserve,
    Reserved,
    Stop,
    Stopped,
)

_ROOM_TIMEOUT_S = 30.0

_Result = TypeVar("_Result")

log = structlog.get_logger()


class RayLauncher(Launcher):
    """The gateway's launcher, which forks only guards. Starting it also places and loads every replica."""

    def __init__(self, program: Program, settings: Settings) -> None:
        super().__init__(program, settings, ("guard",))
        self.hosts = [RayHost(self) for _ in range(settings.data_parallel_size)]
        self.placing = asyncio.Lock()  # one at a time, so that each replica sees where the others are
        self.files: set[ServedFile] = set()  # what every node must load
        asked = os.environ.get("OMP_NUM_THREADS", "")
        self.threads_per_rank = max(1, int(asked)) if asked.isdigit() else 1

    async def start(self) -> ModelCard:
        try:
            nodes, *_ = await _all(host.connect() for host in self.hosts)
            self.settings = ray_placement.with_device(self.settings, nodes)
            bundle = ray_placement.bundle_for(self.settings, self.threads_per_rank)
            ray_placement.check_room(nodes, bundle, len(self.hosts))
            # Before any node loads: this finds mistakes in the flags, and pins a hub model to one commit.
            card = await super().start()
            self.files.update(card.files)
            await _all(host.place(nodes) for host in self.hosts)
        except LauncherError as error:
            raise StartupError(f"{error}.") from error
        return card

    async def close(self) -> None:
        await asyncio.gather(super().close(), *(host.close() for host in self.hosts))


class RayHost:
    def __init__(self, cluster: RayLauncher) -> None:
        self._cluster = cluster
        self._link: Link | None = None
        self._last_node_id: str | None = None

    @property
    def node_id(self) -> str | None:
        link = self._link
        return link.node.id if link and link.node and link.loss is None else None

    @property
    def keeps_standby(self) -> bool:
        return keeps_standby(self._cluster)

    def start_standby(self, baseline: Baseline, on_news: Callable[[StandbyNews], None]) -> None:
        assert self._link is not None
        self._link.launch_standby(baseline, on_news)

    async def start_engine(self, baseline: Baseline | None, trust: Trust) -> "RayEngine":
        try:
            if self.node_id is None:
                await self.place(await self.connect())
            assert self._link is not None
            self._link.send(Launch(baseline, trust))
            return RayEngine(self._link, (await self._link.expect(Launched)).pids)
        except asyncio.CancelledError:
            await self.close()  # or the late reply would be mistaken for the next request's
            raise

    async def connect(self) -> list[Node]:
        await self.close()
        self._link = await Link.open(self._cluster.settings)
        return (await self._link.expect(Connected)).nodes

    async def place(self, nodes: list[Node]) -> None:
        """Reserve room on a node, and load the model there."""
        assert self._link is not None
        cluster, link = self._cluster, self._link
        bundle = ray_placement.bundle_for(cluster.settings, cluster.threads_per_rank)
        async with cluster.placing:
            taken = [host.node_id for host in cluster.hosts if host.node_id]
            exclusions = ray_placement.exclusions(nodes, bundle, taken, self._last_node_id)
            link.send(Reserve(bundle, exclusions, _ROOM_TIMEOUT_S))
            node = (await link.expect(Reserved)).node
        self._last_node_id = node.id
        log.info("replica placed", engine=cluster.hosts.index(self), node=node.name)
        settings = ray_placement.for_node(cluster.settings)
        link.send(
            LoadModel(
                cluster.program,
                settings,
                cluster.threads_per_rank,
                version("selfright"),
                cluster.card.draft_commit,
            )
        )
        files = (await link.expect(ModelLoaded)).files
        if path := ray_placement.differing_file(cluster.files, files):
            link.abandon(
                f"the model's files changed, or differ between machines: {path} is not what this server "
                "loaded. Put the same files on every node, and restart the server"
            )
            raise LauncherError(link.loss)
        if not any(file.is_weights for file in cluster.files):
            cluster.files.update(files)

    async def close(self) -> None:
        if self._link:
            await self._link.close()


class RayEngine:
    def __init__(self, link: Link, pids: list[int]) -> None:
        self.pids = pids
        self.node = link.node.name if link.node else None
        self._link = link

    def send(self, message: Submit | Cancel | Arm) -> None:
        self._link.send(message)

    async def receive(self) -> Event:
        return await self._link.next_event()

    async def stop(self) -> bool:
        """Never False: where an engine will not die, the replica leaves that node and the server goes on."""
        self._link.send(Stop())
        try:
            if not (await self._link.expect(Stopped)).is_gone:
                log.error("engine will not die; restart its node", node=self.node, pids=self.pids)
                self._link.abandon("its engine will not die")
        except LauncherError:
            pass  # the engine has gone with its placement
        return True


async def _all(works: Iterable[Coroutine[None, None, _Result]]) -> list[_Result]:
    """The first failure ends the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
