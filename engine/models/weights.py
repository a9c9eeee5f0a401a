"""One rank's weights, put where they will be used."""

from dataclasses import dataclass
from typing import Any

import torch

from ...contract.model import Capacity
from ..kernels.attention import PagedCache
from ..planning.config import EngineConfig
from ..planning.shape import Shard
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
    matrix_kernel: str = ""

    @classmethod
    def place(
        cls, config: EngineConfig, checkpoint: Any, draft_checkpoint: Any, rank: int, device: torch.device
    ) -> "Weights":
        loader = config.loader(device)
        share = Shard(config.target.shape, rank, config.settings.tensor_parallel_size)
        weights = cls(Decoder(checkpoint.get_decoder(), share, loader))
        if rank == 0:
            weights.model = LanguageModel(checkpoint, weights.decoder, loader)
            if config.target.vision and config.takes_images:
                weights.tower = VisionTower(config.target.vision, checkpoint, loader)
            if config.draft:
                text_model = draft_checkpoint.get_decoder()
                decoder = Decoder(text_model, Shard(config.draft.shape), loader, sees_images=False)
                weights.draft = LanguageModel(draft_checkpoint, decoder, loader)
        weights.num_bytes = loader.num_bytes
        return weights

    @property
    def decoders(self) -> list[Decoder]:
        return [self.decoder, self.draft.decoder] if self.draft else [self.decoder]

    def allocate(self, backend: type[PagedCache], capacity: Capacity) -> None:
        for decoder in self.decoders:
            decoder.allocate(backend, capacity)
