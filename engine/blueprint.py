"""All that can be known about a server before any weight is read."""

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ..contract.errors import StartupError
from ..contract.model import Limits
from ..contract.settings import Settings
from .device import Gpus, choose_device, find_gpus, first_line
from .families import family_for
from .families.base import Family, VisionFamily
from .files import find_descriptions
from .linear import Placer, has_float16_products
from .shape import Shape

_DTYPES = {
    "float": torch.float32,
    "float32": torch.float32,
    "half": torch.float16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


@dataclass(frozen=True)
class Architecture:
    folder: Path
    family: Family

    @classmethod
    def read(
        cls, model: str, revision: str | None, settings: Settings, *, is_draft: bool = False
    ) -> "Architecture":
        folder = find_descriptions(model, revision, settings.download_dir)
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        except Exception as error:  # transformers and its validators raise many types
            raise StartupError(
                f"{model}'s config.json cannot be used ({first_line(error)}); "
                "choose a model from docs/models.md."
            ) from error
        if getattr(config, "quantization_config", None):
            raise StartupError(
                f"{model} is quantised, which Selfright cannot run; use the unquantised model."
            )
        return cls(folder, family_for(folder, config, {} if is_draft else settings.mm_processor_kwargs))

    @property
    def text_config(self) -> Any:
        return self.family.config.get_text_config()

    @property
    def vision(self) -> VisionFamily | None:
        return self.family if isinstance(self.family, VisionFamily) else None

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.text_config)

    @cached_property
    def skeleton(self) -> Any:
        """transformers' model with shapes but no weights."""
        with torch.device("meta"):
            return self.family.auto_class.from_config(copy.deepcopy(self.family.config))

    @property
    def stored_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.family.config.dtype or self.text_config.dtype or torch.float32
        return dtype

    @property
    def context_length(self) -> int:
        length: int = self.text_config.max_position_embeddings
        rope = self.text_config.rope_parameters
        if rope["rope_type"] == "yarn":
            return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
        return length


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    target: Architecture
    draft: Architecture | None
    gpus: Gpus
    limits: Limits
    dtype: torch.dtype

    @classmethod
    def read(cls, settings: Settings, gpus: Gpus | None = None) -> "Blueprint":
        """`gpus` describes cards that are not here."""
        target = Architecture.read(settings.model, settings.revision, settings)
        draft = None
        if settings.draft_model:
            draft = Architecture.read(settings.draft_model, None, settings, is_draft=True)
        gpus = Gpus([]) if settings.device == "cpu" else gpus or find_gpus()
        device = "cpu" if settings.device == "cpu" else choose_device(settings.device, gpus)
        max_model_len = settings.max_model_len or target.context_length
        max_num_seqs, budget = (64, 512) if device == "cpu" else (256, 8192)
        if not settings.enable_chunked_prefill:
            budget = max(budget, max_model_len)
        limits = Limits(
            device,
            max_model_len,
            settings.max_num_seqs or max_num_seqs,
            settings.max_num_batched_tokens or budget,
        )
        return cls(settings, target, draft, gpus, limits, _choose_dtype(settings, device, target, gpus))

    @property
    def page_size(self) -> int:
        # The flash kernels take pages only in multiples of 256 tokens.
        return 32 if self.limits.device == "cpu" else 256

    @property
    def cross_slots_per_image(self) -> int:
        return self.target.vision.cross_slots_per_image if self.target.vision else 0

    @property
    def packs_halves(self) -> bool:
        return self.limits.device == "cpu" and self.settings.dtype == "auto" and has_float16_products()

    def placer(self, device: torch.device) -> Placer:
        return Placer(device, self.dtype, self.packs_halves)


def _choose_dtype(settings: Settings, device: str, target: Architecture, gpus: Gpus) -> torch.dtype:
    if settings.dtype != "auto":
        return _DTYPES[settings.dtype]
    if device == "cpu":
        return torch.float32
    return torch.bfloat16 if gpus.has_bfloat16 and target.stored_dtype != torch.float16 else torch.float16
