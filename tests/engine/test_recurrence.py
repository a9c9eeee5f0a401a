"""The CPU's kernels for recurrent layers against transformers' functions, and the way that a GPU takes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from selfright.engine.kernels.cpu import recurrence_kernel
from selfright.engine.models.general import loading
from support.kernel_checks import noise
from support.sweep.trial import Verdict, try_architecture

LENGTH = 23


def in_chunks(kernel, stops, output, *inputs):
    """Beside another sequence. The pages are small and full of NaN, and the state starts inside one."""
    storage, start = np.full((200, 101), np.nan, np.float32), 0
    slots = np.random.default_rng(0).permutation(200).reshape(2, 2, 50)
    for stop in stops:
        rows, result = (
            [0, 1, *range(start, stop)],
            np.zeros((2 + stop - start, *output.shape[1:]), np.float32),
        )
        segments = np.array([[0, 2, 0], [2, stop - start, start > 0]])
        kernel((storage, segments, slots[0], slots[1], 77), *(each[rows].numpy() for each in inputs), result)
        output[start:stop], start, slots = torch.from_numpy(result[2:]), stop, slots[::-1].copy()
    return output


def convolution():
    rows, taps = noise(LENGTH, 600), noise(4, 600, seed=1)

    def kernel(states, rows, output):
        recurrence_kernel.convolve(states, rows, taps.numpy(), output)

    return kernel, [rows], F.conv1d(F.pad(rows.T, (3, 0)), taps.T[:, None], groups=600).T


def delta_rule():
    inputs = [*noise(2, LENGTH, 2, 20), noise(LENGTH, 4, 40, seed=1)]
    inputs += [-0.1 * noise(LENGTH, 4, seed=2).exp(), noise(LENGTH, 4, seed=3).sigmoid()]
    wanted, _ = torch_recurrent_gated_delta_rule(
        *(each[None] for each in inputs), use_qk_l2norm_in_kernel=True
    )
    return recurrence_kernel.delta_rule, inputs, wanted[0]


@pytest.mark.parametrize("case", [convolution, delta_rule])
def test_a_kernel_is_right_and_has_the_same_bits_in_any_chunks(case):
    kernel, inputs, wanted = case()
    whole = in_chunks(kernel, [LENGTH], torch.empty(wanted.shape), *inputs)
    torch.testing.assert_close(whole, wanted)
    assert torch.equal(in_chunks(kernel, [1, 2, 11, 13, 22, 23], torch.empty(wanted.shape), *inputs), whole)


def test_without_the_kernels_a_delta_rule_still_equals_generate(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "has_kernels", lambda *_: False)
    assert try_architecture("qwen3_5_text", tmp_path) == Verdict("served")
