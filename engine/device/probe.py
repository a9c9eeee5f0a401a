"""Finding the device, taking it, and telling what is wrong with it."""

import multiprocessing
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import torch

from ...contract.errors import StartupError
from ...contract.faults import Fault, FaultKind
from .cores import keep_freed_memory, take_cores

_PROBE_TIMEOUT_S = 120
_CUDA_OUT_OF_MEMORY = 2
_KIND_OF_CUDA_CODE = {700: FaultKind.ILLEGAL_ADDRESS, 710: FaultKind.DEVICE_ASSERT}
# After these, NVIDIA documents that the process cannot use the device again, or that it should not.
_STICKY_CUDA_CODES = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 999}


Device = Literal["cpu", "cuda"]


class Gpus(NamedTuple):
    memory_bytes: list[int]
    has_bfloat16: bool = True
    problem: str = ""


def find_gpus() -> Gpus:
    """Ask in a throwaway process: even `torch.cuda.is_available()` would spoil this one for forking."""
    if torch.version.cuda is None:
        return Gpus([], problem="this torch is a CPU build")
    context = multiprocessing.get_context("fork")
    answers, answer = context.Pipe(duplex=False)
    probe = context.Process(target=lambda: answer.send_bytes(msgspec.msgpack.encode(_ask_cuda())))
    probe.start()
    answer.close()
    try:
        if not answers.poll(_PROBE_TIMEOUT_S):
            return Gpus([], problem=f"the driver did not answer in {_PROBE_TIMEOUT_S} s")
        return msgspec.msgpack.decode(answers.recv_bytes(), type=Gpus)
    except EOFError:
        return Gpus([], problem="asking the driver crashed the process")
    finally:
        probe.kill()
        probe.join(_PROBE_TIMEOUT_S)


def _ask_cuda() -> Gpus:
    try:
        torch.cuda.init()
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except (RuntimeError, AssertionError) as error:
        return Gpus([], problem=first_line(error))
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        # A launcher that replaces another finds the card filled by the engine, which is no defect.
        if not _is_out_of_memory(error):
            return Gpus([], problem=first_line(error))
    return Gpus([card.total_memory for card in cards], all(card.major >= 8 for card in cards))


def choose_device(wanted: str, gpus: Gpus, dev: Path = Path("/dev")) -> Device:
    if gpus.memory_bytes:
        return "cuda"
    if wanted == "cuda" or _shows_gpu(dev):
        raise StartupError(
            f"torch cannot use a GPU here ({gpus.problem}). Install a CUDA build of torch that matches the "
            "driver that nvidia-smi shows, or update the driver, or pass --device cpu."
        )
    return "cpu"


def presume_device(wanted: str, dev: Path = Path("/dev")) -> Device:
    """The device of engines that another process starts, without asking any driver."""
    return "cuda" if wanted == "cuda" or (wanted == "auto" and _shows_gpu(dev)) else "cpu"


def _shows_gpu(dev: Path) -> bool:
    return any(dev.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def claim(device: str, slot: int, num_slots: int) -> torch.device:
    """Make one device, or one share of the cores, this process's own."""
    num_threads = take_cores(slot, num_slots, pins=device == "cpu")
    if device == "cuda":
        torch.set_num_threads(min(num_threads, 8))
        torch.cuda.set_device(slot)
        # cuDNN, which SDPA prefers on an H100, builds a plan for each new shape, and ours change every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.device("cuda", slot)
    torch.set_num_threads(num_threads)
    keep_freed_memory()
    return torch.device("cpu")


def diagnose(error: Exception, device: torch.device) -> Fault:
    """Name a fault. Messages mislead, so the device itself is asked, under the supervisor's deadline."""
    cause = f"{type(error).__name__}: {first_line(error)}"
    code = getattr(error, "error_code", None)
    if code in _STICKY_CUDA_CODES:
        return Fault(_KIND_OF_CUDA_CODE.get(code, FaultKind.DEVICE_ERROR), cause)
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as hidden:
        return Fault(_KIND_OF_CUDA_CODE.get(getattr(hidden, "error_code", 0), FaultKind.DEVICE_ERROR), cause)
    return Fault(FaultKind.OOM if _is_out_of_memory(error) else FaultKind.EXCEPTION, cause)


def _is_out_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY
        # The CPU allocator and cuBLAS say so only in words.
        or re.search("can't allocate memory|ALLOC_FAILED", str(error)) is not None
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
