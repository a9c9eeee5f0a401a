"""The launcher's own side. It imports the libraries and loads the weights once, and then forks on request.

It must stay safe to fork: it never touches CUDA and starts no thread pool.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import NoReturn, cast

from setproctitle import setproctitle

from ...contract.errors import StartupError
from ...contract.frames import Channel
from ...contract.launching import Fork, Forked, Prepare, Prepared, Progress, Reap, Reaped, Role, ToLauncher
from ...contract.messages import CannotStart
from ...contract.model import ModelCard
from ...contract.settings import Settings
from . import lifeline

Roles = Mapping[Role, Callable[[socket.socket], None]]
Preparer = Callable[[Prepare, Callable[[str], None]], tuple[ModelCard, Roles]]

STACK_SIGNAL = signal.SIGUSR1
_SPAWNED = "spawned"


def main(prepare: Preparer) -> None:
    """The arguments are descriptors, as `launcher.py` and `_spawn` pass them."""
    if sys.argv[1] == _SPAWNED:
        _run_spawned(prepare, cast(Role, sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    control_fd, fd_socket_fd, lifeline_fd = own_fds = [int(argument) for argument in sys.argv[1:]]
    for fd in own_fds:
        os.set_inheritable(fd, False)  # a spawned child that held one would hide the launcher's death
    lifeline.hold(lifeline_fd)
    setproctitle("selfright launcher")
    control = Channel(socket.socket(fileno=control_fd), ToLauncher)
    fd_socket = socket.socket(fileno=fd_socket_fd)
    with contextlib.suppress(EOFError, ConnectionError):
        order = control.receive()
        try:
            card, roles = prepare(order, lambda stage: control.send(Progress(stage)))
        except StartupError as error:
            control.send(CannotStart(str(error)))
            return
        is_forking = forks(order.settings)
        del order  # it may hold the hub token
        # Collecting would touch, and so copy, every inherited object.
        gc.collect()
        gc.freeze()
        control.send(Prepared(card))
        while True:
            match control.receive():
                case Fork(role):
                    _, fds, _, _ = socket.recv_fds(fd_socket, 1, 3)
                    pid = _fork(role, roles, fds, own_fds) if is_forking else _spawn(role, fds)
                    for fd in fds:
                        os.close(fd)
                    control.send(Forked(pid))
                case Reap(pid):
                    found, status = os.waitpid(pid, os.WNOHANG)
                    control.send(Reaped(os.waitstatus_to_exitcode(status) if found else None))


def forks(settings: Settings) -> bool:
    method = settings.start_method
    return method == "fork" or (method == "auto" and sys.platform == "linux")


def _fork(role: Role, roles: Roles, fds: list[int], own_fds: list[int]) -> int:
    if (pid := os.fork()) == 0:
        _run_forked(role, roles, fds, own_fds)
    return pid


def _run_forked(role: Role, roles: Roles, fds: list[int], own_fds: list[int]) -> NoReturn:
    channel_fd, lifeline_fd, output_fd = fds
    for fd in own_fds:
        os.close(fd)
    for standard_fd in (1, 2):
        os.dup2(output_fd, standard_fd)
    os.close(output_fd)
    _run_child(role, lambda _: roles, channel_fd, lifeline_fd)


def _spawn(role: Role, fds: list[int]) -> int:
    """Where forking is unsafe, a new interpreter prepares its one role by itself."""
    channel_fd, lifeline_fd, output_fd = fds
    command = [*sys.orig_argv[: -len(sys.argv) + 1], _SPAWNED, role, str(channel_fd), str(lifeline_fd)]
    for fd in (channel_fd, lifeline_fd):
        os.set_inheritable(fd, True)
    outputs = [(os.POSIX_SPAWN_DUP2, output_fd, standard_fd) for standard_fd in (1, 2)]
    return os.posix_spawn(sys.executable, command, os.environ, file_actions=outputs)


def _run_spawned(prepare: Preparer, role: Role, channel_fd: int, lifeline_fd: int) -> NoReturn:
    def get_roles(sock: socket.socket) -> Roles:
        return prepare(Channel(sock, Prepare).receive(), lambda stage: None)[1]

    _run_child(role, get_roles, channel_fd, lifeline_fd)


def _run_child(
    role: Role, get_roles: Callable[[socket.socket], Roles], channel_fd: int, lifeline_fd: int
) -> NoReturn:
    exit_code = 1
    try:
        lifeline.hold(lifeline_fd)
        setproctitle(f"selfright {role}")
        faulthandler.enable()
        faulthandler.register(STACK_SIGNAL)
        sock = socket.socket(fileno=channel_fd)
        get_roles(sock)[role](sock)
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # No interpreter shutdown: it could wait on a broken device, or return into the launcher's loop.
        os._exit(exit_code)
