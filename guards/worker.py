"""A guard worker's life. Decoders and compilers crash and hang, so this process is made to be killed."""

import contextlib
import resource
import socket
import traceback

import psutil

from ..contract.checks import Attempting, Check, FromGuard, Idle, NeedsImages, Permission, ToGuard
from ..contract.errors import Code, Problem, Refusal
from ..contract.frames import Channel
from .guard import Guard
from .images.attachments import MissingImages

_MEMORY_CAP_BYTES = 4 * 2**30


class _Dropped(BaseException):
    """Not an Exception, which the guards would take for a fault of the input."""


def run_worker(guard: Guard, sock: socket.socket) -> None:
    # macOS does not take this limit.
    with contextlib.suppress(ValueError, OSError):
        cap = psutil.Process().memory_info().vms + _MEMORY_CAP_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    channel = Channel(sock, ToGuard | Permission)
    with contextlib.suppress(EOFError, ConnectionError):
        channel.send(Idle())
        while True:
            channel.send(_answer(guard, channel.receive(), channel))


def _answer(guard: Guard, task: ToGuard, channel: Channel) -> FromGuard:
    def announce(attempt: Attempting) -> None:
        channel.send(attempt)
        if not channel.receive().is_granted:
            raise _Dropped

    try:
        return guard.check(task, announce) if isinstance(task, Check) else guard.verify(task, announce)
    except _Dropped:
        return Idle()
    except MissingImages as missing:
        return NeedsImages(missing.params_by_url)
    except Refusal as refusal:
        return refusal.problem
    except RecursionError:
        return Problem(Code.INVALID_VALUE, "The request is nested too deeply; flatten it.")
    except MemoryError:
        limit = _MEMORY_CAP_BYTES // 2**30
        return Problem(
            Code.REQUEST_TOO_LARGE, f"Checking the request took over {limit} GiB; send a smaller one."
        )
    except Exception as error:
        # The frames but not the message, which may quote the prompt.
        traceback.print_tb(error.__traceback__)
        return Problem(
            Code.INTERNAL_ERROR, f"Checking the request raised {type(error).__name__}; please report it."
        )
