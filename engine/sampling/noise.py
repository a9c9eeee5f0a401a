"""Sampling noise is a pure function of seed, choice and position, so a new engine draws the same tokens."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def exponentials(keys: Iterable[tuple[int, int, int]], count: int) -> NDArray[np.float32]:
    """For each (seed, choice index, position), `count` independent draws from Exp(1)."""
    digests = b"".join(hashlib.blake2b(b"%d %d %d" % key, digest_size=8).digest() for key in keys)
    # SplitMix64, whose nth output needs none of those before it.
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = np.frombuffer(digests, dtype="<u8")[:, None] + steps
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    uniform = ((bits >> 12).astype(np.float64) + 0.5) * 2.0**-52
    draws: NDArray[np.float32] = (-np.log(uniform)).astype(np.float32)
    return draws
