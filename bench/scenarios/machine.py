"""The limits of this machine's CPU. Memory bandwidth bounds one stream, and arithmetic bounds a batch."""

import timeit
from collections.abc import Callable, Sequence

from ..figures import Figures
from ..options import Options
from .base import LocalTrial, Scenario

_BANDWIDTH = "memory read (GB/s)"
_MATRIX_SIDE = 2048


def _best_s(work: Callable[[], object]) -> float:
    """Noise only ever slows a peak down."""
    return min(timeit.repeat(work, number=1, repeat=10))


def _peaks(num_threads: int) -> Figures:
    import torch  # here, so that the process which times the streams stays small

    torch.set_num_threads(num_threads)
    weights, vector = torch.ones(2**16, 4096), torch.ones(4096)  # 1 GiB, beyond any cache
    read_s = min(_best_s(weights.sum), _best_s(lambda: weights @ vector))
    square = torch.rand(_MATRIX_SIDE, _MATRIX_SIDE)
    product = torch.empty_like(square)
    multiply_s = _best_s(lambda: torch.mm(square, square, out=product))
    return {
        _BANDWIDTH: weights.nbytes / read_s / 1e9,
        "float32 (GFLOP/s)": 2 * _MATRIX_SIDE**3 / multiply_s / 1e9,
    }


def _trials(options: Options) -> Sequence[LocalTrial]:
    return [LocalTrial("CPU", f"{options.threads} threads", lambda: _peaks(options.threads))]


SCENARIOS = (
    Scenario("machine", "The fastest that torch reads memory and multiplies matrices.", _BANDWIDTH, _trials),
)
