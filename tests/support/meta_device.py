"""torch's meta device in the place of a GPU. It computes nothing, and shows what a step asks of a device."""

import contextlib
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.triton_on_cpu import on_launch

META = torch.device("meta")
_ALLOCATIONS = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view")


class DeviceLog(TorchDispatchMode):
    """Fails an operator that gets tensors from both devices, unless it is a copy. Downloads give ones."""

    def __init__(self):
        super().__init__()
        self.launches, self.waits = [], []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.waits.append(name)
            return 1
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            self._copy(args[0], kwargs.get("non_blocking"))
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        elif name == "copy_" and args[0].device != args[1].device and args[1].dim():
            self._copy(args[1], args[2:] == (True,))
        elif any(each.is_meta for each in tensors):
            # A CPU tensor with no dimensions is passed as a number.
            assert all(each.is_meta or not each.dim() for each in tensors), f"{name} mixes devices"
            if not operator.is_view and name not in _ALLOCATIONS:
                self.launches.append(name)
        return operator(*args, **kwargs)

    def _copy(self, source, is_non_blocking):
        if not is_non_blocking or not (source.is_meta or hasattr(source, "was_pinned")):
            self.waits.append("download" if source.is_meta else "upload")


@contextlib.contextmanager
def watching_device():
    log = DeviceLog()

    def launch(kernel, *arguments, **_):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        assert all(each.is_meta for each in tensors), f"{kernel.__name__} mixes devices"
        log.launches.append(kernel.__name__)

    def pin_memory(tensor):
        pinned = tensor.clone()
        pinned.was_pinned = True
        return pinned

    # Not inference mode, in which `to` and its like would reach the log whole.
    with torch.no_grad(), on_launch(launch), patch.object(torch.Tensor, "pin_memory", pin_memory), log:
        yield log
