"""What the GPU tests run on: the first card, or in a rehearsal the CPU."""

import contextlib
import os
from pathlib import Path

import torch

from support.server import Server

IS_REHEARSAL = bool(os.environ.get("GPU_KIT_REHEARSAL"))
DEVICE_FLAGS = ["--device", "cpu" if IS_REHEARSAL else "cuda"]
# Servers share the card, and a context that waits for its turn must not seem hung.
SHARING_FLAGS = [*DEVICE_FLAGS, "--kv-cache-memory-bytes", "256MiB", "--max-num-seqs", 8, "--hang-timeout", 8]
# With these, a resumed reply must equal an undisturbed one.
EXACT_FLAGS = ["--dtype", "float32"] if IS_REHEARSAL else ["--dtype", "float16", "--batch-invariant"]


def has_fast_path():
    """Whether a server must use the paged kernels and graphs. It would answer rightly without them, too."""
    return not IS_REHEARSAL and torch.cuda.get_device_capability() >= (8, 0)


def log_folder(default):
    """The kit keeps what is written here."""
    return Path(os.environ.get("GPU_KIT_LOGS", default))


@contextlib.contextmanager
def serving(model, *flags, **options):
    """A server whose log is shown if the test fails, since the card may not be at hand to try again."""
    with Server(model, *flags, **options) as server:
        try:
            yield server
        except BaseException:
            print("The server's log:\n", *server.lines[-200:])
            raise
