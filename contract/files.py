"""The files that a server was started with, identified by a hash of their content."""

import ctypes
import hashlib
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec

_MFD_CLOEXEC = 1


class Stamp(NamedTuple):
    """The parts of `stat` that change with a file's content. If they are equal, it is not hashed again."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # also moves when the file is renamed, or when its modification time is set back

    @classmethod
    def of(cls, file: str | int) -> "Stamp":
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ServedFile(msgspec.Struct, frozen=True):
    name: str  # the same on every machine: "model/config.json", "draft/model.safetensors" or "template"
    path: str
    stamp: Stamp
    digest: str

    @classmethod
    def read(cls, name: str, path: Path) -> "ServedFile":
        with path.open("rb") as file:
            return cls(name, str(path.absolute()), Stamp.of(file.fileno()), digest_of(file.fileno()))

    @property
    def is_weights(self) -> bool:
        return self.name.endswith(".safetensors")


def adapter_part(name: str) -> str:
    """The folder in the names of an adapter's files. Its own name may hold a slash."""
    return f"adapter-{quote(name, safe='')}"


def digest_of(descriptor: int) -> str:
    """A fast hash, since it reads whole checkpoints. It detects accidents, not forgeries."""
    import xxhash  # vLLM's environment imports this module, and has no xxhash

    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(0)
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def memory_file(name: str) -> int:
    """The descriptor of a new file in memory, on Linux. conda's Pythons lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
