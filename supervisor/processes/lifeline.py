"""How no child outlives the gateway, even if the gateway gets SIGKILL and the child is stopped or hung.

Each child holds the reading end of a pipe whose only writing end is the gateway's. On Linux the kernel
itself sends SIGKILL when that end closes. The child leads a process group, so the signal also ends whatever
it has started, such as compilers.
"""

import ctypes
import fcntl
import os
import select
import signal
import sys
import threading

_PR_SET_CHILD_SUBREAPER = 36


def hold(lifeline: int) -> None:
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    if sys.platform != "linux":
        threading.Thread(target=_exit_when_cut, args=(lifeline, None), daemon=True).start()
        return
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    _exit_when_cut(lifeline, 0)


def adopt_orphans() -> None:
    """If the launcher dies, its children become this process's, and so can still be reaped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _exit_when_cut(lifeline: int, timeout_ms: int | None) -> None:
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(timeout_ms):
        os._exit(1)
