"""vLLM's executor, over ranks that the launcher has forked.

vLLM's own would spawn its workers, import everything again in each, and hide them from the supervisor.
Here each is a warm fork that the supervisor watches, kills and reaps. The leader, which is the rank that runs
the loop and samples, sends the others its calls. They hold vLLM's objects, so they are pickled.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from unittest import mock

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_world_group
from vllm.platforms import current_platform
from vllm.v1.executor.abstract import Executor
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ...contract.files import memory_file
from ...contract.messages import Start
from ..device.ranks import RankError

_Result = TypeVar("_Result")

_CONNECT_POLL_S = 0.01


class LeaderExecutor(Executor):  # type: ignore[misc]
    def __init__(self, config: VllmConfig, start: Start) -> None:
        self._rank = _vllm_rank(config, start)
        self._followers: dict[int, Connection] = {}  # by vLLM's rank
        if start.rendezvous_path:
            # The folder is private to this user, so only our own ranks can connect.
            with Listener(
                f"{start.rendezvous_path}.sock", backlog=config.parallel_config.world_size
            ) as listener:
                for _ in range(config.parallel_config.world_size - 1):
                    connection = listener.accept()
                    self._followers[connection.recv()] = connection
        self.worker = _load_worker(config, start)
        super().__init__(config)

    def broadcast(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run `function(worker, *arguments)` on every rank, and wait only for this one's result."""
        try:
            for connection in self._followers.values():
                connection.send((function, arguments, {}, False))
            return function(self.worker, *arguments)
        except Exception as error:
            # vLLM cannot undo half a step, not even with one rank.
            raise RankError from error

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
    ) -> list[Any]:
        """vLLM's own calls, which it makes as it starts. The supervisor's watchdog bounds them."""
        assert not non_block
        for connection in self._followers.values():
            connection.send((method, args, kwargs or {}, True))
        results = {self._rank: run_method(self.worker, method, args, kwargs or {})}
        results |= {rank: connection.recv() for rank, connection in self._followers.items()}
        return [results[rank] for rank in sorted(results)]

    def check_health(self) -> None:
        """The supervisor watches each rank."""

    def _init_executor(self) -> None:
        """The constructor has done it."""


def follow(config: VllmConfig, start: Start, on_started: Callable[[], None]) -> NoReturn:
    """Do what the leader asks. Raises EOFError once it has gone."""
    while True:
        try:
            leader = Client(f"{start.rendezvous_path}.sock")
            break
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(_CONNECT_POLL_S)
    leader.send(_vllm_rank(config, start))
    worker = _load_worker(config, start)
    while True:
        method, args, kwargs, wants_reply = leader.recv()
        if wants_reply:
            leader.send(run_method(worker, method, args, kwargs))
        else:
            on_started()
            with torch.inference_mode():  # as in the leader's loop
                method(worker, *args)


def _vllm_rank(config: VllmConfig, start: Start) -> int:
    """The leader samples, so it has to be in the last pipeline stage, where the logits are."""
    parallel = config.parallel_config
    rank: int = (start.rank - parallel.tensor_parallel_size) % parallel.world_size
    return rank


def _load_worker(config: VllmConfig, start: Start) -> WorkerWrapperBase:
    rank, parallel = _vllm_rank(config, start), config.parallel_config
    if start.rendezvous_path:
        # vLLM names its shared memory after this file, so the name has to be unique on the machine.
        store = f"{start.rendezvous_path}-{Path(start.rendezvous_path).parent.name}"
        os.environ["VLLM_RPC_BASE_PATH"] = str(Path(store).parent)  # for its sockets
    else:
        store = f"/proc/self/fd/{memory_file('rendezvous')}"
    # Compiled code names its GPU, and vLLM keeps the replicas' compile caches apart by this index.
    parallel.data_parallel_index = start.slot // parallel.world_size
    parallel.data_parallel_rank_local = 0  # or vLLM would add the replica's offset to `local_rank` again
    worker = WorkerWrapperBase(global_rank=rank)
    arguments = {
        "vllm_config": config,
        "rank": rank,
        "local_rank": start.slot - start.rank + rank,
        "distributed_init_method": f"file://{store}",
        "is_driver_worker": rank % parallel.tensor_parallel_size == 0,
    }
    worker.init_worker([arguments])
    with _unnamed_shared_memory():
        worker.init_device()
    worker.load_model()
    if current_platform.is_cpu():
        _do_without_warm_up(worker, is_first_engine=start.baseline is None)
    current_platform.update_block_size_for_backend(config)
    return worker


def _do_without_warm_up(worker: WorkerWrapperBase, *, is_first_engine: bool) -> None:
    """vLLM's warm-up takes a CPU many seconds. In a later engine, the canary loads the compiled model."""
    if not is_first_engine:
        worker.worker._should_warm_up_model = lambda: False
    if not get_pp_group().is_first_rank:
        # vLLM makes a stage's input buffers only in a warm-up, which it also skips by itself in eager mode.
        runner = worker.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.dtype, device=runner.device
        )


@contextmanager
def _unnamed_shared_memory() -> Iterator[None]:
    """Unlinks what the ranks map meanwhile, so that it goes with the last of them, even if that is killed."""
    before = _shared_memory()
    # Python would start a process to remove it at exit, which SIGKILL never reaches.
    with mock.patch.multiple(resource_tracker, register=mock.DEFAULT, unregister=mock.DEFAULT):
        yield
    if get_world_group().world_size > 1:
        get_world_group().barrier()
    for path in _shared_memory() - before:
        path.unlink(missing_ok=True)


def _shared_memory() -> set[Path]:
    paths = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    # On a GPU only Python's segments are vLLM's. The driver and NCCL look after their own.
    prefix = "" if current_platform.is_cpu() else "psm_"
    return {path for path in paths if path.parent == Path("/dev/shm") and path.name.startswith(prefix)}
