"""--state-dir, and which servers are using it.

Each server locks two bytes of one file: byte 0, shared, and a byte of its own. The kernel frees the locks
when the server dies in any way, so another server can tell whether a response is still being worked on.
"""

import fcntl
import os
import secrets
from pathlib import Path

from ...contract.errors import StartupError


class StateFolder:
    def __init__(self, path: Path, shared_address: str | None) -> None:
        """Servers that hand over a port name its address, and only they may use a folder together."""
        self.path = path
        self.database_path = path / "store.sqlite"
        self.server = 1 + secrets.randbits(48)
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            self._join((shared_address or "").encode())
            # SQLite gives its other files the mode of this one.
            os.close(os.open(self.database_path, os.O_RDWR | os.O_CREAT, 0o600))
            self.database_path.chmod(0o600)
        except OSError as error:
            raise StartupError(
                f"--state-dir {path} cannot be used ({error.strerror}); choose another folder."
            ) from error

    def is_alive(self, server: int) -> bool:
        if server == self.server or not self._try_lock(server, fcntl.LOCK_SH):
            return True
        fcntl.lockf(self._lock, fcntl.LOCK_UN, 1, server)
        return False

    def close(self) -> None:
        os.close(self._lock)

    def _join(self, address: bytes) -> None:
        known_address = os.pread(self._lock, 256, 0)
        if self._try_lock(0, fcntl.LOCK_EX):
            if address != known_address:
                os.truncate(self._lock, os.pwrite(self._lock, address, 0))
        elif not address or address != known_address:
            raise StartupError(
                f"Another server is using --state-dir {self.path}. Stop it, or give this one a folder of its "
                "own. To replace a server while it runs, start both with --hand-over-port."
            )
        fcntl.lockf(self._lock, fcntl.LOCK_SH, 1, 0)
        fcntl.lockf(self._lock, fcntl.LOCK_EX, 1, self.server)

    def _try_lock(self, byte: int, mode: int) -> bool:
        try:
            fcntl.lockf(self._lock, mode | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
