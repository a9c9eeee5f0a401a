"""Copies a checkpoint's weights to the device, in the form that the kernels take."""

from collections import Counter

import torch
from torch import Tensor

from ..kernels.choice import choose_linear, choose_pointwise
from ..kernels.linear import Linear


class WeightLoader:
    def __init__(self, device: torch.device, dtype: torch.dtype, *, packs_float16: bool) -> None:
        self.device, self.dtype = device, dtype
        self.pointwise = choose_pointwise(device.type, dtype)
        self.num_bytes = 0
        self._packs_float16 = packs_float16
        self._num_weights_by_kernel: Counter[str] = Counter()

    @property
    def matrix_kernel(self) -> str:
        """The names of the kernels that the linear layers got, the one with the most weights first."""
        return ", ".join(name for name, _ in self._num_weights_by_kernel.most_common())

    def tensor(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        # Always a copy: a view of the mapped checkpoint would change if someone wrote into the file.
        loaded = weight.detach().to(self.device, dtype or self.dtype, copy=True).contiguous()
        self.num_bytes += loaded.nbytes
        return loaded

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        kernel = choose_linear(weight, self.device.type, self.dtype, packs_float16=self._packs_float16)
        self._num_weights_by_kernel[kernel.name] += weight.numel()
        if kernel.packs_float16:
            self.num_bytes += weight.nbytes
        else:
            weight = self.tensor(weight)
        return kernel.prepare(weight, None if bias is None else self.tensor(bias))
