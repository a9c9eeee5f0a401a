"""One rank's weights, put where they will be used."""

from dataclasses import dataclass
from typing import Any

import torch

from ...contract.model import Capacity
from ..kernels.attention import PagedCache
from ..planning.config import Blueprint
from ..planning.shape import Share
from .decoder import Decoder
from .model import LanguageModel
from .vision import VisionTower


@dataclass
class Weights:
    """Only the leader has more than its decoder."""

    decoder: Decoder
    model: LanguageModel | None = None
    tower: VisionTower | None = None
    draft: LanguageModel | None = None
    num_bytes: int = 0

    @classmethod
    def place(
        cls, blueprint: Blueprint, checkpoint: Any, draft_checkpoint: Any, rank: int, device: torch.device
    ) -> "Weights":
        placer = blueprint.placer(device)
        share = Share(blueprint.target.shape, rank, blueprint.settings.tensor_parallel_size)
        weights = cls(Decoder(checkpoint.get_decoder(), share, placer))
        if rank == 0:
            weights.model = LanguageModel(checkpoint, weights.decoder, placer)
            if blueprint.target.vision and blueprint.takes_images:
                weights.tower = VisionTower(blueprint.target.vision, checkpoint, placer)
            if blueprint.draft:
                text_model = draft_checkpoint.get_decoder()
                decoder = Decoder(text_model, Share(blueprint.draft.shape), placer, sees_images=False)
                weights.draft = LanguageModel(draft_checkpoint, decoder, placer)
        weights.num_bytes = placer.num_bytes
        return weights

    @property
    def decoders(self) -> list[Decoder]:
        return [self.decoder, self.draft.decoder] if self.draft else [self.decoder]

    def allocate(self, backend: type[PagedCache], capacity: Capacity) -> None:
        for decoder in self.decoders:
            decoder.allocate(backend, capacity)
