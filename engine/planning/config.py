"""All that can be known about a server before any weight is read."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from transformers import AutoConfig

from ...contract.embedding import EmbeddingConfig, read_embedding_config
from ...contract.errors import StartupError
from ...contract.model import Limits, context_length_of
from ...contract.settings import AUTO, Settings
from ..device.diagnosis import first_line
from ..device.probe import Device, Gpus, choose_device, find_gpus, presume_device
from ..families import family_for, family_for_embedding, fits_fused_decoder, name_of
from ..families.base import Family, VisionFamily
from ..kernels.choice import choose_page_size, has_bfloat16_products
from .files import find_config_files
from .module_copy import decoder_of
from .shape import DecoderShape
from .tracing import Trace, UnsupportedModelError, trace_model

_DTYPES = {
    "float": torch.float32,
    "float32": torch.float32,
    "half": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


class ImageCost(NamedTuple):
    size: tuple[int, int]
    num_tokens: int
    encoder_shape: tuple[int, int]  # of its largest unit


class ParameterCounts(NamedTuple):
    """How many weights there are outside the decoder's layers."""

    embeddings: int
    head: int
    is_tied: bool
    tower_matrices: int
    tower_rest: int


@dataclass(frozen=True)
class ModelConfig:
    """One model, as its configuration files describe it."""

    folder: Path
    family: Family
    embedding: EmbeddingConfig | None = None  # None for a model that generates text
    trace: Trace | None = None  # None unless the general backbone runs it

    @classmethod
    def read(
        cls, model: str, revision: str | None, settings: Settings, *, is_draft: bool = False
    ) -> "ModelConfig":
        folder = find_config_files(model, revision, settings.download_dir, settings.hf_token)
        try:
            # Some checkpoints ask for tuples, but we read a model's outputs by name.
            config = AutoConfig.from_pretrained(
                folder, trust_remote_code=settings.trust_remote_code, return_dict=True
            )
        except Exception as error:  # transformers and its validators raise many types
            raise StartupError(
                f"{model}'s config.json cannot be used ({first_line(error)}); "
                "choose a model from docs/models.md, or use --engine vllm."
            ) from error
        if getattr(config, "quantization_config", None):
            raise StartupError(
                f"{model} is quantised, which the native engine cannot run; use --engine vllm."
            )
        if not is_draft and (embedding := read_embedding_config(folder, config, settings)):
            return cls(folder, family_for_embedding(folder, config, embedding), embedding)
        family = family_for(folder, config, {} if is_draft else settings.mm_processor_kwargs)
        if settings.model_impl != "transformers" and fits_fused_decoder(family):
            return cls(folder, family)
        try:
            return cls(folder, family, trace=trace_model(_skeleton_of(family)))
        except UnsupportedModelError as error:
            cure = "drop --model-impl" if fits_fused_decoder(family) else "use --engine vllm"
            raise StartupError(
                f"{name_of(config)} {error}, so the general backbone cannot run it; {cure}."
            ) from error

    @property
    def text_config(self) -> Any:
        return self.family.config.get_text_config()

    @property
    def vision(self) -> VisionFamily | None:
        return self.family if isinstance(self.family, VisionFamily) else None

    @property
    def is_encoder(self) -> bool:
        return self.embedding is not None and not self.embedding.is_causal

    @cached_property
    def shape(self) -> DecoderShape:
        return self.trace.shape if self.trace else DecoderShape.of(self.text_config)

    @cached_property
    def skeleton(self) -> Any:
        return _skeleton_of(self.family)

    @cached_property
    def counts(self) -> ParameterCounts:
        skeleton = self.skeleton
        table = skeleton.get_input_embeddings().weight
        if self.embedding:
            return ParameterCounts(table.numel(), 0, False, 0, 0)
        head = skeleton.get_output_embeddings().weight
        tower = set(self.vision.tower(skeleton).modules()) if self.vision else set()
        tower -= set(decoder_of(skeleton).modules())
        matrices = sum(module.weight.numel() for module in tower if type(module) is torch.nn.Linear)
        whole = sum(weight.numel() for module in tower for weight in module.parameters(recurse=False))
        return ParameterCounts(table.numel(), head.numel(), head is table, matrices, whole - matrices)

    @cached_property
    def costliest_image(self) -> ImageCost:
        assert self.vision is not None
        layout = self.vision.costliest_layout()
        encoder_shape = max(map(self.vision.encoder_shape, layout.units), key=math.prod)
        return ImageCost(self.vision.costliest_image_size(), sum(layout.lengths), encoder_shape)

    @property
    def stored_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.family.config.dtype or self.text_config.dtype or torch.float32
        return dtype

    @property
    def context_length(self) -> int:
        length = context_length_of(self.text_config)
        assert length is not None
        return min(length, self.longrope_threshold or length)

    @property
    def longrope_threshold(self) -> int | None:
        """Past this length LongRoPE changes the angles of all tokens, whose keys are in the cache by then."""
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        ropes = [each for each in (rope, *rope.values()) if isinstance(each, dict)]  # one for each layer type
        lengths = [
            each["original_max_position_embeddings"] for each in ropes if each.get("rope_type") == "longrope"
        ]
        return min(lengths, default=None)

    @property
    def default_length(self) -> int:
        """An embedding model may have been trained on fewer positions than it has."""
        trained = self.embedding.max_seq_length if self.embedding else None
        return min(self.context_length, trained or self.context_length)


