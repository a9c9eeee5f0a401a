"""A process that imports torch, transformers and Selfright once, and forks each command that a test runs.

It is run as a script by `support/commands.py`, and ends when that side closes its standard input.
A command that starts another of our programs, as the gateway starts the launcher, forks that one from itself.
So every process has its usual parent, session, descriptors and signals.
"""

import asyncio
import atexit
import contextlib
import gc
import importlib
import json
import logging
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import partial
from unittest import mock

import setproctitle

from selfright.cli.launcher.main import prepare
from selfright.cli.main import COMMANDS, main
from selfright.contract.launching import Prepare
from selfright.contract.settings import Settings

_MAIN, _LAUNCHER = main.__module__, prepare.__module__
_MAX_ORDER_BYTES = 2**20


def _preload(model):
    """Loads one model as a launcher does, since transformers and the kernels import much on first use."""
    setproctitle.getproctitle()  # it finds the room for a title only while the environment is untouched
    prepare(Prepare(Settings(model=model, device="cpu"), ("guard", "engine")), lambda stage: None)
    for name in COMMANDS:
        importlib.import_module(f"selfright.cli.{name}")
    gc.collect()
    gc.freeze()


def _fork_on_request(connection):
    connection.send(b"ready")
    while True:
        order, streams, _, _ = socket.recv_fds(connection, _MAX_ORDER_BYTES, 3)
        if not order:
            return
        connection.send(_fork_orphan(json.loads(order), streams))
        for fd in streams:
            os.close(fd)


def _fork_orphan(order, streams):
    """Gives its pid once the process in between has ended, and the test has so become its parent."""
    reader, writer = os.pipe()
    if (between := os.fork()) == 0:
        if pid := os.fork():
            os.write(writer, b"%d" % pid)
            os._exit(0)
        for number, fd in enumerate(streams):
            os.dup2(fd, number)
        for fd in (*streams, reader, writer):
            os.close(fd)
        os.chdir(order["cwd"])
        _run_as_main(_MAIN, order["argv"][1:], order["env"], order["constants"])
    os.waitpid(between, 0)
    os.close(writer)
    with open(reader, "rb", buffering=0) as file:
        return file.read(32)


def _fork_our_programs():
    """`Popen` sets a child up as usual, but our own programs then run in it instead of being executed."""
    initialize = subprocess.Popen.__init__

    def fork_or_execute(self, command, **options):
        if command[:3] == [sys.executable, "-P", "-m"] and command[3] in (_MAIN, _LAUNCHER):
            environment = dict(options.get("env") or os.environ)
            options["preexec_fn"] = partial(_become, command, environment, options.get("pass_fds", ()))
        initialize(self, command, **options)

    subprocess.Popen.__init__ = fork_or_execute


def _become(command, environment, kept_fds):
    """Drops what `exec` would have dropped of the parent."""
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    # `Popen` has reset these two, which a new Python would ignore again.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    # The numbers stay taken, since the parent's objects, and libuv at each fork, may still close them.
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, null, *kept_fds}:
        os.dup2(null, fd, inheritable=False)
    atexit._clear()
    asyncio._set_running_loop(None)
    logging.root.handlers.clear()
    logging.captureWarnings(False)
    gc.enable()
    _run_as_main(command[3], command[4:], environment, constants={})


def _run_as_main(module, arguments, environment, constants):
    """As `python -m` does. It never returns."""
    exit_code = 1
    try:
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        for name, value in constants.items():
            mock.patch(f"selfright.{name}", value).start()
        sys.argv = [module, *arguments]
        sys.orig_argv = [sys.executable, "-P", "-m", *sys.argv]
        sys.modules.pop(module, None)
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        exit_code = 0
    except SystemExit as ending:
        exit_code = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        os._exit(exit_code)


if __name__ == "__main__":
    _preload(sys.argv[1])
    _fork_our_programs()
    _fork_on_request(socket.socket(fileno=0))
    os._exit(0)  # unloading torch takes a second
