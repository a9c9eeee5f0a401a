"""What the log looks like on a terminal and in a file."""

import contextlib
import json
import os
import pty
import subprocess
import sys

SCRIPT = r"""
import structlog
from selfright.cli.logs import configure_logs

configure_logs()
structlog.get_logger().error("engine fault", cause="a\x1b]0;title\x07\nb", last_output=["one", "two\x1b[2J"])
"""


def test_a_file_gets_one_json_object_a_line():
    result = subprocess.run([sys.executable, "-P", "-c", SCRIPT], capture_output=True, text=True, check=True)
    [record] = map(json.loads, result.stderr.splitlines())
    assert (record["level"], record["event"]) == ("error", "engine fault")
    assert record["cause"] == "a\x1b]0;title\x07\nb"


def test_a_terminal_gets_readable_lines_that_no_text_can_drive():
    screen, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-P", "-c", SCRIPT], stderr=terminal, env=os.environ | {"NO_COLOR": "1"}, check=True
    )
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # how Linux ends a terminal
        while part := file.read(4096):
            shown += part
    first, *rest = shown.decode().removeprefix("\r\x1b[J").splitlines()
    assert first.isprintable()
    assert r"cause=a\x1b]0;title\x07\nb" in first
    assert rest == ["    | one", r"    | two\x1b[2J"]
