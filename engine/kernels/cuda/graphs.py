"""Captures device work as CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

Compute = Callable[[], Tensor]


class GraphCapturer:
    """Captures graphs that share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, compute: Compute) -> Compute:
        graph = torch.cuda.CUDAGraph()
        # A capture that fails would leave its own stream current. And NCCL's watchdog thread makes calls
        # meanwhile that the default mode forbids.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
        ):
            output = compute()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
