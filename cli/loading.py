"""What the launcher loads, in the order that finds mistakes soonest: files, checks, guards, then weights."""

from collections.abc import Callable
from functools import partial
from socket import socket

import torch
import tqdm

from ..contract.errors import StartupError
from ..contract.launching import Prepare, Role
from ..contract.model import ModelCard
from ..engine.blueprint import Blueprint
from ..engine.files import commit_of, fetch_weights
from ..engine.main import EngineTemplate
from ..guards.guard import Guard
from ..guards.loading import load_guard
from ..guards.worker import run_worker
from ..supervisor.forkserver import Roles, forks
from .conflicts import find_conflicts

_SPAWN_ALLOWANCE_S = 120.0


def load(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, Roles]:
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    tqdm.tqdm.monitor_interval = 0  # nor does its thread
    settings = order.settings
    progress("reading the model's configuration")
    blueprint = Blueprint.read(settings, is_local="engine" in order.roles)
    conflicts = find_conflicts(blueprint)
    if errors := [conflict.message for conflict in conflicts if conflict.is_fatal]:
        raise StartupError(" ".join(errors))
    guard = guard_for(blueprint)
    roles: dict[Role, Callable[[socket], None]] = {"guard": partial(run_worker, guard)}
    if "engine" in order.roles:
        progress("fetching the weights")
        fetch_weights(settings.model, blueprint.target.folder, settings.download_dir)
        if blueprint.draft and settings.draft_model:
            fetch_weights(settings.draft_model, blueprint.draft.folder, settings.download_dir)
        progress("loading the weights")
        roles["engine"] = EngineTemplate(blueprint, guard.codec.vocabulary, guard.codec.tokenizer).run
    card = ModelCard(
        vocabulary=guard.codec.vocabulary,
        limits=blueprint.limits,
        accepts_images=blueprint.takes_images,
        start_allowance_s=_start_allowance_s(blueprint) + (0 if forks(order) else _SPAWN_ALLOWANCE_S),
        commit=commit_of(settings.model, blueprint.target.folder),
        warnings=tuple(conflict.message for conflict in conflicts),
    )
    return card, roles


def guard_for(blueprint: Blueprint) -> Guard:
    target = blueprint.target
    return load_guard(
        blueprint.settings,
        blueprint.limits,
        target.folder,
        target.vision,
        configured_end_ids=getattr(target.text_config, "eos_token_id", None),
        num_embeddings=len(target.skeleton.get_input_embeddings().weight),
        num_logits=len(target.skeleton.get_output_embeddings().weight),
    )


def _start_allowance_s(blueprint: Blueprint) -> float:
    """Generous: on CUDA, a start is a new context, a copy of the weights from disk, and graph capture."""
    num_bytes = blueprint.target.shape.num_weights * blueprint.dtype.itemsize
    return 10 + num_bytes / 200e6 if blueprint.limits.device == "cpu" else 300 + num_bytes / 50e6
