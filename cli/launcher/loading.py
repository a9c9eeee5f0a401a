"""What the launcher loads, in the order that finds mistakes soonest: files, checks, guards, then weights."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from socket import socket

import msgspec
import torch
import tqdm

from ...contract.errors import StartupError
from ...contract.files import ServedFile
from ...contract.launching import Prepare, Role
from ...contract.model import ModelCard
from ...engine.main import EngineTemplate
from ...engine.planning.config import EngineConfig
from ...engine.planning.files import commit_of, fetch_weights, find_descriptions, list_descriptions
from ...guards.guard import Guard
from ...guards.loading import load_guard
from ...guards.worker import run_worker
from ...supervisor.processes.forkserver import Roles, forks
from .conflicts import find_conflicts

_SPAWN_ALLOWANCE_S = 120.0


def load(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, Roles]:
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    tqdm.tqdm.monitor_interval = 0  # nor does its thread
    progress("reading the model's configuration")
    files = ModelFiles(order)
    config = EngineConfig.read(files.settings, is_local="engine" in order.roles)
    conflicts = find_conflicts(config)
    if errors := [conflict.message for conflict in conflicts if conflict.is_fatal]:
        raise StartupError(" ".join(errors))
    guard = guard_for(config)
    roles: dict[Role, Callable[[socket], None]] = {"guard": partial(run_worker, guard)}
    if "engine" in order.roles:
        progress("fetching the weights")
        files.fetch_weights()
        progress("loading the weights")
        roles["engine"] = EngineTemplate(config, guard.codec.vocabulary, guard.codec.tokenizer).run
    card = ModelCard(
        vocabulary=guard.codec.vocabulary,
        limits=config.limits,
        accepts_images=config.takes_images,
        start_allowance_s=_start_allowance_s(config) + (0 if forks(order.settings) else _SPAWN_ALLOWANCE_S),
        commit=files.commit("model"),
        warnings=tuple(conflict.message for conflict in conflicts),
        draft_commit=files.commit("draft"),
        files=tuple(files.served),
    )
    return card, roles


class ModelFiles:
    """Downloads the files, and on a server's first load notes each one's content before anything reads it."""

    def __init__(self, order: Prepare) -> None:
        self.served: list[ServedFile] = []
        self._order = order
        self._models: dict[str, tuple[str, Path]] = {}
        settings = order.settings
        self._find("model", settings.model, settings.revision)
        draft = settings.draft_model and str(self._find("draft", settings.draft_model, order.draft_revision))
        if settings.chat_template and os.path.isfile(template := os.path.expanduser(settings.chat_template)):
            self._note("template", Path(template))
        # These name exactly what was found, and need no token. They are the settings that children inherit.
        self.settings = msgspec.structs.replace(
            settings,
            revision=self.commit("model"),
            speculative_model=draft or settings.speculative_model,
            hf_token=None,
        )

    def commit(self, part: str) -> str | None:
        return commit_of(*self._models[part]) if part in self._models else None

    def fetch_weights(self) -> None:
        settings = self._order.settings
        for part, (model, folder) in self._models.items():
            for path in fetch_weights(model, folder, settings.download_dir, settings.hf_token):
                self._note(f"{part}/{path.relative_to(folder)}", path)

    def _find(self, part: str, model: str, revision: str | None) -> Path:
        settings = self._order.settings
        folder = find_descriptions(model, revision, settings.download_dir, settings.hf_token)
        self._models[part] = model, folder
        for path in list_descriptions(folder):
            self._note(f"{part}/{path.relative_to(folder)}", path)
        return folder

    def _note(self, name: str, path: Path) -> None:
        if self._order.links is None:
            try:
                self.served.append(ServedFile.read(name, path))
            except OSError as error:
                raise StartupError(
                    f"{path} cannot be read ({error.strerror}); check its permissions."
                ) from error


def guard_for(config: EngineConfig) -> Guard:
    target = config.target
    return load_guard(
        config.settings,
        config.limits,
        target.folder,
        target.vision,
        configured_end_ids=getattr(target.text_config, "eos_token_id", None),
        num_embeddings=len(target.skeleton.get_input_embeddings().weight),
        num_logits=len(target.skeleton.get_output_embeddings().weight),
    )


def _start_allowance_s(config: EngineConfig) -> float:
    """Generous: on CUDA, a start is a new context, a copy of the weights from disk, and graph capture."""
    num_bytes = config.target.shape.num_weights * config.dtype.itemsize
    return 10 + num_bytes / 200e6 if config.limits.device == "cpu" else 300 + num_bytes / 50e6
