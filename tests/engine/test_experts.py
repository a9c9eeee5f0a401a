"""The grouped product of a layer's experts."""

import numpy as np
import pytest
import torch

from selfright.engine.kernels.choice import choose_linear
from selfright.engine.kernels.cpu.linear import GroupedLinear


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_expert_gives_the_bits_of_a_linear_layer_of_its_own(dtype):
    """With odd widths, more columns than a thread takes at a time, an idle expert and a crowded one."""
    generator, prepare = torch.Generator().manual_seed(0), choose_linear("cpu", dtype, dtype).prepare
    offsets = np.array([0, 1, 1, 300, 309])
    weights = torch.randn(4, 300, 37, generator=generator).to(dtype)
    biases, rows = torch.randn(4, 300, generator=generator), torch.randn(309, 37, generator=generator)

    together = torch.from_numpy(GroupedLinear(weights, biases, prepare)(rows.numpy(), offsets))

    for expert in (0, 2, 3):
        own = slice(*offsets[expert : expert + 2])
        assert torch.equal(together[own], prepare(weights[expert], biases[expert])(rows[own]))
