"""Engines' parts, built in the test's own process, and passes that exercise them on any device."""

import contextlib
import functools
from unittest.mock import patch

import torch

from selfright.contract.model import Capacity
from selfright.contract.settings import Settings
from selfright.engine.device.forward_batch import CrossSegment, ForwardBatch, Segment
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import relative_error
from selfright.engine.kernels.choice import choose_linear
from selfright.engine.kernels.kv_pool import CacheSpec
from selfright.engine.models import loader
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning.config import EngineConfig
from support.checkpoints import checkpoint

CPU = torch.device("cpu")
PAGE = 256

# Pages out of order, lengths on both sides of a page's end, and pages that are reserved but not yet used.
BATCHES = {
    "decode": [
        Segment([4, 2], 255, 256),
        Segment([1, 5], 256, 257),
        Segment([3], 0, 1),
        Segment([6, 0, 7], 600, 601),
    ],
    "one prompt": [Segment([5, 1], 0, 300)],
    "mixed": [
        Segment([7, 3], 200, 330),
        Segment([2, 6], 17, 18),
        Segment([4], 0, 40),
        Segment([1, 5], 254, 259),
    ],
}


@functools.cache
def config_of(name, **settings):
    """Of a test checkpoint, or of a model on the hub."""
    return EngineConfig.read(
        Settings(model=name if "/" in name else str(checkpoint(name)), device="cpu", **settings)
    )


@contextlib.contextmanager
def products_of_a_gpu():
    """Within this, weights that are loaded on the CPU get the matrix kernels that a GPU's would."""

    def choose(_device, *rest, **more):
        return choose_linear("cuda", *rest, **more)

    with patch.object(loader, "choose_linear", choose):
        yield


def load(name, backend, device=CPU, page_size=PAGE, **settings):
    """Our model with a small cache, and transformers' model."""
    config = config_of(name, **settings)
    reference = map_checkpoint(config.target.family, config.target.folder)
    with contextlib.nullcontext() if backend.needs_head_major else products_of_a_gpu():
        weights = Weights.load(config, reference, None, 0, device)
    capacity = Capacity(page_size, 8, 4, config.cross_slots_per_image)
    return Models.allocate(weights, backend, capacity).target, reference


def spec_of(num_heads, num_kv_heads, head_dim, window=None):
    """Its scale is not the usual one, so that a back end which ignores the scale is found out."""
    return CacheSpec(num_heads, num_kv_heads, head_dim, 0.8 * head_dim**-0.5, window)


def error_against_sdpa(backend, segments, window, heads, dtype, device):
    """`heads` is how many there are for queries and for keys, and their width."""
    specs = [spec_of(*heads), spec_of(*heads, window)]
    generator = torch.Generator().manual_seed(0)
    tried = backend.with_new_pool(specs, 8, PAGE, dtype, device)
    plain = AttentionBackend.with_new_pool(specs, 8, PAGE, torch.float32, CPU)
    tried.pool.storage.copy_(torch.randn(tried.pool.storage.shape, generator=generator))
    plain.pool.keys[1].copy_(tried.pool.keys[1])
    plain.pool.values[1].copy_(tried.pool.values[1])
    num_rows = sum(segment.stop - segment.start for segment in segments)
    # As in a layer, the queries are a slice of the fused product.
    fused = torch.randn(num_rows, heads[0] + 2 * heads[1], heads[2], generator=generator).to(device, dtype)
    queries = fused[:, : heads[0]]
    got = tried.attend(1, tried.metadata(segments), queries)
    wanted = plain.attend(1, plain.metadata(segments), queries.float().cpu())
    return relative_error(got.flatten(1), wanted.flatten(1))


def decode_steps(run, model, num_axes=1):
    """Hidden states of a long step and then short ones, whose batches shrink, grow and cross a page's end.

    Under cross-attention, the first and third sequences have an image and the others none.
    """
    generator = torch.Generator().manual_seed(0)
    pages, lengths = [[3, 2], [4], [5], [6], [7]], [0] * 5
    images = {0: ([2], 30), 2: ([1], 11)} if model.cache.cross_attention else {}

    def noise(count):
        rows = torch.randn(count, model.shape.hidden_size, generator=generator)
        return rows.to(model.device, model.dtype)

    steps = [
        {0: 254, 1: 30, 2: 9, 3: 9, 4: 9},
        {0: 1, 1: 1, 2: 1, 3: 1, 4: 1},
        {1: 1, 0: 4, 2: 1},  # drafts are verified
        {3: 1, 1: 1, 4: 1},
        {2: 1},
        {4: 1, 0: 1, 2: 1, 1: 2},
    ]
    outputs = []
    for step in steps:
        segments, cross_segments, positions = [], [], []
        for index, count in step.items():
            if index in images:
                cross_segments.append(
                    CrossSegment(len(positions), count, images[index][0], 0, images[index][1], False)
                )
            segments.append(Segment(pages[index], lengths[index], lengths[index] + count))
            positions += range(lengths[index], lengths[index] + count)
            lengths[index] += count
        image_segments = [] if outputs else [Segment(own, 0, count) for own, count in images.values()]
        axes = [[position // (1 + axis) for position in positions] for axis in range(num_axes)]
        batch = ForwardBatch(
            segments, axes, [] if outputs else list(range(2, 8)), cross_segments, image_segments
        )
        image_states = noise(sum(each.stop for each in image_segments)) if image_segments else None
        outputs.append(run(batch, noise(len(positions)), image_states))
    return torch.cat(outputs[1:])
