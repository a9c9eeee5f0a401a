"""Tensor parallelism. Rank 0 leads: it schedules, embeds and samples. The others only run their layers."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import reduce

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from .forward_batch import ForwardBatch

Run = Callable[[ForwardBatch, Tensor, Tensor | None], Tensor]

# The supervisor's watchdog bounds every collective. The other ranks must outwait an idle rank 0.
_TIMEOUT = timedelta(days=20)
_FIRST_BROADCAST_BYTES = 4096


class RankError(Exception):
    """Work that they share failed, and left the ranks out of step. They must all be restarted."""


class _Command(msgspec.Struct, array_like=True):
    batch: ForwardBatch
    shapes: list[tuple[int, int]]  # of the inputs, and of the image states if there are any


class Ranks:
    def __init__(self, rank: int, num_ranks: int, rendezvous_path: str, device: torch.device) -> None:
        # A file needs no socket, and the collectives' own sockets stay on loopback.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        # Otherwise torch's NCCL monitor keeps polling that file, which is removed once the engine is ready.
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        with _batch_scheduled_threads():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                init_method=f"file://{rendezvous_path}",
                rank=rank,
                world_size=num_ranks,
                timeout=_TIMEOUT,
            )
        self._device, self._num_ranks = device, num_ranks

    def all_reduce(self, part: Tensor) -> Tensor:
        if part.is_cuda or self._num_ranks == 2:
            dist.all_reduce(part)
            return part
        # gloo's order of adding depends on a number's place in the tensor, and so on the batch.
        parts = [torch.empty_like(part) for _ in range(self._num_ranks)]
        dist.all_gather(parts, part)
        return reduce(Tensor.add_, parts)

    def minimum(self, number: int) -> int:
        return self.minima([number])[0]

    def minima(self, numbers: Sequence[int]) -> list[int]:
        least = torch.tensor(numbers)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return least.tolist()

    @contextlib.contextmanager
    def together(self, command: _Command | bytes) -> Iterator[None]:
        """The other ranks carry out the command while the leader runs this block."""
        try:
            self._broadcast(msgspec.msgpack.encode(command))
            yield
        except Exception as error:
            raise RankError from error

    def lead(self, run: Run) -> Run:
        """`run`, with the other ranks running it too."""

        def run_together(batch: ForwardBatch, inputs: Tensor, image_states: Tensor | None) -> Tensor:
            tensors = [tensor.contiguous() for tensor in (inputs, image_states) if tensor is not None]
            with self.together(_Command(batch, [(len(t), t.shape[1]) for t in tensors])):
                for tensor in tensors:
                    dist.broadcast(tensor, 0)
                return run(batch, inputs, image_states)

        return run_together

    def follow(self, run: Run, dtype: torch.dtype, on_message: Callable[[bytes], None] | None) -> None:
        """Run what the leader runs, for as long as it lives. `on_message` gets any other command."""
        while True:
            command = msgspec.msgpack.decode(self._broadcast(b""), type=_Command | bytes)
            if isinstance(command, bytes):
                assert on_message is not None
                on_message(command)
                continue
            tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape in command.shapes]
            for tensor in tensors:
                dist.broadcast(tensor, 0)
            run(command.batch, tensors[0], tensors[1] if len(tensors) > 1 else None)

    def _broadcast(self, message: bytes) -> bytes:
        """The leader's message. A short one, which is most of them, takes one round."""
        framed = len(message).to_bytes(8) + message
        head = bytearray(framed[:_FIRST_BROADCAST_BYTES].ljust(_FIRST_BROADCAST_BYTES))
        dist.broadcast(torch.frombuffer(head, dtype=torch.uint8), 0)
        stop = 8 + int.from_bytes(head[:8])
        if stop > len(head):
            tail = bytearray(framed[len(head) :].ljust(stop - len(head)))
            dist.broadcast(torch.frombuffer(tail, dtype=torch.uint8), 0)
            head += tail
        return bytes(head[8:stop])


@contextlib.contextmanager
def _batch_scheduled_threads() -> Iterator[None]:
    """Threads started within this do not preempt others when they wake.

    gloo's socket thread spins until it gets a lock. If it has just preempted the lock's holder, it spins
    for a whole time slice, which on a rank with one core makes each collective several times slower.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # some sandboxes have no scheduling policies
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
