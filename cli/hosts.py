"""Where the engines run."""

from ..contract.settings import Settings
from ..supervisor.hosts import Host
from ..supervisor.launcher import Launcher
from ..supervisor.local import LocalHost


async def place(settings: Settings) -> tuple[Launcher, list[Host]]:
    """This machine's launcher, which the guards need wherever the engines are, and each replica's host."""
    launcher, num_ranks = Launcher(settings, ("guard", "engine")), settings.tensor_parallel_size
    return launcher, [
        LocalHost(launcher, settings, index * num_ranks) for index in range(settings.data_parallel_size)
    ]
