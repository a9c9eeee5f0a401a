"""What the launcher loads, in the order that finds mistakes soonest: files, checks, guards, then weights."""

from collections.abc import Callable
from functools import partial
from socket import socket

import torch
import tqdm

from ...contract.errors import StartupError
from ...contract.launching import Prepare, Role
from ...contract.model import Delegate, Limits, ModelCard
from ...engine.device.probe import presume_device
from ...engine.embedding.encoder_template import EncoderTemplate
from ...engine.main import EngineTemplate
from ...engine.planning.config import EngineConfig
from ...gateway.apis import APIS
from ...guards.guard import Guard
from ...guards.loading import load_guard
from ...guards.model_facts import ModelFacts
from ...guards.worker import run_worker
from ...supervisor.processes.forkserver import Roles, forks
from .conflicts import Conflict, find_conflicts, speculation_conflicts, template_conflicts
from .files import ModelFiles
from .vllm_python import find_vllm_python

_UNKNOWN_FORMAT = (
    "The chat template has no known format of tool calls, so tools will be described in the prompt and "
    "called in JSON. If the model has a format of its own, choose it with --tool-call-parser."
)
_SPAWN_ALLOWANCE_S = 120.0
_VLLM_ALLOWANCE_S = 900.0  # it may compile the model, and capture graphs
_VLLM_LAUNCHER = f"{__package__}.vllm_main"
_NO_LIMIT = 2**31


def load(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, Roles]:
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    tqdm.tqdm.monitor_interval = 0  # nor does tqdm's monitor thread
    progress("reading the model's configuration")
    return (load_for_vllm if order.settings.engine == "vllm" else _load_native)(order, progress)


def _load_native(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, Roles]:
    files = ModelFiles(order)
    config = EngineConfig.read(files.settings, is_local="engine" in order.roles)
    facts = facts_for(config)
    conflicts = find_conflicts(facts, config)
    _refuse_fatal(conflicts)
    guard = load_guard(facts, config.limits)
    roles: dict[Role, Callable[[socket], None]] = {"guard": partial(run_worker, guard, APIS)}
    if "engine" in order.roles:
        progress("fetching the weights")
        files.fetch_weights()
        progress("loading the weights")
        if config.target.is_encoder:
            roles["engine"] = EncoderTemplate(config).run
        else:
            roles["engine"] = EngineTemplate(config, facts.vocabulary, guard.codec.tokenizer).run
    card = ModelCard(
        vocabulary=facts.vocabulary,
        limits=config.limits,
        accepts_images=config.takes_images,
        start_allowance_s=_start_allowance_s(config) + (0 if forks(order.settings) else _SPAWN_ALLOWANCE_S),
        commit=files.commit("model"),
        warnings=_warnings(conflicts, guard),
        draft_commit=files.commit("draft"),
        files=tuple(files.served),
        embedding_size=facts.embedding.default_size if facts.embedding else None,
    )
    return card, roles


def load_for_vllm(
    order: Prepare, progress: Callable[[str], None], *, fetches_weights: bool = True
) -> tuple[ModelCard, Roles]:
    """Only the guards. The card names the launcher that loads vLLM."""
    python = find_vllm_python(order.settings) if "engine" in order.roles else None
    files = ModelFiles(order)
    settings = files.settings
    facts = ModelFacts.with_processor(settings, files.folder)
    # vLLM judges --max-model-len itself, since --hf-overrides can lengthen the context.
    conflicts = [*template_conflicts(facts), *speculation_conflicts(facts)]
    _refuse_fatal(conflicts)
    # These stand in until the first engine has told its own.
    limits = Limits(presume_device(settings.device), *[_NO_LIMIT] * 3)
    guard = load_guard(facts, limits)
    delegate = None
    if python and fetches_weights:
        progress("fetching the weights")
        files.fetch_weights()
    if python:
        paths = {name: getattr(settings, name) for name in ("speculative_model", "lora_modules")}
        tokenizer_json = guard.codec.tokenizer.to_str()
        delegate = Delegate(python, _VLLM_LAUNCHER, paths | {"model": str(files.folder)}, tokenizer_json)
    card = ModelCard(
        vocabulary=facts.vocabulary,
        limits=limits,
        accepts_images=facts.image_planner is not None,
        start_allowance_s=_VLLM_ALLOWANCE_S + sum(file.stamp.size for file in files.served) / 50e6,
        commit=files.commit("model"),
        warnings=_warnings(conflicts, guard),
        draft_commit=files.commit("draft"),
        files=tuple(files.served),
        delegate=delegate,
        embedding_size=facts.embedding.default_size if facts.embedding else None,
    )
    return card, {"guard": partial(run_worker, guard, APIS)}


def _warnings(conflicts: list[Conflict], guard: Guard) -> tuple[str, ...]:
    falls_back = guard.chat.renderer is not None and not guard.structure.knows_call_format
    return (*(conflict.message for conflict in conflicts), *[_UNKNOWN_FORMAT] * falls_back)


def _refuse_fatal(conflicts: list[Conflict]) -> None:
    if errors := [conflict.message for conflict in conflicts if conflict.is_fatal]:
        raise StartupError(" ".join(errors))


def facts_for(config: EngineConfig) -> ModelFacts:
    """The model's facts, with the native engine's way of cutting up images."""
    return ModelFacts(config.settings, config.target.folder, config.target.vision)


def _start_allowance_s(config: EngineConfig) -> float:
    """Generous: on CUDA, a start is a new context, a copy of the weights from disk, and graph capture."""
    target = config.target
    num_bytes = (
        target.trace.counts.matrices if target.trace else target.shape.num_weights
    ) * config.dtype.itemsize
    return 10 + num_bytes / 200e6 if config.limits.device == "cpu" else 300 + num_bytes / 50e6
