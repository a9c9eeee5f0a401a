"""One pool serves layers whose heads differ, and layers that read another's keys."""

import pytest
import torch

from selfright.engine.device.forward_batch import ForwardBatch, Segment
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import relative_error
from selfright.engine.kernels.attention_step import AttentionStep
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.choice import choose_backend
from selfright.engine.kernels.kv_pool import page_elements
from support.decoders import CPU, spec_of
from support.kernel_checks import attention_by_definition, noise

SHAPES = [
    spec_of(4, 2, 16, window=20),
    spec_of(8, 1, 32),
    spec_of(4, 4, 24)._replace(value_dim=16),
    spec_of(4, 2, 16, window=20)._replace(shares=0),
]
SCORES = [spec_of(4, 2, 16)._replace(soft_cap=0.5), spec_of(2, 1, 8, window=9)._replace(sinks=(1.0, 2.0))]


@pytest.mark.parametrize("specs", [SHAPES, SHAPES + SCORES], ids=["shapes", "caps and sinks"])
@pytest.mark.parametrize("is_reference", [True, False])
def test_unlike_layers_attend_by_the_definition(specs, is_reference):
    backend = AttentionBackend
    if not is_reference:
        backend = choose_backend(specs, 32, torch.float32, KernelChecks(CPU, may_fall_back=False), None)
    attention, pages, length = backend.with_new_pool(specs, 4, 32, torch.float32, CPU), [3, 1, 2], 70
    attention.pool.storage.fill_(torch.nan)
    layers = [
        (
            noise(length, spec.num_heads, spec.head_dim, seed=layer),
            noise(length, spec.num_kv_heads, spec.head_dim, seed=layer + 10),
            noise(length, spec.num_kv_heads, spec.value_width, seed=layer + 20),
        )
        for layer, spec in enumerate(specs)
    ]
    for start, stop in ((0, 40), (40, 69), (69, 70)):
        step = AttentionStep(
            attention, ForwardBatch([Segment(pages, start, stop)], [], [] if start else pages)
        )
        for layer, spec in enumerate(specs):
            got = step.attend(layer, *(each[start:stop] for each in layers[layer]))
            _, keys, values = layers[layer if spec.shares is None else spec.shares]
            for at in range(start, stop):
                seen = slice(max(0, at + 1 - (spec.window or length)), at + 1)
                wanted = attention_by_definition(spec, layers[layer][0][at], keys[seen], values[seen])
                assert relative_error(got[at - start], wanted) < 1e-5


def test_a_layer_that_shares_keys_takes_no_room():
    assert page_elements(SHAPES, 32) == page_elements(SHAPES[:3], 32) == 32 * (2 * 32 + 64 + 4 * 40)
