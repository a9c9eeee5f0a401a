"""What the launcher loads, in the order that finds mistakes soonest: files, checks, guards, then weights."""

from collections.abc import Callable
from functools import partial
from socket import socket

import torch
import tqdm

from ...contract.errors import StartupError
from ...contract.launching import Prepare, Role
from ...contract.model import ModelCard
from ...engine.main import EngineTemplate
from ...engine.planning.config import EngineConfig
from ...gateway.apis import APIS
from ...guards.loading import load_guard
from ...guards.model_facts import ModelFacts
from ...guards.worker import run_worker
from ...supervisor.processes.forkserver import Roles, forks
from .conflicts import find_conflicts
from .files import ModelFiles

_SPAWN_ALLOWANCE_S = 120.0


def load(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, Roles]:
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    tqdm.tqdm.monitor_interval = 0  # nor does tqdm's monitor thread
    progress("reading the model's configuration")
    files = ModelFiles(order)
    config = EngineConfig.read(files.settings, is_local="engine" in order.roles)
    facts = facts_for(config)
    conflicts = find_conflicts(facts, config)
    if errors := [conflict.message for conflict in conflicts if conflict.is_fatal]:
        raise StartupError(" ".join(errors))
    guard = load_guard(facts, config.limits)
    roles: dict[Role, Callable[[socket], None]] = {"guard": partial(run_worker, guard, APIS)}
    if "engine" in order.roles:
        progress("fetching the weights")
        files.fetch_weights()
        progress("loading the weights")
        roles["engine"] = EngineTemplate(config, facts.vocabulary, guard.codec.tokenizer).run
    card = ModelCard(
        vocabulary=facts.vocabulary,
        limits=config.limits,
        accepts_images=config.takes_images,
        start_allowance_s=_start_allowance_s(config) + (0 if forks(order.settings) else _SPAWN_ALLOWANCE_S),
        commit=files.commit("model"),
        warnings=tuple(conflict.message for conflict in conflicts),
        draft_commit=files.commit("draft"),
        files=tuple(files.served),
    )
    return card, roles


def facts_for(config: EngineConfig) -> ModelFacts:
    """The model's facts, with the native engine's way of cutting up images."""
    return ModelFacts(config.settings, config.target.folder, config.target.vision)


def _start_allowance_s(config: EngineConfig) -> float:
    """Generous: on CUDA, a start is a new context, a copy of the weights from disk, and graph capture."""
    num_bytes = config.target.shape.num_weights * config.dtype.itemsize
    return 10 + num_bytes / 200e6 if config.limits.device == "cpu" else 300 + num_bytes / 50e6
