"""Builds the parts of an engine around an embedding model, and joins them into the usual loop."""

from collections.abc import Callable

from ...contract.frames import Channel
from ...contract.messages import Baseline, Fired
from ..checks.canary import EmbeddingCanary
from ..checks.injection import Injector
from ..device.cores import Threads
from ..loop import EngineLoop
from ..planning.config import EngineConfig
from ..scheduling.base import BaseScheduler
from ..scheduling.intake import JobIntake
from .pooler import EmbeddingHead, Pooler
from .runner import EmbeddingRunner, TextModel


def assemble_embedding(
    channel: Channel,
    config: EngineConfig,
    model: TextModel,
    head: EmbeddingHead,
    scheduler: BaseScheduler,
    new_canary_scheduler: Callable[[], BaseScheduler],
    baseline: Baseline | None,
) -> tuple[EngineLoop, list[float]]:
    """The loop, ready to run, and the canary's known answer. Raises CanaryError if the canary fails."""
    can_inject = config.settings.enable_fault_injection
    injector = Injector(lambda injection: channel.send(Fired(injection))) if can_inject else None
    runner = EmbeddingRunner(model, Pooler(head, model.device), injector)
    canary = EmbeddingCanary(runner, new_canary_scheduler, baseline.canary_logprobs if baseline else None)
    canary.check()
    assert canary.expected is not None
    intake = JobIntake(config.target.family.positions, None, False)
    return EngineLoop(channel, intake, scheduler, runner, canary, injector, Threads()), canary.expected
