"""Loads one rank's weights: the backbones and the vision tower."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...contract.errors import StartupError
from ..families.base import Family
from ..kernels.kv_pool import CacheSpec
from ..kernels.linear import LinearKernel
from ..planning.config import EngineConfig
from ..planning.shape import Shard
from .backbone import Backbone
from .fused_decoder import FusedDecoder
from .general.decoder import GeneralDecoder
from .loader import WeightLoader
from .vision import VisionTower


def map_checkpoint(family: Family, folder: Path) -> Any:
    """transformers' own model, with its weights mapped from the files. They take no memory until read."""
    try:
        model, report = family.auto_class.from_pretrained(
            folder, config=family.config, dtype="auto", use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # a damaged file can raise many types
        raise StartupError(
            f"The weights in {folder} do not load ({error}); download or copy them again."
        ) from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(family.unused_weights)):
        raise StartupError(
            f"The checkpoint in {folder} lacks {len(missing)} weights, such as {missing[0]}; "
            "download or copy it again."
        )
    return model.requires_grad_(False)


def loader_for(config: EngineConfig, device: torch.device) -> WeightLoader:
    return WeightLoader(device, config.dtype, is_batch_invariant=config.settings.batch_invariant)


@dataclass(frozen=True)
class Weights:
    """Only rank 0 has the draft model and the vision tower."""

    target: Backbone
    draft: Backbone | None
    tower: VisionTower | None
    num_bytes: int
    matrix_kernel: str
    linear: LinearKernel  # the one that has the most weights
    is_batch_invariant: bool  # if the attention back end is too

    @classmethod
    def load(
        cls, config: EngineConfig, checkpoint: Any, draft_checkpoint: Any, rank: int, device: torch.device
    ) -> "Weights":
        loader = loader_for(config, device)
        shard = Shard(config.target.shape, rank, config.settings.tensor_parallel_size)
        target: Backbone
        draft: Backbone | None = None
        if config.target.trace:
            target = GeneralDecoder(checkpoint, loader, config.target.family)
        else:
            target = FusedDecoder(checkpoint, shard, loader)
        tower = None
        if rank == 0 and config.target.vision and config.takes_images:
            tower = VisionTower(
                config.target.vision, checkpoint, loader, is_batch_invariant=config.settings.batch_invariant
            )
        if rank == 0 and config.draft and config.draft.trace:
            draft = GeneralDecoder(draft_checkpoint, loader, config.draft.family)
        elif rank == 0 and config.draft:
            draft = FusedDecoder(draft_checkpoint, Shard(config.draft.shape), loader, sees_images=False)
        is_invariant = target.is_batch_invariant and all(each.is_batch_invariant for each in loader.kernels)
        return cls(
            target, draft, tower, loader.num_bytes, loader.matrix_kernel, loader.kernels[0], is_invariant
        )

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """Of the self-attention layers of both backbones."""
        return self.target.cache_specs + (self.draft.cache_specs if self.draft else [])
