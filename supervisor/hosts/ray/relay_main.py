"""The relay's entry point. The gateway imports this module to start it, and must not import Ray."""

import contextlib
import os
import socket
import sys
import traceback

from setproctitle import setproctitle

from ...processes import lifeline


def main() -> None:
    channel_fd, lifeline_fd = map(int, sys.argv[1:])
    lifeline.hold(lifeline_fd)
    try:
        from .relay import Relay

        setproctitle("selfright relay")
        with contextlib.suppress(EOFError, ConnectionError):
            Relay(socket.socket(fileno=channel_fd)).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # Ray's own shutdown would wait for a cluster that may have gone


if __name__ == "__main__":
    main()
