"""Copies a checkpoint's weights to the device, in the form that the kernels take."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..kernels.choice import choose_linear, choose_pointwise
from ..kernels.linear import Linear, LinearKernel, PackedLinear

LookUp = Callable[[Tensor], Tensor]  # token ids to their embeddings


class WeightLoader:
    def __init__(self, device: torch.device, dtype: torch.dtype, *, is_batch_invariant: bool = False) -> None:
        self.device, self.dtype = device, dtype
        self.pointwise = choose_pointwise(device.type, dtype)
        self.num_bytes = 0
        self._choose_linear = partial(
            choose_linear, device.type, dtype, is_batch_invariant=is_batch_invariant
        )
        self._num_weights_by_kernel: Counter[LinearKernel] = Counter()

    @property
    def kernels(self) -> list[LinearKernel]:
        """Those that the linear layers got, the one with the most weights first."""
        return [kernel for kernel, _ in self._num_weights_by_kernel.most_common()]

    @property
    def matrix_kernel(self) -> str:
        return ", ".join(kernel.name for kernel in self.kernels)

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

    def joined(self, parts: list[Tensor]) -> Tensor:
        if self.device.type != "cpu":
            return torch.cat(parts)
        # NumPy asks for huge pages. With small ones, page faults would take most of a model's load.
        room = torch.from_numpy(np.empty(sum(part.nbytes for part in parts), np.uint8))
        return torch.cat(parts, out=room.view(parts[0].dtype).view(-1, parts[0].shape[1]))

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        stored_dtype = self._stored_dtype(weight)
        kernel = self._choose_linear(stored_dtype)
        self._num_weights_by_kernel[kernel] += weight.numel()
        if kernel.packs:
            weight = weight.to(stored_dtype)
            self.num_bytes += weight.nbytes
        else:
            weight = self.tensor(weight)
        return kernel.prepare(weight, None if bias is None else self.tensor(bias))

    def packs(self, weight: Tensor) -> bool:
        """Whether `linear` would give a PackedLinear."""
        return self._choose_linear(self._stored_dtype(weight)).packs

    def _stored_dtype(self, weight: Tensor) -> torch.dtype:
        # Float32 arithmetic on 16-bit weights gives the same bits as on widened ones, and reads half as much.
        return weight.dtype if weight.itemsize < self.dtype.itemsize else self.dtype

    def embeddings(self, table: Tensor, head: Tensor | None) -> tuple[LookUp, Linear | None]:
        """A head that is tied to the table shares its memory. An embedding model has no head."""
        if self.device.type == "cpu":
            linear = None if head is None else self.linear(head)
            if head is table and isinstance(linear, PackedLinear):
                return linear.weight_rows, linear
            # A step reads only a few rows of the table, so it can stay in the checkpoint's precision.
            return partial(self.tensor(table, table.dtype).index_select, 0), linear
        loaded = self.tensor(table)
        if head is table:
            return partial(loaded.index_select, 0), self._choose_linear(self.dtype).prepare(loaded, None)
        return partial(loaded.index_select, 0), None if head is None else self.linear(head)
