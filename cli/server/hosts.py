"""Where the engines run."""

from importlib.util import find_spec

from ...contract.errors import StartupError
from ...contract.settings import Settings
from ...supervisor.hosts.base import Host
from ...supervisor.hosts.local import LocalHost
from ...supervisor.hosts.ray.host import RayLauncher
from ...supervisor.processes.launcher import Launcher
from ...supervisor.processes.program import Program
from ..launcher import main as launcher_main

LAUNCHER_PROGRAM = Program.of(launcher_main)


async def place(settings: Settings) -> tuple[Launcher, list[Host]]:
    """This machine's launcher, which the guards need wherever the engines are, and each replica's host."""
    if settings.distributed_executor_backend == "ray":
        if find_spec("ray") is None:
            raise StartupError(
                "--distributed-executor-backend ray needs Ray; run `pip install 'selfright[ray]'`, "
                "or drop the flag to use this machine alone."
            )
        cluster = RayLauncher(LAUNCHER_PROGRAM, settings)
        return cluster, [*cluster.hosts]
    launcher = Launcher(LAUNCHER_PROGRAM, settings, ("guard", "engine"))
    num_ranks = settings.num_ranks
    return launcher, [
        LocalHost(launcher, settings, index * num_ranks) for index in range(settings.data_parallel_size)
    ]
