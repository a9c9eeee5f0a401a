"""Sizes the cache on CUDA: it gets the memory that the costliest possible step leaves."""

from itertools import repeat

import torch

from ..contract.errors import StartupError
from ..contract.jobs import Job, Sampling
from .device.diagnosis import first_line
from .device.forward_batch import CrossSegment, ForwardBatch, Segment
from .kernels.kv_pool import NULL_PAGE
from .models.model import LanguageModel, Models
from .models.vision import VisionTower
from .planning.config import EngineConfig
from .planning.footprint import graph_bytes, runtime_bytes
from .sampling.penalties import SeenTokens
from .sampling.sampler import sample
from .scheduling.sequence import Sequence

_DEPTH = 4  # layers reuse each other's memory. This reaches Llama 3.2 Vision's first cross-attention layer
_MIN_LOGIT_ROWS = 128  # prompts are scored so many rows at a time


def cuda_cache_bytes(
    config: EngineConfig, models: Models, tower: VisionTower | None, *, is_leader: bool
) -> int:
    """Every rank must call this. The models' caches should have only the reserved pages."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        _run_costliest_step(config, models, tower, is_leader=is_leader)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The largest step does not fit on the card beside the weights ({first_line(error)}); lower "
            "--max-num-batched-tokens or --max-num-seqs, or see what `selfright check` suggests."
        ) from error
    torch.cuda.synchronize()
    peak_bytes = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    free_bytes, card_bytes = torch.cuda.mem_get_info()
    # What --gpu-memory-utilization allows, unless other processes have left less than that.
    allowed_bytes = min(
        int(card_bytes * config.settings.gpu_memory_utilization) - runtime_bytes(config),
        free_bytes + torch.cuda.memory_reserved(),
    )
    return allowed_bytes - peak_bytes - graph_bytes(config)


def _run_costliest_step(
    config: EngineConfig, models: Models, tower: VisionTower | None, *, is_leader: bool
) -> None:
    """The costliest image, a full budget at the end of the longest context, and the costliest sampling."""
    if tower and config.target.vision and config.takes_images:
        units = config.target.vision.costliest_layout().units
        tower.encode(tower.batches([max(units, key=tower.flops)] * config.images_per_step)[0])

    (model, draft), vision = models, config.target.vision
    hidden_size = model.shape.hidden_size
    batch = _largest_batch(config, model)
    num_rows = len(batch.positions[0])
    width = vision.feature_width if vision else hidden_size
    inputs = torch.zeros(num_rows, width, dtype=model.dtype, device=model.device)
    image_states = (
        inputs.new_zeros(batch.image_segments[0].stop, hidden_size) if batch.image_segments else None
    )
    hidden = model.run(batch, inputs, image_states)
    if draft:
        draft_inputs = draft.embed([0] * num_rows)
        draft.run(ForwardBatch(batch.segments, batch.positions, depth=_DEPTH), draft_inputs, None)

    if is_leader and not config.target.embedding:
        num_sampled = max(config.max_sampled_rows, min(_MIN_LOGIT_ROWS, num_rows))
        logits = model.logits(hidden[:1].repeat(num_sampled, 1))
        sampling = Sampling(top_p=0.5, repetition_penalty=1.1, presence_penalty=1)
        # One prompt of distinct tokens widens the penalties' table for every row.
        prompts = [list(range(min(config.limits.max_model_len, model.num_logits)))] + [[0]] * (
            num_sampled - 1
        )
        jobs = [
            Job(prompt_ids=ids, seed=0, max_tokens=1, sampling=sampling, num_top_logprobs=1)
            for ids in prompts
        ]
        sample(logits, [Sequence(0, job) for job in jobs], model.num_logits, SeenTokens())


def _largest_batch(config: EngineConfig, model: LanguageModel) -> ForwardBatch:
    """All its pages are the null page: only the sizes matter."""
    limits = config.limits

    def segment(start: int, stop: int) -> Segment:
        return model.new_segment(repeat(NULL_PAGE), start, stop)

    length, budget = limits.max_model_len, limits.max_num_batched_tokens
    num_rows = min(budget, length * limits.max_num_seqs)
    segments = [segment(max(0, length - (num_rows - row)), length) for row in range(0, num_rows, length)]
    positions = [position for each in segments for position in range(each.start, each.stop)]
    image_segments, cross_segments = [], []
    if config.takes_images and config.cross_slots_per_image:
        image_segments = [segment(0, config.images_per_step * config.cross_slots_per_image)]
        cross_segments = [
            CrossSegment(0, num_rows, image_segments[0].pages, 0, image_segments[0].stop, False)
        ]
    return ForwardBatch(segments, [positions], [NULL_PAGE], cross_segments, image_segments, _DEPTH)
