"""The limits of this machine's CPU. Memory bandwidth bounds one stream, and arithmetic bounds a batch."""

import timeit
from collections.abc import Callable, Sequence

from ..figures import Figures
from ..options import Options
from .base import LocalTrial, Scenario

_BANDWIDTH = "memory read (GB/s)"
_WIDTH = 2048


def _best_s(work: Callable[[], object]) -> float:
    """Noise only ever slows a peak down."""
    return min(timeit.repeat(work, number=1, repeat=10))


def _peaks(num_threads: int) -> Figures:
    import torch  # here, so that the process which times the streams stays small

    from selfright.engine.kernels.choice import choose_linear

    def product_s(dtype: torch.dtype, num_rows: int, num_outputs: int) -> float:
        """By torch or by our kernel, whichever is faster."""
        rows, weight = (torch.ones(count, _WIDTH, dtype=dtype) for count in (num_rows, num_outputs))
        multiply, floats = choose_linear("cpu", dtype, dtype).prepare(weight, None), rows.float()
        return min(_best_s(lambda: rows @ weight.T), _best_s(lambda: multiply(floats)))

    torch.set_num_threads(num_threads)
    num_outputs = 2**30 // (4 * _WIDTH)  # 1 GiB, beyond any cache
    figures = {_BANDWIDTH: 2**30 / product_s(torch.float32, 1, num_outputs) / 1e9}
    for name in ("float32", "bfloat16"):
        figures[f"{name} (GFLOP/s)"] = 2 * _WIDTH**3 / product_s(getattr(torch, name), _WIDTH, _WIDTH) / 1e9
    return figures


def _trials(options: Options) -> Sequence[LocalTrial]:
    return [LocalTrial("CPU", f"{options.threads} threads", lambda: _peaks(options.threads))]


SCENARIOS = (
    Scenario(
        "machine", "The fastest that this CPU reads memory and multiplies matrices.", _BANDWIDTH, _trials
    ),
)
