"""Turns our settings and the operator's arguments into vLLM's configuration, through vLLM's own parser."""

import json
import re
import traceback
from typing import Any, NoReturn

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ...contract.errors import StartupError
from ...contract.resources import usable_memory_bytes
from ...contract.settings import NGRAM, Settings

_CPU_CACHE_CAP_BYTES = 2 * 2**30
_MAX_MESSAGE_CHARS = 800
_OUR_SAMPLER = "Selfright's sampler chooses the tokens"
# Arguments that vLLM would take, but that would do nothing or harm under our loop.
_REFUSED = {
    "async_scheduling": "a step's tokens are checked before the next step is scheduled",
    "scheduler_cls": "Selfright extends vLLM's own scheduler",
    "logits_processors": _OUR_SAMPLER,
    "pooler_config": "Selfright pools as the model's sentence-transformers files say",
    "kv_transfer_config": "each engine keeps its cache on its own device",
    "kv_offloading_size": "each engine keeps its cache on its own device",
    "ec_transfer_config": "each engine encodes its own images",
}


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: ([^\s=]+)", message):
            # Only its name, since its value may be a secret.
            raise StartupError(f"Neither Selfright nor vLLM has a flag {unknown[1]}; check its spelling.")
        raise ValueError(message)


def build_config(settings: Settings, *, embeds: bool) -> VllmConfig:
    """Reads no weights."""
    if settings.device not in ("auto", current_platform.device_type):
        raise StartupError(
            f"--device is {settings.device}, which this vLLM cannot use here; "
            "drop the flag, or give --engine-python another build."
        )
    if settings.batch_invariant and not current_platform.is_cuda():
        raise StartupError(
            "--batch-invariant needs vLLM's CUDA kernels, which are not in use; drop the flag."
        )
    parser = EngineArgs.add_cli_args(_Parser(allow_abbrev=False))
    arguments = EngineArgs.from_cli_args(parser.parse_args([*_arguments(settings), *settings.engine_args]))
    for name, reason in _REFUSED.items():
        if getattr(arguments, name):
            raise StartupError(f"--{name.replace('_', '-')} is not supported: {reason}. Drop the flag.")
    if arguments.mm_processor_cache_type == "shm":
        raise StartupError(
            "--mm-processor-cache-type shm is not supported: images are processed inside the engine. "
            "Drop the flag."
        )
    arguments.async_scheduling, arguments.runner = False, "pooling" if embeds else "generate"
    if settings.lora_modules and current_platform.is_cpu():
        _keep_last_lora_slot_empty(arguments, len(settings.lora_modules))
    # vLLM would read an evicted adapter again in the middle of a step, from files that may have changed.
    arguments.max_cpu_loras = arguments.max_cpu_loras or max(arguments.max_loras, len(settings.lora_modules))
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    _refuse_what_cannot_run(config, settings)
    _size_cache(config, settings)
    return config


