"""Writes the log from a thread, so that a standard error which nobody reads holds up no request."""

import atexit
import os
import select
import sys
import threading
import time

import structlog
from prometheus_client import Counter

_MAX_WAITING_BYTES = 2**20
_FLUSH_TIMEOUT_S = 2.0
_PAUSE_S = 0.02  # after each write, since waking this thread for every line would slow the requests
_STDERR = 2


class LogWriter:
    """A logger for structlog. Lines that find the buffer full, or the log gone, are dropped and counted."""

    def __init__(self) -> None:
        about = "Log lines lost because standard error was not read, or was closed."
        self.dropped_lines = Counter("selfright_log_lines_dropped", about, registry=None)
        # A progress bar or a ^C may have left the cursor in the middle of a line.
        self._line_start = "\r\x1b[J" if sys.stderr.isatty() else ""
        self._changed = threading.Condition()
        self._waiting = bytearray()  # with the lines that are being written
        self._num_unreported = 0
        threading.Thread(target=self._run, name="log writer", daemon=True).start()
        atexit.register(self.flush)

    def info(self, line: str) -> None:
        data = f"{self._line_start}{line}\n".encode(errors="backslashreplace")
        with self._changed:
            if len(self._waiting) < _MAX_WAITING_BYTES:
                self._waiting += data
                self._changed.notify_all()
            else:
                self.dropped_lines.inc()
                self._num_unreported += 1

    warning = error = exception = info

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, _FLUSH_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                # All at once, since a busy event loop lets this thread run only every few milliseconds.
                data = bytes(self._waiting)
            self._write(data)
            with self._changed:
                del self._waiting[: len(data)]
                if num_dropped := self._num_unreported:
                    self._num_unreported = 0
                    structlog.get_logger().warning("log lines dropped", count=num_dropped)
                self._changed.notify_all()
            time.sleep(_PAUSE_S)

    def _write(self, data: bytes) -> None:
        """Not through sys.stderr, whose lock a blocked write would hold while Python tries to exit."""
        while data:
            try:
                data = data[os.write(_STDERR, data) :]
            except BlockingIOError:
                select.select([], [_STDERR], [])
            except OSError:
                self.dropped_lines.inc(data.count(b"\n"))
                return
