"""`selfright check`: what a model needs and whether the flags fit. It reads no weights and needs no GPU."""

import argparse
import os
from collections.abc import Iterator

# These are read when their libraries are imported, below.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from rich import box
from rich.console import Console
from rich.table import Table

from ..contract.errors import StartupError, shown
from ..contract.model import Capacity
from ..contract.settings import Settings
from ..engine.device.probe import Gpus
from ..engine.planning.config import EngineConfig
from ..engine.planning.files import commit_of, fetch_weights
from ..engine.planning.footprint import Footprint
from ..engine.planning.sizing import bytes_per_slot
from ..guards.loading import load_guard
from ..guards.model_facts import ModelFacts
from .launcher.conflicts import Conflict, divides_heads, find_conflicts, size_text
from .launcher.loading import facts_for
from .launcher.vllm_check import check_with_vllm
from .server.logs import configure_logs
from .settings.sources import read_settings
from .settings.values import read_size

_CARDS_A_REPLICA = 8  # as many as one machine usually has
_ROWS = {
    "layers": "Weights: layers",
    "embeddings": "Weights: embeddings and head",
    "tower": "Weights: vision tower",
    "draft": "Weights: draft model",
    "cache": "Cache: tokens",
    "image_cache": "Cache: images",
    "working": "Working memory (estimate)",
}


def run(namespace: argparse.Namespace) -> int:
    settings, notices = read_settings(vars(namespace), os.environ)
    console = Console(markup=False, highlight=False, emoji=False)
    check = _check_vllm if settings.engine == "vllm" else _check_native
    return _report(console, notices, check(console, settings, namespace.gpu_memory))


def _check_vllm(console: Console, settings: Settings, gpu_memory: str | None) -> list[Conflict]:
    if gpu_memory:
        raise StartupError("vLLM measures its memory only when it starts; drop --gpu-memory.")
    configure_logs()
    card = check_with_vllm(settings)
    inputs = "text and images" if card.accepts_images else "text"
    console.print(f"{settings.model}: {inputs} on vLLM, which sizes its cache at its start", soft_wrap=True)
    return [Conflict(warning, is_fatal=False) for warning in card.warnings]


def _check_native(console: Console, settings: Settings, gpu_memory: str | None) -> list[Conflict]:
    config = EngineConfig.read(settings, _described_cards(gpu_memory, settings))
    facts = facts_for(config)
    conflicts = find_conflicts(facts, config) + _problems_with_files(facts, config)

    dtype = str(config.dtype).removeprefix("torch.")
    model_type = config.target.family.config.model_type
    backbone = ", by the general backbone" if config.target.trace else ""
    console.print(f"{settings.model}: {model_type} on {config.device} in {dtype}{backbone}", soft_wrap=True)
    if divides_heads(config):
        footprint = Footprint.of(config)
        console.print(_memory_table(config, footprint))
        console.print("\n".join(_what_fits(config, footprint)), end="\n\n", soft_wrap=True)
    return conflicts


def _report(console: Console, notices: list[str], conflicts: list[Conflict]) -> int:
    for notice in notices:
        console.print(f"Note: {notice}", soft_wrap=True)
    for message, is_fatal in conflicts:
        label, colour = ("Error", "red") if is_fatal else ("Warning", "yellow")
        console.print(f"{label}: {message}", style=colour, soft_wrap=True)
    is_refused = any(conflict.is_fatal for conflict in conflicts)
    console.print(
        "selfright serve would not start." if is_refused else "selfright serve accepts these flags.",
        style="bold",
    )
    return int(is_refused)


def _described_cards(text: str | None, settings: Settings) -> Gpus | None:
    if text is None:
        return None
    size = read_size(text)
    if not isinstance(size, int) or size < 1:
        raise StartupError(f"--gpu-memory is {shown(text)}; give a size with its unit, such as 40GiB.")
    if settings.device == "cpu":
        raise StartupError(
            "--gpu-memory describes a card, which --device cpu would not use; drop one of them."
        )
    return Gpus([size] * max(_CARDS_A_REPLICA, settings.tensor_parallel_size) * settings.data_parallel_size)


