"""Settings that do not suit the model, the machine or each other, each with the change that fixes it."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch

from ...contract.errors import shown
from ...contract.resources import usable_memory_bytes
from ...contract.settings import AUTO
from ...engine.families import name_of
from ...engine.families.base import FAMILIES
from ...engine.planning.config import EngineConfig, ModelConfig
from ...engine.planning.footprint import Footprint
from ...guards.model_facts import ModelFacts, load_tokenizer
from ...guards.text.template import RESERVED_VARIABLES
from .cures import can_start, find_cure, tensor_parallel_sizes


class Conflict(NamedTuple):
    message: str
    is_fatal: bool = True  # otherwise the server starts, but is slow or refuses some requests


def find_conflicts(facts: ModelFacts, config: EngineConfig) -> list[Conflict]:
    checks = [
        _embedding,
        _general_backbone,
        _recurrent_state,
        _ranks,
        _draft,
        _precision,
        _invariance,
        _step_budget,
        _image_context,
    ]
    if config.gpus is not None:
        checks += [_cards, _memory, _kept_copy]
    return model_conflicts(facts) + [conflict for check in checks for conflict in check(config)]


def model_conflicts(facts: ModelFacts) -> list[Conflict]:
    """Those that hold whichever engine runs the model."""
    return [*_context(facts), *template_conflicts(facts), *speculation_conflicts(facts), *_kept_pages(facts)]


def divides_heads(config: EngineConfig) -> bool:
    return config.settings.tensor_parallel_size in tensor_parallel_sizes(config)


def size_text(num_bytes: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if abs(num_bytes) >= size:
            return f"{num_bytes / size:.2f} {unit}"
    return f"{num_bytes / 2**10:.2f} KiB"


def _context(facts: ModelFacts) -> Iterator[Conflict]:
    asked, trained = facts.settings.max_model_len, facts.context_length
    if asked and trained and asked > trained:
        yield Conflict(
            f"--max-model-len {asked} is beyond the model's {trained} positions; pass at most {trained}."
        )


def speculation_conflicts(facts: ModelFacts) -> Iterator[Conflict]:
    if facts.embedding and facts.settings.speculative_model:
        yield Conflict("An embedding model generates no tokens to guess; drop --speculative-model.")


def _kept_pages(facts: ModelFacts) -> Iterator[Conflict]:
    settings, size = facts.settings, facts.settings.kept_pages_memory_bytes
    if size and settings.keep_pages is False:
        yield Conflict("--kept-pages-memory-bytes sizes what --no-keep-pages turns off; drop one of them.")
    elif (size or settings.keep_pages) and not settings.keeps_pages:
        flag = "--kept-pages-memory-bytes" if size else "--keep-pages"
        yield Conflict(f"Only the native engine under Linux keeps its pages through a fault; drop {flag}.")


def template_conflicts(facts: ModelFacts) -> Iterator[Conflict]:
    for name in facts.settings.default_chat_template_kwargs:
        subject = f"--default-chat-template-kwargs sets {shown(name)}"
        if name in RESERVED_VARIABLES:
            yield Conflict(f"{subject}, which each request gives for itself; remove it.")
        elif not re.search(rf"\b{re.escape(name)}\b", facts.template_source or ""):
            yield Conflict(
                f"{subject}, which the chat template never reads; check its spelling.", is_fatal=False
            )


def _embedding(config: EngineConfig) -> Iterator[Conflict]:
    if config.target.is_encoder and config.settings.tensor_parallel_size > 1:
        yield Conflict("An encoder is not split among devices; pass --data-parallel-size instead.")


def _general_backbone(config: EngineConfig) -> Iterator[Conflict]:
    settings, target = config.settings, config.target
    if target.embedding and not target.is_encoder and settings.model_impl == "transformers":
        yield Conflict("The general backbone serves no embeddings; drop --model-impl.")
    if not target.trace:
        return
    subject = f"{name_of(target.family.config)} runs on the general backbone"
    if settings.tensor_parallel_size > 1:
        yield Conflict(
            f"{subject}, which has no --tensor-parallel-size; "
            "pass --data-parallel-size, or use --engine vllm."
        )
    if settings.batch_invariant and config.device == "cuda":
        yield Conflict(f"{subject}, which has no --batch-invariant; leave it out, or use --engine vllm.")
    threshold, asked = target.longrope_threshold, settings.max_model_len
    if threshold and threshold < (
        asked if asked and asked != AUTO else target.text_config.max_position_embeddings
    ):
        yield Conflict(
            f"Past {threshold} tokens, longrope scaling changes keys that are in the cache already, "
            f"so that is the longest context; pass --max-model-len {threshold}, or use --engine vllm.",
            is_fatal=asked not in (None, AUTO),
        )
    if getattr(target.family.config, "vision_config", None) and not target.vision and settings.max_images:
        has_family = target.family.config.model_type in FAMILIES
        cure = "copy preprocessor_config.json from the original model" if has_family else "use --engine vllm"
        yield Conflict(
            f"{subject} as a text model, so images will be refused; pass --language-model-only, or {cure}.",
            is_fatal=False,
        )


def _recurrent_state(config: EngineConfig) -> Iterator[Conflict]:
    settings = config.settings
    for model in (config.target, config.draft):
        if not (model and model.trace and model.trace.state_size):
            continue
        subject = f"{name_of(model.family.config)} has recurrent layers"
        if settings.speculative_model:
            yield Conflict(
                f"{subject}, whose state cannot take back a rejected draft; drop --speculative-model."
            )
        if not settings.enable_chunked_prefill and model is config.target:
            yield Conflict(
                f"{subject}, whose state is saved only between chunks, so no prompt will be found in the "
                "prefix cache and a restart may compute it again; drop --no-enable-chunked-prefill.",
                is_fatal=False,
            )


def _ranks(config: EngineConfig) -> Iterator[Conflict]:
    if not divides_heads(config) and not config.target.trace:
        yield Conflict(
            f"--tensor-parallel-size {config.settings.tensor_parallel_size} does not divide the model's "
            f"{config.target.shape.num_heads} attention heads; "
            f"choose from {', '.join(map(str, tensor_parallel_sizes(config)))}."
        )


def _draft(config: EngineConfig) -> Iterator[Conflict]:
    def ordinary_tokens(model: ModelConfig) -> dict[str, int]:
        # Related models may differ in special tokens, which at worst makes the draft guess wrong.
        tokenizer = load_tokenizer(model.folder, config.settings)
        markers = tokenizer.get_added_vocab()
        return {token: token_id for token, token_id in tokenizer.get_vocab().items() if token not in markers}

    if config.draft and ordinary_tokens(config.draft) != ordinary_tokens(config.target):
        yield Conflict(
            f"The draft {config.settings.draft_model} has another vocabulary than the model; "
            "choose a draft with the same tokenizer, or pass --speculative-model '[ngram]'."
        )


def _precision(config: EngineConfig) -> Iterator[Conflict]:
    match config.device, config.dtype:
        case "cpu", torch.float16:
            message = "float16 is slow on most CPUs, and some models overflow in it; pass --dtype auto."
            yield Conflict(message, is_fatal=False)
        case "cuda", torch.float32:
            message = "float32 rules out the paged attention kernels and CUDA graphs; pass --dtype auto."
            yield Conflict(message, is_fatal=False)
        case "cuda", torch.bfloat16 if config.gpus and not config.gpus.has_bfloat16:
            yield Conflict("bfloat16 needs an Ampere GPU or a newer one; pass --dtype float16.")


def _invariance(config: EngineConfig) -> Iterator[Conflict]:
    if not config.settings.batch_invariant:
        return
    if config.target.is_encoder:
        yield Conflict("--batch-invariant has no attention kernel for encoders; leave it out for this model.")
    elif config.device == "cpu":
        if config.target.trace and config.target.trace.audit.varying:
            yield Conflict(
                f"--batch-invariant cannot hold for {name_of(config.target.family.config)}, which calls "
                f"torch's {', '.join(sorted(config.target.trace.audit.varying))}; leave the flag out."
            )
    elif config.dtype == torch.float32:
        yield Conflict("--batch-invariant has kernels only for half precision; pass --dtype auto.")
    elif config.settings.tensor_parallel_size > 2:
        yield Conflict(
            "--batch-invariant cannot fix the order in which NCCL adds more than two ranks' results; "
            "pass --tensor-parallel-size 2 or less."
        )
    elif config.gpus is not None and not find_spec("triton"):
        yield Conflict("--batch-invariant needs Triton; install the version that torch asks for.")


def _step_budget(config: EngineConfig) -> Iterator[Conflict]:
    budget, length = config.limits.max_num_batched_tokens, config.limits.max_model_len
    if (needed := config.max_bidirectional_tokens) > budget:
        yield Conflict(
            f"An image has up to {needed} tokens that attend to each other and need one step, which holds "
            f"{budget}, so such images will be refused; pass --max-num-batched-tokens {needed}.",
            is_fatal=False,
        )
    if config.settings.enable_chunked_prefill or budget >= length:
        return
    refused = "longer prompts will be refused"
    if config.takes_images and (cost := config.target.costliest_image.num_tokens) > budget:
        refused = f"large images, which cost up to {cost} tokens, will be refused"
    yield Conflict(
        f"Without chunked prefill a prompt must fit one step of {budget} tokens, so {refused}; "
        f"pass --enable-chunked-prefill or --max-num-batched-tokens {length}.",
        is_fatal=False,
    )


def _image_context(config: EngineConfig) -> Iterator[Conflict]:
    length = config.limits.max_model_len
    if config.takes_images and (cost := config.target.costliest_image.num_tokens) >= length:
        cure = 'send them with "detail": "low"'
        if cost < config.target.context_length:
            cure += f", or raise --max-model-len above {cost}"
        yield Conflict(
            f"The context holds {length} tokens, so large images, which cost up to {cost}, will be refused; "
            f"{cure}.",
            is_fatal=False,
        )


def _cards(config: EngineConfig) -> Iterator[Conflict]:
    assert config.gpus is not None
    needed, present = config.num_local_ranks, len(config.gpus.memory_bytes)
    if config.device == "cuda" and needed > present:
        yield Conflict(
            f"--tensor-parallel-size and --data-parallel-size need {needed} GPUs, and this machine shows "
            f"{present}; lower them until their product is at most {present}, or check CUDA_VISIBLE_DEVICES."
        )


def _kept_copy(config: EngineConfig) -> Iterator[Conflict]:
    if not config.settings.kept_pages_memory_bytes or config.device == "cpu" or not divides_heads(config):
        return  # on a CPU the copy counts against the headroom
    needed, present = Footprint.of(config).kept_copy_bytes * config.num_local_ranks, usable_memory_bytes()
    if needed > present:
        yield Conflict(
            f"The kept pages would take {size_text(needed)} of the host's {size_text(present)}; "
            "lower --kept-pages-memory-bytes, which is for each rank."
        )


def _memory(config: EngineConfig) -> Iterator[Conflict]:
    if not divides_heads(config):
        return
    footprint, length = Footprint.of(config), config.limits.max_model_len
    memory = f"{size_text(footprint.memory_bytes)} {'machine' if config.device == 'cpu' else 'card'}"
    if (lacking := -min(footprint.headroom_bytes)) > 0:
        problem = f"With its cache, the model needs {size_text(lacking)} more than the {memory} has"
    elif not can_start(footprint):
        is_given = config.settings.kv_cache_memory_bytes is not None
        problem = f"{'--kv-cache-memory-bytes' if is_given else f'The {memory}'} leaves no room for a cache"
    elif (num_tokens := footprint.capacity.num_tokens) < length and config.settings.max_model_len != AUTO:
        problem = (
            f"The cache holds {num_tokens} tokens of the {length} that a request may have, "
            "so longer ones will be refused"
        )
    else:
        return
    flags = find_cure(config)
    cure = f"it fits with `{flags}`" if flags else "use more memory or a smaller model"
    yield Conflict(f"{problem}; {cure}.", is_fatal=not can_start(footprint))
