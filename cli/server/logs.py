"""Logs: readable on a terminal, and one JSON object a line anywhere else."""

import logging
import os
import sys
import traceback

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict

from .log_writer import LogWriter


def configure_logs() -> LogWriter:
    processors: list[structlog.typing.Processor] = [structlog.processors.add_log_level, _without_messages]
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"),
            pad_event_to=18,
            pad_level=False,
            sort_keys=False,
        )
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), _for_terminal, console]
    else:
        processors += [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    writer = LogWriter()
    structlog.configure(processors, logger_factory=lambda: writer, cache_logger_on_first_use=True)
    logging.basicConfig(level=logging.WARNING, handlers=[_Forwarder()], force=True)
    logging.captureWarnings(True)
    return writer


def _without_messages(logger: object, method: str, record: EventDict) -> EventDict:
    """An exception is logged as its frames and its type, since its message may quote a prompt."""
    given = record.pop("exc_info", None)
    if error := sys.exception() if given is True else given:
        record["exception"] = _traceback_of(error)
    return record


def _traceback_of(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    reason = f": {os.strerror(error.errno)}" if isinstance(error, OSError) and error.errno else ""
    members = error.exceptions[:1] if isinstance(error, BaseExceptionGroup) else ()
    return "\n".join([f"{frames}{type(error).__name__}{reason}", *map(_traceback_of, members)])


def _for_terminal(logger: object, method: str, record: EventDict) -> EventDict:
    """A caller's text cannot drive the terminal. A traceback or an engine's output keeps its lines."""
    last_output = record.pop("last_output", None) or record.pop("exception", "").splitlines()
    record = {name: _printable(value) if isinstance(value, str) else value for name, value in record.items()}
    if last_output:
        record["stack"] = "\n".join(f"    | {_printable(line)}" for line in last_output)
    return record


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _Forwarder(logging.Handler):
    """For the records of libraries."""

    def emit(self, record: logging.LogRecord) -> None:
        log, error = structlog.get_logger(), record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            # Its message quotes the request, which may hold a key.
            log.warning("malformed HTTP request", kind=type(error).__name__)
        else:
            # After its first line, asyncio's report of an exception quotes the exception's message.
            message = record.getMessage().partition("\n")[0] if error else record.getMessage()
            log.warning(message, source=record.name, exc_info=error)