def _problems_with_files(facts: ModelFacts, config: EngineConfig) -> list[Conflict]:
    problems = []
    try:
        load_guard(facts, config.limits)
    except StartupError as error:
        problems.append(Conflict(str(error)))
    model, folder = config.settings.model, config.target.folder
    if commit_of(model, folder) is None:  # a local folder, so this only checks that the weights are there
        try:
            fetch_weights(model, folder, None)
        except StartupError as error:
            # People plan with the configuration files before they download the rest.
            problems.append(Conflict(str(error), is_fatal=False))
    return problems


def _memory_table(config: EngineConfig, footprint: Footprint) -> Table:
    unit = "rank" if config.device == "cpu" else "card"
    last = config.settings.tensor_parallel_size - 1
    table = Table("Memory", box=box.SIMPLE_HEAD)
    titles = [f"{unit} 0", f"{unit} 1" if last == 1 else f"{unit}s 1 to {last}, each"]
    for title in titles[: len(footprint.ranks)]:
        table.add_column(title, justify="right")
    for field, label in _ROWS.items():
        sizes = [getattr(rank, field) for rank in footprint.ranks]
        if any(sizes):
            table.add_row(label, *(size_text(size) if size else "-" for size in sizes))
    whole = "the machine's " if config.device == "cpu" else ""
    table.add_row(
        f"Headroom, of {whole}{size_text(footprint.memory_bytes)}",
        *map(size_text, footprint.headroom_bytes),
        style="bold",
    )
    return table


def _kept_pages(config: EngineConfig, footprint: Footprint) -> str:
    if not config.settings.keeps_pages:
        return "No pages are kept, so a fault empties the cache."
    if not footprint.kept_copy_bytes:
        return "The cache is kept through a fault, and that takes no more memory."
    leader = footprint.ranks[0]
    share = footprint.kept_copy_bytes / (leader.cache + leader.image_cache)
    return (
        f"Kept pages take up to {size_text(footprint.kept_copy_bytes)} of the host's memory for each rank, "
        f"which holds {share:.0%} of the cache through a fault."
    )


def _layout_costs(capacity: Capacity, slot_bytes: int) -> Iterator[str]:
    windows, state_pages = capacity.layout.windows, capacity.layout.state_pages
    if longest := max(window or 0 for window in windows):
        cost = size_text(slot_bytes * windows.count(None)) if None in windows else "nothing"
        yield f"Past the sliding window of {longest} tokens, a request's tokens cost {cost} each."
    if state_pages:
        cost = size_text(2 * state_pages * capacity.page_size * slot_bytes)
        yield f"Each running request also takes {cost} of the cache for its recurrent state."


def _what_fits(config: EngineConfig, footprint: Footprint) -> list[str]:
    capacity = footprint.capacity
    # An empty cache would leave an automatic length of 0.
    length = (
        config.settings.limits_within(config.limits, capacity).max_model_len or config.limits.max_model_len
    )
    slot_bytes, image_row_bytes = bytes_per_slot(config)
    token_bytes = slot_bytes * len(capacity.layout.windows)
    lines = [
        f"The cache holds {capacity.num_tokens} tokens, at {size_text(token_bytes)} each.",
        *_layout_costs(capacity, slot_bytes),
        f"Requests of the full {length} tokens that fit at once: "
        f"{capacity.num_pages // capacity.pages_held(length)}.",
        _kept_pages(config, footprint),
    ]
    if embedding := config.target.embedding:
        vectors = (
            f"It embeds inputs of up to {length} tokens as vectors of {embedding.default_size} numbers: "
            f"{embedding.describe()}."
        )
        return [vectors] if config.target.is_encoder else [vectors, *lines]
    if not config.takes_images:
        return lines
    (width, height), num_tokens, _ = config.target.costliest_image
    cost = f"The costliest image, {width}x{height}, takes {num_tokens} token{'s' * (num_tokens > 1)}"
    if not image_row_bytes:
        return [*lines, f"{cost}, or {size_text(num_tokens * token_bytes)} of the cache."]
    num_pages = capacity.cross_pages_for(1)
    return [
        *lines,
        f"{cost} and {size_text(num_pages * capacity.page_size * image_row_bytes)} of the image cache, "
        f"which has room for {capacity.num_cross_pages // num_pages}.",
    ]
