"""What `selfright check` does for vLLM: all that a start does before it needs the weights."""

import msgspec
import uvloop

from ...contract.errors import StartupError
from ...contract.launching import Prepare
from ...contract.model import ModelCard
from ...contract.settings import Settings
from ...supervisor.processes.launcher_process import EXIT_TIMEOUT_S, LauncherError, LauncherProcess
from ...supervisor.processes.program import Program
from ...supervisor.processes.secrets import without_secrets
from .loading import load_for_vllm

_TIMEOUT_S = 600


def check_with_vllm(settings: Settings) -> ModelCard:
    """Builds the guards here, and vLLM's configuration in its own environment. Raises StartupError."""
    card, _ = load_for_vllm(Prepare(settings, ("engine",)), lambda stage: None, fetches_weights=False)
    try:
        uvloop.run(_configure_vllm(settings, card))
    except LauncherError as error:
        raise StartupError(str(error)) from error
    return card


async def _configure_vllm(settings: Settings, card: ModelCard) -> None:
    assert card.delegate is not None
    local = msgspec.structs.replace(without_secrets(settings), **card.delegate.local_paths)
    process = await LauncherProcess.spawn(Program(card.delegate.module, card.delegate.python), settings)
    try:
        await process.prepare(Prepare(local, ("engine",), card=card), _TIMEOUT_S)
    finally:
        process.kill()
        await process.child.wait(EXIT_TIMEOUT_S)