def _skeleton_of(family: Family) -> Any:
    """transformers' model with shapes but no weights."""
    try:
        with torch.device("meta"):
            return family.auto_class.from_config(copy.deepcopy(family.config))
    except Exception as error:  # a missing package, or sizes that do not agree
        raise StartupError(
            f"transformers cannot build {name_of(family.config)} ({first_line(error)}); "
            "check its config.json, or use --engine vllm."
        ) from error


@dataclass(frozen=True)
class EngineConfig:
    """The flags, the models and the device, and the limits that follow from them."""

    settings: Settings
    target: ModelConfig
    draft: ModelConfig | None
    device: Device
    gpus: Gpus | None  # None if the engines run elsewhere, so that this machine says nothing about them

    @classmethod
    def read(cls, settings: Settings, gpus: Gpus | None = None, *, is_local: bool = True) -> "EngineConfig":
        """With `gpus`, plan for those cards instead of this machine's."""
        target = ModelConfig.read(settings.model, settings.revision, settings)
        draft = None
        if settings.draft_model:
            draft = ModelConfig.read(settings.draft_model, None, settings, is_draft=True)
        if not is_local:
            return cls(settings, target, draft, presume_device(settings.device), None)
        if settings.device == "cpu":
            return cls(settings, target, draft, "cpu", Gpus([]))
        gpus = gpus or find_gpus()
        return cls(settings, target, draft, choose_device(settings.device, gpus), gpus)

    def changed(self, **changes: Any) -> "EngineConfig":
        """The same models on the same machine, with other flags."""
        settings, target = msgspec.structs.replace(self.settings, **changes), self.target
        if "mm_processor_kwargs" in changes:
            family = family_for(target.folder, target.family.config, settings.mm_processor_kwargs)
            target = replace(target, family=family)
        return replace(self, settings=settings, target=target)

    @cached_property
    def limits(self) -> Limits:
        settings = self.settings
        max_model_len = settings.max_model_len
        if max_model_len is None or max_model_len == AUTO:
            max_model_len = self.target.default_length
        max_num_seqs, budget = (64, 512) if self.device == "cpu" else (256, 8192)
        if not settings.enable_chunked_prefill:
            budget = max(budget, max_model_len)
        budget = max(budget, self.max_bidirectional_tokens)
        return Limits(
            self.device,
            max_model_len,
            settings.max_num_seqs or max_num_seqs,
            settings.max_num_batched_tokens or budget,
        )

    @property
    def dtype(self) -> torch.dtype:
        if self.settings.dtype != "auto":
            return _DTYPES[self.settings.dtype]
        if self.device == "cpu":
            is_native = self.target.stored_dtype == torch.bfloat16 and has_bfloat16_products()
            return torch.bfloat16 if is_native else torch.float32
        lacks_bfloat16 = self.gpus is not None and not self.gpus.has_bfloat16
        return (
            torch.float16 if lacks_bfloat16 or self.target.stored_dtype == torch.float16 else torch.bfloat16
        )

    @property
    def takes_images(self) -> bool:
        return self.target.vision is not None and self.settings.max_images > 0

    @property
    def max_bidirectional_tokens(self) -> int:
        """The most tokens of an image that no step may split."""
        return self.target.vision.max_bidirectional_tokens if self.target.vision and self.takes_images else 0

    @property
    def num_local_ranks(self) -> int:
        """How many engine processes share this machine. Ray spreads replicas over its cluster."""
        settings = self.settings
        num_replicas = 1 if settings.distributed_executor_backend == "ray" else settings.data_parallel_size
        return settings.tensor_parallel_size * num_replicas

    @property
    def max_sampled_rows(self) -> int:
        """The most rows of logits in one step."""
        num_drafts = self.settings.num_speculative_tokens if self.settings.speculative_model else 0
        return min(self.limits.max_num_seqs * (1 + num_drafts), self.limits.max_num_batched_tokens)

    @cached_property
    def page_size(self) -> int:
        return choose_page_size(self.device, is_batch_invariant=self.settings.batch_invariant)

    @property
    def images_per_step(self) -> int:
        return 1 if self.device == "cpu" else 8

    @property
    def cross_slots_per_image(self) -> int:
        return self.target.vision.cross_slots_per_image if self.target.vision else 0
