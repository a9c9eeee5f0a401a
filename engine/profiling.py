"""How much of a card the cache may take: what is left after the costliest step that could ever come."""

import torch

from ..contract.errors import StartupError
from ..contract.jobs import Job, Sampling
from .device.diagnosis import first_line
from .device.forward_batch import CrossSegment, ForwardBatch, Segment
from .kernels.kv_pool import NULL_PAGE
from .models.weights import Weights
from .planning.config import EngineConfig
from .planning.footprint import graph_bytes, runtime_bytes
from .sampling.sampler import sample
from .scheduling.sequence import Sequence

_DEPTH = 4  # layers reuse each other's memory. This reaches Llama 3.2 Vision's first cross-attention layer
_MIN_LOGIT_ROWS = 128  # prompts are scored so many rows at a time


def cuda_cache_bytes(config: EngineConfig, weights: Weights) -> int:
    """Ranks call this together. Their decoders have pools with the reserved pages only."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        run_costliest_step(config, weights)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The largest step does not fit on the card beside the weights ({first_line(error)}); lower "
            "--max-num-batched-tokens or --max-num-seqs, or see what `selfright check` suggests."
        ) from error
    torch.cuda.synchronize()
    peak_bytes = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    free_bytes, card_bytes = torch.cuda.mem_get_info()
    # Its share of the card, unless other processes have left less than that.
    allowed_bytes = min(
        int(card_bytes * config.settings.gpu_memory_utilization) - runtime_bytes(config),
        free_bytes + torch.cuda.memory_reserved(),
    )
    return allowed_bytes - peak_bytes - graph_bytes(config)


def run_costliest_step(config: EngineConfig, weights: Weights) -> None:
    """The costliest image, a full budget at the end of the longest context, and the dearest sampling."""
    if weights.tower and config.target.vision and config.takes_images:
        units = config.target.vision.costliest_layout().units
        weights.tower.encode(max(units, key=weights.tower.flops))

    decoder, vision = weights.decoder, config.target.vision
    hidden_size = decoder.share.shape.hidden_size
    layout = _largest_layout(config)
    num_rows = len(layout.positions[0])
    width = vision.feature_width if vision else hidden_size
    inputs = torch.zeros(num_rows, width, dtype=decoder.dtype, device=decoder.device)
    image_states = (
        inputs.new_zeros(layout.image_segments[0].stop, hidden_size) if layout.image_segments else None
    )
    hidden = decoder.run(layout, inputs, image_states)
    if weights.draft:
        draft_inputs = weights.draft.embed([0] * num_rows)
        weights.draft.run(ForwardBatch(layout.reads, layout.positions, depth=_DEPTH), draft_inputs, None)

    if weights.model:
        num_sampled = max(config.max_sampled_rows, min(_MIN_LOGIT_ROWS, num_rows))
        logits = weights.model.logits(hidden[:1].repeat(num_sampled, 1))
        job = Job(prompt_ids=[0], seed=0, max_tokens=1, sampling=Sampling(top_p=0.5), num_top_logprobs=1)
        sample(logits, [Sequence(0, job)] * num_sampled, weights.model.num_logits)


def _largest_layout(config: EngineConfig) -> ForwardBatch:
    """All its pages are the null page: only the sizes matter."""
    limits, size = config.limits, config.page_size

    def read(start: int, stop: int) -> Segment:
        return Segment([NULL_PAGE] * -(-stop // size), start, stop)

    length, budget = limits.max_model_len, limits.max_num_batched_tokens
    num_rows = min(budget, length * limits.max_num_seqs)
    reads = [read(max(0, length - (num_rows - row)), length) for row in range(0, num_rows, length)]
    positions = [position for each in reads for position in range(each.start, each.stop)]
    loads, cross_segments = [], []
    if config.takes_images and config.cross_slots_per_image:
        loads = [read(0, config.images_per_step * config.cross_slots_per_image)]
        cross_segments = [CrossSegment(0, num_rows, loads[0].pages, 0, loads[0].stop, False)]
    return ForwardBatch(reads, [positions], [NULL_PAGE], cross_segments, loads, _DEPTH)
