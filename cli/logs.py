"""Logs: readable on a terminal, and one JSON object a line anywhere else."""

import logging
import os
import sys

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict


def configure_logs() -> None:
    processors: list[structlog.typing.Processor] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"),
            pad_event_to=18,
            pad_level=False,
            sort_keys=False,
            exception_formatter=structlog.dev.plain_traceback,  # which shows no local values
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), _for_terminal, console]
    else:
        stamp = structlog.processors.TimeStamper("iso")
        processors += [stamp, structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(processors, logger_factory=lambda: _Stderr(), cache_logger_on_first_use=True)
    logging.basicConfig(level=logging.WARNING, handlers=[_Forwarder()], force=True)
    logging.captureWarnings(True)


def _for_terminal(logger: object, method: str, record: EventDict) -> EventDict:
    """A caller's text cannot drive the terminal, and an engine's last words get a line each."""
    last_output = record.pop("last_output", None)
    record = {name: _printable(value) if isinstance(value, str) else value for name, value in record.items()}
    if last_output:
        record["stack"] = "\n".join(f"    | {_printable(line)}" for line in last_output)
    return record


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _Stderr:
    """A log that has gone, such as a closed pipe, must not take requests with it."""

    def __init__(self) -> None:
        # A progress bar or a ^C may have left the cursor in the middle of a line.
        self._line_start = "\r\x1b[J" if sys.stderr.isatty() else ""

    def info(self, line: str) -> None:
        try:
            sys.stderr.write(f"{self._line_start}{line}\n")
        except (OSError, ValueError):
            return

    warning = error = exception = info


class _Forwarder(logging.Handler):
    """For the records of libraries."""

    def emit(self, record: logging.LogRecord) -> None:
        log, error = structlog.get_logger(), record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            # Its message quotes the request, which may hold a key.
            log.warning("malformed HTTP request", kind=type(error).__name__)
        else:
            log.warning(record.getMessage(), source=record.name, exc_info=error or False)
