"""Logs: readable on a terminal, and one JSON object a line anywhere else."""

import logging
import sys

import structlog
from aiohttp.http import HttpProcessingError


def configure_logs() -> None:
    processors: list[structlog.typing.Processor] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        # repr keeps a caller's text from driving the terminal; a plain traceback shows no local values.
        console = structlog.dev.ConsoleRenderer(
            repr_native_str=True, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), console]
    else:
        stamp = structlog.processors.TimeStamper("iso")
        processors += [stamp, structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(processors, logger_factory=lambda: _Stderr(), cache_logger_on_first_use=True)
    logging.basicConfig(level=logging.WARNING, handlers=[_Forwarder()], force=True)
    logging.captureWarnings(True)


class _Stderr:
    """A log that has gone, such as a closed pipe, must not take requests with it."""

    def info(self, line: str) -> None:
        try:
            sys.stderr.write(line + "\n")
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
