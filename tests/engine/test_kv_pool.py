"""One pool serves layers whose heads differ, layers that read another's keys, and groups of layers."""

import pytest
import torch

from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.choice import choose_backend
from selfright.engine.kernels.kv_pool import page_elements
from selfright.engine.planning.paging import group_layers
from support.decoders import CPU, spec_of
from support.kernel_checks import UNLIKE_LAYERS, check_unlike_layers

SHAPES = UNLIKE_LAYERS[:4]
FULL, WINDOWED = spec_of(4, 2, 16), spec_of(4, 2, 16, window=128)


@pytest.mark.parametrize("specs", [SHAPES, UNLIKE_LAYERS], ids=["shapes", "caps and sinks"])
@pytest.mark.parametrize("is_reference", [True, False])
def test_unlike_layers_attend_by_the_definition(specs, is_reference):
    backend = AttentionBackend
    if not is_reference:
        backend = choose_backend(specs, 32, torch.float32, KernelChecks(CPU, may_fall_back=False), None)
    check_unlike_layers(backend, specs, torch.float32, CPU)


@pytest.mark.parametrize(
    ("specs", "windows", "layer_groups"),
    [
        ([WINDOWED, FULL] * 2, (128, None), (0, 1, 0, 1)),
        ([WINDOWED, WINDOWED, FULL] * 2, (128, None, 128), (0, 0, 1, 2, 2, 1)),
        ([WINDOWED, WINDOWED, spec_of(4, 2, 32)], (128, None), (0, 0, 1)),
        ([WINDOWED, FULL, WINDOWED._replace(shares=0)], (128, None), (0, 1, 0)),
        ([WINDOWED, FULL._replace(shares=0)], (None,), ()),
        ([FULL._replace(window=4096), FULL], (None,), ()),
    ],
    ids=[
        "in turn",
        "two to one",
        "wider heads",
        "shared",
        "shared with a full layer",
        "a window never filled",
    ],
)
def test_layers_are_grouped_by_window_into_pages_of_one_size(specs, windows, layer_groups):
    layout = group_layers(tuple(specs), 4096)
    assert (layout.windows, layout.layer_groups) == (windows, layer_groups)


def test_a_page_is_as_large_as_the_largest_group_and_shared_keys_take_no_room():
    assert page_elements(SHAPES, 32) == 32 * (64 + 4 * 40)
    assert page_elements([SHAPES[0], SHAPES[3]], 32) == 32 * 2 * 32
