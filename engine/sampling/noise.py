"""Sampling noise is a pure function of seed, choice and position, so a new engine draws the same tokens."""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from .upload import upload

# SplitMix64's constants. torch has only signed 64-bit arithmetic, which wraps to the same bits.
_STEP, _FIRST_MIX, _SECOND_MIX = (
    number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def exponentials(keys: Iterable[tuple[int, int, int]], count: int, device: torch.device) -> Tensor:
    """For each (seed, choice index, position), `count` independent float32 draws from Exp(1)."""
    digests = bytearray().join(hashlib.blake2b(b"%d %d %d" % key, digest_size=8).digest() for key in keys)
    # SplitMix64's nth output needs none of those before it.
    bits = upload(np.frombuffer(digests, "<i8")[:, None], device) + _steps(count, device)
    bits.bitwise_xor_(_shifted(bits, 30)).mul_(_FIRST_MIX)
    bits.bitwise_xor_(_shifted(bits, 27)).mul_(_SECOND_MIX)
    bits.bitwise_xor_(_shifted(bits, 31))
    uniform = _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().float()


@cache
def _steps(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, device=device) * _STEP


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shifted right as an unsigned number would be."""
    return (bits >> places).bitwise_and_((1 << 64 - places) - 1)
