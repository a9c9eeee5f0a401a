"""A Python module that runs as a child process."""

import subprocess
import sys
from types import ModuleType
from typing import Self

import msgspec

from . import run_module


class Program(msgspec.Struct, frozen=True):
    """It holds only the module's name, so it can be sent to a Ray node and started by that node's Python."""

    module: str
    python: str | None = None  # of another environment, in which Selfright is not installed

    @classmethod
    def of(cls, module: ModuleType) -> Self:
        """Takes an imported module, so that import-linter sees the dependency."""
        return cls(module.__name__)

    def start(
        self, fds: list[int], output_fd: int, environment: dict[str, str], cwd: str | None = None
    ) -> "subprocess.Popen[bytes]":
        """The child inherits `fds`, and gets their numbers as its arguments."""
        # -P keeps the working directory, and a script's folder, off sys.path.
        runner = [self.python, "-P", run_module.__file__] if self.python else [sys.executable, "-P", "-m"]
        return subprocess.Popen(
            [*runner, self.module, *map(str, fds)],
            pass_fds=fds,
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output_fd,
            stderr=output_fd,
            start_new_session=True,  # so that Ctrl-C reaches only the gateway
        )