def in_its_own_words(error: BaseException) -> str:
    """vLLM's message for an error, on one line."""
    if isinstance(error, ValidationError):
        text = " ".join(" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        text = text.removeprefix("Value error, ")
    else:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = str(error) or f"{type(error).__name__} at {place.filename}:{place.lineno}, `{place.line}`"
    return f"vLLM cannot start: {' '.join(text.split())[:_MAX_MESSAGE_CHARS]}"


def _arguments(settings: Settings) -> list[str]:
    """Where a setting is left at its default, vLLM's own default holds."""
    values: dict[str, Any] = {
        "model": settings.model,
        "model-impl": settings.model_impl,
        "dtype": settings.dtype,
        "max-model-len": settings.max_model_len,
        "max-num-seqs": settings.max_num_seqs,
        "max-num-batched-tokens": settings.max_num_batched_tokens,
        "gpu-memory-utilization": settings.gpu_memory_utilization,
        "kv-cache-memory-bytes": settings.kv_cache_memory_bytes,
        "tensor-parallel-size": settings.tensor_parallel_size,
        # vLLM sets memory aside for each kind of input, and only images are served.
        "limit-mm-per-prompt": json.dumps({"image": settings.max_images, "video": 0, "audio": 0}),
        "mm-processor-kwargs": json.dumps(settings.mm_processor_kwargs)
        if settings.mm_processor_kwargs
        else None,
        "speculative-config": _speculation(settings),
    }
    switches = {
        "trust-remote-code": settings.trust_remote_code,
        "enforce-eager": settings.enforce_eager,
        "language-model-only": settings.max_images == 0,
        "no-enable-chunked-prefill": not settings.enable_chunked_prefill,
        "no-enable-prefix-caching": not settings.enable_prefix_caching,
        "no-use-tqdm-on-load": True,
        "enable-lora": bool(settings.lora_modules),
    }
    arguments = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return arguments + [f"--{name}" for name, is_on in switches.items() if is_on]


def _speculation(settings: Settings) -> str | None:
    if settings.speculative_model is None:
        return None
    config: dict[str, Any] = {"num_speculative_tokens": settings.num_speculative_tokens}
    if settings.speculative_model == NGRAM:
        longest = settings.ngram_prompt_lookup_max
        shortest = min(settings.ngram_prompt_lookup_min, longest)
        config |= {"method": "ngram", "prompt_lookup_max": longest, "prompt_lookup_min": shortest}
    else:
        config |= {"method": "draft_model", "model": settings.speculative_model}
    return json.dumps(config)


def _refuse_what_cannot_run(config: VllmConfig, settings: Settings) -> None:
    if config.use_v2_model_runner:
        raise StartupError("These flags need vLLM's V2 model runner, and Selfright drives V1; drop them.")
    if config.model_config.is_encoder_decoder:
        raise StartupError("Encoder-decoder models are not served; choose a decoder-only model.")
    if config.parallel_config.world_size != settings.num_ranks or config.parallel_config.nnodes > 1:
        raise StartupError(
            "An engine's ranks are set by --tensor-parallel-size and --pipeline-parallel-size alone, and run "
            "on one machine; drop the other parallel flags."
        )
    if (speculation := config.speculative_config) and (
        speculation.use_ngram_gpu() or speculation.rejection_sample_method != "standard"
    ):
        raise StartupError(
            f"This --speculative-config is not supported: {_OUR_SAMPLER}, and keeps a draft only if it picks "
            "that token anyway. Use ngram in place of ngram_gpu, and drop rejection_sample_method."
        )


def _keep_last_lora_slot_empty(arguments: EngineArgs, num_adapters: int) -> None:
    """In a batch with adapters, vLLM's CPU kernels apply slot -1, the last, to the base model's requests."""
    arguments.max_loras = max(arguments.max_loras, num_adapters + 1)
    arguments.max_cpu_loras = max(arguments.max_cpu_loras or 0, arguments.max_loras)


def _size_cache(config: VllmConfig, settings: Settings) -> None:
    cache, model, parallel = config.cache_config, config.model_config, config.parallel_config
    if settings.fixed_cache_tokens:
        cache.num_gpu_blocks_override = 1 + -(-settings.fixed_cache_tokens // cache.block_size)
    is_given = (
        cache.kv_cache_memory_bytes or settings.gpu_memory_utilization != Settings().gpu_memory_utilization
    )
    if not current_platform.is_cpu() or is_given:
        return
    # On a CPU vLLM would take nine tenths of the machine, and refuse to start beside any other program.
    token_bytes = 2 * model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    token_bytes *= model.get_head_size() * model.dtype.itemsize
    # Twice a request's need, since a draft model and padding take their part.
    request_bytes = 2 * token_bytes * (model.max_model_len + 2 * cache.block_size)
    wanted = min(
        max(request_bytes, _CPU_CACHE_CAP_BYTES), request_bytes * config.scheduler_config.max_num_seqs
    )
    share = usable_memory_bytes() // 4 // (settings.num_ranks * settings.data_parallel_size)
    cache.kv_cache_memory_bytes = min(wanted or _CPU_CACHE_CAP_BYTES, share)
