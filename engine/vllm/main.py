"""Starts a vLLM engine. The launcher makes one `VllmTemplate`, and each rank is a fork that runs it."""

import logging
import os
import socket
import traceback
import warnings
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import vllm
from tokenizers import Tokenizer
from vllm import envs
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_cls
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import parse_id_list
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine.core import EngineCore

from ...contract.embedding import read_embedding_config
from ...contract.faults import Fault, FaultKind
from ...contract.frames import Channel
from ...contract.messages import Baseline, CannotStart, Fired, Ready, Start, ToEngine
from ...contract.model import Capacity, Feature, Limits, ModelCard
from ...contract.settings import Settings
from ..checks.canary import Canary, CanaryError, EmbeddingCanary
from ..checks.injection import Injector
from ..device.diagnosis import diagnose
from ..device.probe import claim
from ..device.ranks import RankError
from ..embedding.pooler import EmbeddingHead
from ..loop import EngineLoop
from ..sampling.grammar import GrammarRuntime
from ..takeover import Takeover
from .config import build_config, in_its_own_words
from .executor import LeaderExecutor, follow
from .fork_safety import leaves_cuda_alone
from .images import ImageIntake, ImageProcessor
from .pooling import PoolingRunner
from .runner import VllmRunner
from .scheduler import HoldingScheduler, VllmScheduler


class VllmTemplate:
    def __init__(self, settings: Settings, card: ModelCard, tokenizer: Tokenizer) -> None:
        """Do all that a fork can inherit."""
        self._settings = settings
        self._vocabulary = card.vocabulary
        self._config = build_config(settings, embeds=card.embedding_size is not None)
        self._config.scheduler_config.scheduler_cls = HoldingScheduler
        # vLLM warns of that class, which is nothing that the operator chose.
        logging.getLogger("vllm.config.scheduler").addFilter(
            lambda record: "custom scheduler" not in record.msg
        )
        self._head = (
            _read_head(settings, self._config.model_config.hf_config) if card.embedding_size else None
        )
        self._grammars = None if self._head else GrammarRuntime(card.vocabulary, tokenizer)
        self._weight_bytes = sum(file.stamp.size for file in card.files if file.is_weights)
        self._is_first_start = False
        for work in (self._import_worker, self._import_model):
            if current_platform.is_cpu() or leaves_cuda_alone(work):
                work()

    def run(self, sock: socket.socket) -> None:
        channel = Channel(sock, ToEngine)
        try:
            self._serve(channel, channel.receive())
        except (EOFError, ConnectionError):
            pass  # the supervisor, or another rank, has gone
        except CanaryError as error:
            channel.send(Fault(FaultKind.CANARY, str(error)))
        except Exception as error:
            cause = error.__cause__ if isinstance(error, RankError) else error
            assert isinstance(cause, Exception)
            if self._is_first_start:
                logging.getLogger("vllm").debug("The start failed.", exc_info=True)
                channel.send(CannotStart(in_its_own_words(cause)))
            else:
                traceback.print_exc()
                channel.send(diagnose(cause, torch.device(current_platform.device_type)))

    @cached_property
    def _image_processor(self) -> ImageProcessor | None:
        takes_images = self._config.model_config.supports_multimodal_inputs
        return ImageProcessor(self._config) if takes_images else None

    def _import_worker(self) -> None:
        resolve_obj_by_qualname(self._config.parallel_config.worker_cls)
        import_module("vllm.model_executor.layers.quantization.online.base")  # every load of weights does
        # This searches every imported module, so it is done here once and not in each fork.
        with warnings.catch_warnings(action="ignore"):  # of the deprecated names that it looks at
            current_platform.register_triton_kernel_overrides()
        current_platform.register_triton_kernel_overrides = lambda: None

    def _import_model(self) -> None:
        get_model_cls(self._config.model_config)
        self._image_processor  # noqa: B018

    def _serve(self, channel: Channel, start: Start) -> None:
        settings, config, baseline = self._settings, self._config, start.baseline
        self._is_first_start = baseline is None
        takeover = Takeover(channel, start)
        if current_platform.is_cpu():
            _take_cores(settings, start.slot)
        else:
            takeover.wait_before_using_gpu()
        if baseline:
            config.cache_config.num_gpu_blocks_override = baseline.num_cache_blocks
            # Profiling encodes the largest images, to size the cache. A GPU still needs that, to compile
            # the encoder's kernels before any step has a deadline.
            if current_platform.is_cpu() and (images := config.model_config.multimodal_config):
                images.skip_mm_profiling = True
        if start.rank > 0:
            follow(config, start, self._note_started)
        core = EngineCore(config, lambda _: LeaderExecutor(config, start), log_stats=False)
        adapters = {
            name: LoRARequest(name, number, path)
            for number, (name, path) in enumerate(settings.lora_modules.items(), 1)
        }
        for adapter in adapters.values():
            core.add_lora(adapter)

        intake, head = ImageIntake(self._grammars, self._image_processor), self._head
        scheduler = VllmScheduler(
            core, adapters, intake.features_of, bool(head and head.config.needs_every_token)
        )
        can_inject = settings.enable_fault_injection
        injector = Injector(lambda injection: channel.send(Fired(injection))) if can_inject else None
        parts = core.model_executor, self._vocabulary, injector
        runner = PoolingRunner(*parts, head) if head else VllmRunner(*parts)
        expected = baseline.canary_logprobs if baseline else None
        canary = (EmbeddingCanary if head else Canary)(runner, scheduler.stand_in, expected)
        with torch.inference_mode():
            canary.check()
            assert canary.expected is not None
            takeover.wait()
            channel.send(_describe(core, self._weight_bytes, canary.expected))
            self._note_started()
            EngineLoop(channel, intake, scheduler, runner, canary, injector).run()

    def _note_started(self) -> None:
        self._is_first_start = False


