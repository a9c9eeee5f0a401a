"""One pool serves layers whose heads differ, layers that read another's keys, and groups of layers."""

import pytest
import torch

from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.choice import choose_backend
from selfright.engine.kernels.kv_pool import page_elements
from support.decoders import CPU
from support.kernel_checks import UNLIKE_LAYERS, check_unlike_layers

SHAPES = UNLIKE_LAYERS[:4]


@pytest.mark.parametrize("specs", [SHAPES, UNLIKE_LAYERS], ids=["shapes", "caps and sinks"])
@pytest.mark.parametrize("is_reference", [True, False])
def test_unlike_layers_attend_by_the_definition(specs, is_reference):
    backend = AttentionBackend
    if not is_reference:
        backend = choose_backend(specs, 32, torch.float32, KernelChecks(CPU, may_fall_back=False), None)
    check_unlike_layers(backend, specs, torch.float32, CPU)


def test_a_page_is_as_large_as_the_largest_group_and_shared_keys_take_no_room():
    assert page_elements(SHAPES, 32) == 32 * (64 + 4 * 40)
    assert page_elements([SHAPES[0], SHAPES[3]], 32) == 32 * 2 * 32
