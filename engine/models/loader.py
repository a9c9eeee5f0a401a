"""Copies a checkpoint's weights to the device, in the form that the kernels take."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from ..kernels.choice import choose_linear, choose_pointwise
from ..kernels.linear import Linear


class WeightLoader:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        packs_float16: bool,
        is_batch_invariant: bool = False,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.pointwise = choose_pointwise(device.type, dtype)
        self.num_bytes = 0
        self._choose_linear = partial(
            choose_linear,
            device=device.type,
            dtype=dtype,
            packs_float16=packs_float16,
            is_batch_invariant=is_batch_invariant,
        )
        self._num_weights_by_kernel: Counter[str] = Counter()

    @property
    def matrix_kernel(self) -> str:
        """The names of the kernels that the linear layers got, the one with the most weights first."""
        return ", ".join(name for name, _ in self._num_weights_by_kernel.most_common())

    def tensor(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        # Moved first, so that a GPU converts it. A CPU copies it too: a view of the mapped checkpoint would
        # change if someone wrote into the file.
        moved = weight.detach().to(self.device)
        loaded = moved.to(dtype or self.dtype, copy=moved.is_cpu).contiguous()
        self.num_bytes += loaded.nbytes
        return loaded

    def rows(self, weight: Tensor, rows: Tensor | slice) -> Tensor:
        """Some of a weight's rows, to fuse with others. The device reorders them, far faster than a CPU."""
        if isinstance(rows, slice):
            return weight[rows].to(self.device)
        first, last = int(rows.min()), int(rows.max())
        return weight[first : last + 1].to(self.device)[(rows - first).to(self.device)]

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        kernel = self._choose_linear(weight)
        self._num_weights_by_kernel[kernel.name] += weight.numel()
        if kernel.packs_float16:
            self.num_bytes += weight.nbytes
        else:
            weight = self.tensor(weight)
        return kernel.prepare(weight, None if bias is None else self.tensor(bias))

    def tied_linear(self, loaded: Tensor) -> Linear:
        """A layer that shares a weight which is on the GPU already."""
        return self._choose_linear(loaded).prepare(loaded, None)