def _read_head(settings: Settings, hf_config: Any) -> EmbeddingHead:
    folder = Path(settings.model)
    config = read_embedding_config(folder, hf_config, msgspec.structs.replace(settings, runner="pooling"))
    assert config is not None
    return EmbeddingHead.read(folder, config)


def _take_cores(settings: Settings, slot: int) -> None:
    """vLLM's own executor would bind its workers so, where the operator lists their cores."""
    lists = envs.VLLM_CPU_OMP_THREADS_BIND.split("|")
    claim("cpu", slot, settings.num_ranks * settings.data_parallel_size)
    if lists not in (["auto"], ["nobind"]):
        cores = parse_id_list(lists[slot % len(lists)])
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))


def _describe(core: EngineCore, weight_bytes: int, canary_logprobs: list[float]) -> Ready:
    config, worker = core.vllm_config, core.model_executor.worker
    cache, groups = config.cache_config, core.scheduler.kv_cache_config.kv_cache_groups
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    block_bytes = max((len(g.layer_names) * g.kv_cache_spec.page_size_bytes for g in groups), default=0)
    baseline = Baseline(_capacity(core), canary_logprobs, num_cache_blocks=cache.num_gpu_blocks)
    return Ready(
        baseline,
        weight_bytes,
        cache.num_gpu_blocks * block_bytes,
        f"{worker.device}, {dtype}, vLLM {vllm.__version__}",
    )


def _capacity(core: EngineCore) -> Capacity:
    config = core.vllm_config
    model, scheduler, cache = config.model_config, config.scheduler_config, config.cache_config
    device: Literal["cpu", "cuda"] = "cpu" if current_platform.is_cpu() else "cuda"
    limits = Limits(device, model.max_model_len, scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
    unsupported: dict[Feature, str] = {"image_embeds": "vLLM is given images as pixels"}
    if not model.supports_multimodal_inputs:
        unsupported["images"] = "vLLM runs this model as a text model"
    if cache.kv_sharing_fast_prefill:
        unsupported["prompt_logprobs"] = "--kv-sharing-fast-prefill skips the layers that they need"
    # vLLM starts only if a request of full length fits, whatever its layers keep.
    num_tokens = max(cache.kv_cache_size_tokens or 0, model.max_model_len)
    return Capacity(
        cache.block_size,
        -(-num_tokens // cache.block_size),
        limits=limits,
        max_image_tokens=core.scheduler.max_num_encoder_input_tokens or None,
        unsupported=tuple(unsupported.items()),
    )
