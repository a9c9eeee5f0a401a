"""Starts an encoder's engine. It has no cache to size, no attention kernel to choose and no other rank."""

from functools import partial

from ...contract.frames import Channel
from ...contract.messages import Baseline, Ready, Start
from ..device.probe import claim
from ..models.weights import loader_for, map_checkpoint
from ..planning.config import EngineConfig
from ..planning.sizing import capacity_within
from ..scheduling.base import Budget
from ..scheduling.whole_inputs import WholeInputScheduler
from ..takeover import Takeover
from ..template import Template
from .assembly import assemble_embedding
from .encoder import Encoder
from .pooler import EmbeddingHead


class EncoderTemplate(Template):
    def __init__(self, config: EngineConfig) -> None:
        """Do all that a fork can inherit. That excludes CUDA, so a GPU's weights stay in mapped files."""
        target = config.target
        assert target.embedding is not None
        self._config = config
        self._head = EmbeddingHead.read(target.folder, target.embedding)
        self._checkpoint = map_checkpoint(target.family, target.folder)
        self._preloaded = self._load() if config.limits.device == "cpu" else None

    def _load(self) -> Encoder:
        return Encoder(self._checkpoint, self._config.target.shape, loader_for(self._config, self._device))

    def _serve(self, channel: Channel, start: Start, takeover: Takeover) -> None:
        config, limits = self._config, self._config.limits
        if config.device == "cuda":
            takeover.wait_before_using_gpu()
        self._device = claim(config.device, start.slot, config.settings.data_parallel_size)
        takeover.spare_cores()
        encoder = self._preloaded or self._load()
        budget = Budget(limits.max_num_batched_tokens, limits.max_num_seqs)
        new_scheduler = partial(WholeInputScheduler, budget, limits.max_num_seqs)
        loop, known_answer = assemble_embedding(
            channel, config, encoder, self._head, new_scheduler(), new_scheduler, start.baseline
        )
        description = f"{self._device}, {str(config.dtype).removeprefix('torch.')}, encoder"
        baseline = Baseline(capacity_within(config, 0), known_answer)
        takeover.wait()
        channel.send(Ready(baseline, encoder.num_bytes, 0, description, encoder.matrix_kernel))
        loop.run()
