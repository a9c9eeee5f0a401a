"""Precomputed image features, in the forms of vLLM's `image_embeds` content part.

A tensor file can declare shapes and strides that its data does not have. So no value is read until the
tensor's layout and size have been checked.
"""

import io
import zipfile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ...contract.arrays import Array
from ...contract.bounds import MAX_IMAGE_BYTES
from ...contract.errors import Code, Refusal, shown
from .decoding import decode_base64

_FEATURES = "image_embeds"
_GRID = "image_grid_thw"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int16, torch.int32, torch.int64)


def read_embeds(value: str | dict[str, str], param: str) -> tuple[Array, tuple[int, ...] | None]:
    """The features and, if given, Qwen's patch grid. Whether they suit the model is not checked here."""
    if isinstance(value, str):
        return _read_features(value, param), None
    if _FEATURES not in value or value.keys() - {_FEATURES, _GRID}:
        raise _refusal(param, f"has the keys {shown(list(value))}. Give {_FEATURES} and, for Qwen, {_GRID}")
    grid = _read_grid(value[_GRID], f"{param}.{_GRID}") if _GRID in value else None
    return _read_features(value[_FEATURES], f"{param}.{_FEATURES}"), grid


def _read_features(text: str, param: str) -> Array:
    features = _read_tensor(text, _FEATURES, param)
    if features.dtype not in _FLOATS:
        raise _refusal(param, f"has dtype {features.dtype}. Send float32, float16 or bfloat16")
    if features.dtype == torch.float64:
        features = features.float()  # before the next check, since narrowing can overflow
    if num_bad := features.numel() - int(features.isfinite().count_nonzero()):
        raise _refusal(param, f"has {num_bad:,} values that are NaN or infinite. Every value must be finite")
    # A fresh buffer, because a view may have any strides, even along an axis of length 1.
    packed = torch.empty(features.shape, dtype=features.dtype).copy_(features)
    data = packed.flatten().view(torch.uint8).numpy().tobytes()
    return Array(str(features.dtype).removeprefix("torch."), tuple(features.shape), data)


def _read_grid(text: str, param: str) -> tuple[int, ...]:
    grid = _read_tensor(text, _GRID, param)
    if grid.dtype not in _INTEGERS or grid.shape not in ((3,), (1, 3)):
        raise _refusal(
            param,
            f"is {grid.dtype} of shape {shown(list(grid.shape))}. "
            "Send three integers (frames, rows, columns), and one content part for each image",
        )
    sizes = tuple(grid.flatten().tolist())
    if min(sizes) < 1:
        raise _refusal(param, f"is {list(sizes)}. Each size must be at least 1")
    return sizes


def _read_tensor(text: str, name: str, param: str) -> Tensor:
    data = decode_base64(text, param)
    try:
        loaded = _load(data, param)
    except Refusal:
        raise
    except Exception as error:  # each loader has its own types, and torch's text advises unsafe loading
        raise _refusal(
            param, "is damaged, cut off, or holds objects other than tensors. Save one plain tensor"
        ) from error
    if isinstance(loaded, dict):
        if len(loaded) != 1 and name not in loaded:
            raise _refusal(param, f"holds {shown(list(loaded))}. Save one tensor, or name it {name}")
        loaded = loaded[name] if name in loaded else next(iter(loaded.values()))
    if not isinstance(loaded, Tensor):
        raise _refusal(param, f"holds a {type(loaded).__name__}. Save one tensor")
    _check_memory(loaded, param)
    return loaded.detach()


def _load(data: bytes, param: str) -> object:
    if data.startswith(b"\x93NUMPY"):
        return torch.from_numpy(np.load(io.BytesIO(data), allow_pickle=False))
    if data.startswith(b"PK\x03\x04"):
        return _load_torch_archive(data, param)
    if data[8:9] == b"{":
        return safetensors.torch.load(data)
    raise _refusal(
        param,
        f"has an unknown format: it begins with {data[:12]!r}. "
        "Send base64 of a file written by safetensors, torch.save or numpy.save, not of raw values",
    )


def _load_torch_archive(data: bytes, param: str) -> object:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        num_bytes = sum(entry.file_size for entry in archive.infolist())
    if num_bytes > MAX_IMAGE_BYTES:
        raise _refusal(
            param,
            f"unpacks to {num_bytes:,} bytes, and the limit is {MAX_IMAGE_BYTES:,}. "
            "Use a smaller image or half precision",
        )
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _check_memory(tensor: Tensor, param: str) -> None:
    # Making a sparse tensor dense writes wherever its indices point.
    if tensor.layout != torch.strided or tensor.is_nested:
        raise _refusal(param, "is a sparse or nested tensor. Send a dense one, as from .to_dense()")
    if tensor.is_meta or tensor.numel() == 0:
        raise _refusal(param, f"has shape {shown(list(tensor.shape))} but no values. Send the values too")
    # With a stride of 0, a few stored bytes can stand for terabytes.
    num_bytes, num_stored = tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()
    if num_bytes > num_stored:
        raise _refusal(
            param, f"is a view that expands {num_stored:,} bytes to {num_bytes:,}. Save its .contiguous()"
        )


def _refusal(param: str, complaint: str) -> Refusal:
    return Refusal(Code.INVALID_IMAGE, f"{param} {complaint}.", param)
