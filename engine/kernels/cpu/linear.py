"""Linear layers on weights that are packed once, in the order in which the kernel reads them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear import LinearKernel, PackedLinear
from . import amx, experts_kernel, linear_kernel
from .compiler import CACHE_LINE, Floats, Integers
from .elements import Elements, elements_of, floats_of, tensor_of
from .microkernel import PANEL

_ARENA_BYTES = 2**28


class _Arena:
    """Hands out pieces of large arrays, which NumPy backs with huge pages. They speed up reads and forks."""

    def __init__(self) -> None:
        self._spare = np.empty(0, np.uint8)

    def take(self, size: int) -> Elements:
        if size + CACHE_LINE > len(self._spare):
            self._spare = np.empty(max(size + CACHE_LINE, _ARENA_BYTES), np.uint8)
        start = -self._spare.ctypes.data % CACHE_LINE
        taken, self._spare = self._spare[start : start + size], self._spare[start + size :]
        return taken


_ARENA = _Arena()


class CompiledLinear(PackedLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None, *, rounds_rows: bool = False) -> None:
        """With `rounds_rows`, it multiplies pairs of bfloat16 numbers. If not, it computes in float32."""
        self.num_outputs, self._num_inputs = weight.shape
        self._dtype, self._rounds_rows = weight.dtype, rounds_rows
        if rounds_rows:
            padding = -self._num_inputs % (2 * amx.STEP)
            weight = (F.pad(weight, (0, padding)) if padding else weight).contiguous()
        self._panels = _pack(weight.detach().view(torch.uint32) if rounds_rows else weight.detach())
        self._bias = np.zeros((1, len(self._panels) * PANEL), np.float32)
        if bias is not None:
            self._bias[0, : len(bias)] = floats_of(bias.detach())
        kernels = linear_kernel.multiply_pairs if rounds_rows else linear_kernel.multiply
        self._kernel: Callable[..., None] = kernels(self._dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        return tensor_of(self.multiply(floats_of(rows)), rows.dtype)

    def multiply(self, rows: Floats) -> Floats:
        num_rows, num_inputs = rows.shape
        assert num_inputs == self._num_inputs, "the kernel would read past its rows"
        output = np.empty((num_rows, self._bias.size), np.float32)
        if self._rounds_rows:
            self._kernel(rows, self._room(num_rows), self._panels, self._bias, output)
        else:
            self._kernel(rows, self._panels, self._bias, output)
        return output[:, : self.num_outputs].copy() if self.num_outputs % PANEL else output

    def weight_rows(self, indices: Tensor) -> Tensor:
        panels, columns = divmod(indices.numpy(), PANEL)
        rows = np.ascontiguousarray(self._panels[panels, :, columns])
        return torch.from_numpy(rows).view(self._dtype)[:, : self._num_inputs]

    def _room(self, num_rows: int) -> Elements:
        """For the rows as pairs, and a cache line more."""
        return np.empty((num_rows, self._panels.shape[1] + amx.STEP), np.uint32)


class GroupedLinear:
    """One linear layer for each expert. Their weights are packed as one matrix."""

    def __init__(
        self,
        weights: Tensor,
        biases: Tensor | None,
        prepare: Callable[[Tensor, Tensor | None], CompiledLinear],
    ) -> None:
        """`weights` is [experts, outputs, inputs]."""
        self._num_experts, self._num_outputs, _ = weights.shape
        if padding := -self._num_outputs % PANEL:  # so that no panel has two experts' columns
            weights = F.pad(weights, (0, 0, 0, padding))
        bias = None if biases is None else F.pad(biases, (0, padding)).flatten()
        self._whole = whole = prepare(weights.flatten(0, 1), bias)
        kernels = experts_kernel.multiply_pairs if whole._rounds_rows else experts_kernel.multiply
        self._kernel: Callable[..., None] = kernels(whole._dtype)

    def __call__(self, rows: Floats, offsets: Integers) -> Floats:
        """Expert n multiplies the rows from `offsets[n]` to `offsets[n + 1]`."""
        whole, (num_rows, num_inputs) = self._whole, rows.shape
        assert (num_inputs, num_rows) == (whole._num_inputs, offsets[self._num_experts])
        output = np.empty((num_rows, whole.num_outputs // self._num_experts), np.float32)
        room = [whole._room(num_rows)] if whole._rounds_rows else []
        self._kernel(rows, *room, offsets, whole._panels, whole._bias, output)
        return np.ascontiguousarray(output[:, : self._num_outputs])


def _pack(weight: Tensor) -> Elements:
    given, num_panels = elements_of(weight), -(-len(weight) // PANEL)
    panels = (
        _ARENA.take(num_panels * PANEL * given[0].nbytes).view(given.dtype).reshape(num_panels, -1, PANEL)
    )
    linear_kernel.pack(weight.dtype)(given, panels)
    return panels


BFLOAT16 = LinearKernel("compiled-bfloat16", partial(CompiledLinear, rounds_rows=True), True, packs=True)
FLOAT32 = LinearKernel("compiled-float32", CompiledLinear, True, packs=True)
