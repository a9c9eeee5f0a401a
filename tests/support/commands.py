"""Runs the `selfright` command as a child of the tests, without the seconds that importing torch takes.

    result = run("check", model)
    with start("serve", model, stderr=subprocess.PIPE) as process: ...

The process is a fork of `support/preloaded.py`. `is_cold=True` starts the installed script instead. Tests
need that to see what a process imports, or what its memory and /proc's `environ` hold.
"""

import atexit
import ctypes
import functools
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from support.checkpoints import checkpoint

SELFRIGHT = str(Path(sys.executable).with_name("selfright"))
PATIENCE_S = 240  # only ever reached by a test that fails

# A fork cannot honour a change to these variables, so a test that sets one gets a cold start.
_READ_AT_IMPORT = ("PYTHON", "OMP_", "OPENBLAS_", "MKL_", "NUMBA_", "HF_", "TRANSFORMERS_", "SPT_", "LD_")
_FIRST_ENVIRONMENT = dict(os.environ)
_NO_BARS = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # as for a command whose output is captured
_PR_SET_CHILD_SUBREAPER = 36
_one_fork_at_a_time = threading.Lock()


def start(*arguments, env=None, is_cold=False, constants=None, **options):
    """A `Popen`. `env` adds to this process's environment. `options` are `cwd`, `text` and the streams.

    `constants` replaces module constants in the command and its forks, so that a test need not wait for a
    real timeout: `{"cli.server.hand_over._LINGER_S": 0.5}`.
    """
    environment = os.environ | (env or {})
    changed = {name for name, _ in environment.items() ^ _FIRST_ENVIRONMENT.items()}
    is_cold = is_cold or sys.platform != "linux" or any(name.startswith(_READ_AT_IMPORT) for name in changed)
    assert not (is_cold and constants), "only a fork's constants can be replaced"
    popen = subprocess.Popen if is_cold else functools.partial(_ForkedPopen, constants or {})
    return popen([SELFRIGHT, *map(str, arguments)], env=environment, **options)


def run(*arguments, timeout=PATIENCE_S, **options):
    """A `CompletedProcess`, with its output as text."""
    with start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class _ForkedPopen(subprocess.Popen):
    def __init__(self, constants, command, **options):
        self._constants = constants
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [own if fd == -1 else fd for own, fd in enumerate([ends[0], ends[3], ends[5]])]
        order = {"argv": given["args"], "env": given["env"], "cwd": str(given["cwd"] or os.getcwd())}
        self.pid = _fork(order | {"constants": self._constants}, streams)
        self._child_created = True
        self._close_pipe_fds(*ends)


def _fork(order, streams):
    """The fork starts as an orphan, which this process adopts, so that it can be waited for."""
    prctl = ctypes.CDLL(None).prctl
    with _one_fork_at_a_time:
        connection = _preloaded()
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(connection, [json.dumps(order).encode()], streams)
            return int(connection.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@functools.cache
def _preloaded():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("preloaded.py"), checkpoint("idefics3")]
        process = subprocess.Popen(command, stdin=theirs, env=_FIRST_ENVIRONMENT | _NO_BARS)
    atexit.register(process.wait)
    atexit.register(ours.close)
    assert ours.recv(32) == b"ready", "the preloaded process failed; see its standard error"
    return ours
