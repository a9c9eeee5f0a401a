"""Prepares Triton in the launcher, without touching CUDA, so that a restarted engine compiles nothing."""

import os
import sys
import tempfile
from pathlib import Path

from triton import knobs
from triton.runtime.cache import triton_key


def prepare_compiler() -> None:
    triton_key()  # hashes all of Triton's files, once a process, for the names in its cache
    usual = Path(knobs.cache.dir)
    if _can_write(usual):
        return
    # Triton loads libraries from its cache, so a folder that another user could write to will not do.
    folder = Path(tempfile.gettempdir(), f"selfright-triton-{os.getuid()}")
    if not (_can_write(folder) and _is_private(folder)):
        folder = Path(tempfile.mkdtemp(prefix="selfright-triton-"))
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    print(
        f"{usual} cannot be written, so compiled kernels are kept in {folder}. "
        "Set TRITON_CACHE_DIR to a folder that lasts.",
        file=sys.stderr,
        flush=True,
    )


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
