"""Finds the device, and claims it for an engine."""

import multiprocessing
import os
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import torch

from ...contract.errors import StartupError
from .cores import keep_freed_memory, take_cores
from .diagnosis import first_line, is_out_of_memory

_PROBE_TIMEOUT_S = 120


Device = Literal["cpu", "cuda"]


class Gpus(NamedTuple):
    memory_bytes: list[int]
    has_bfloat16: bool = True
    problem: str = ""


def find_gpus() -> Gpus:
    """Ask in a throwaway process: even `torch.cuda.is_available()` would make this one unsafe to fork."""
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
        # A running engine may have filled the card, as when a launcher is replaced. The card still works.
        if not is_out_of_memory(error):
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
    """Bind this process to one GPU, or to its share of the cores."""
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
