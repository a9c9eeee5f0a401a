"""A guard worker's main loop. Image decoders and grammar compilers can crash or hang, so they run here."""

import contextlib
import resource
import socket
import traceback
from collections.abc import Sequence

import psutil

from ..contract.checks import Attempting, Check, FromGuard, Idle, NeedsImages, Permission, ToGuard
from ..contract.errors import Code, Problem, Refusal
from ..contract.frames import Channel
from .apis.spec import ApiSpec
from .guard import Guard
from .images.attachments import MissingImages

_MEMORY_CAP_BYTES = 4 * 2**30


class _Dropped(BaseException):
    """The gateway withheld permission. It is no Exception, so that no guard catches it as bad input."""


def run_worker(guard: Guard, apis: Sequence[ApiSpec], sock: socket.socket) -> None:
    # macOS does not take this limit.
    with contextlib.suppress(ValueError, OSError):
        cap = psutil.Process().memory_info().vms + _MEMORY_CAP_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    channel = Channel(sock, ToGuard | Permission)
    with contextlib.suppress(EOFError, ConnectionError):
        channel.send(Idle())
        while True:
            channel.send(_answer(guard, apis, channel.receive(), channel))


def _answer(guard: Guard, apis: Sequence[ApiSpec], task: ToGuard, channel: Channel) -> FromGuard:
    def announce(attempt: Attempting) -> None:
        channel.send(attempt)
        if not channel.receive().is_granted:
            raise _Dropped

    try:
        if isinstance(task, Check):
            return guard.check(task, apis, announce)
        return guard.verify(task, announce)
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
