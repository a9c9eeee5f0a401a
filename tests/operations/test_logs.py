"""What the log looks like on a terminal and in a file, and what happens if nobody reads it."""

import contextlib
import http.client
import json
import os
import pty
import re
import subprocess
import sys

from support import commands
from support.checkpoints import checkpoint
from support.commands import PATIENCE_S

SCRIPT = r"""
import structlog
from selfright.cli.server.logs import configure_logs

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


def logged_by(script):
    command = [sys.executable, "-P", "-c", SCRIPT + script]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return [json.loads(line) for line in result.stderr.splitlines()[1:]]


def test_an_exception_is_logged_without_its_message():
    records = logged_by("""
import asyncio

async def fail():
    raise KeyError("PRIVATE".lower())

async def main():
    try:
        await fail()
    except KeyError:
        structlog.get_logger().exception("request failed")
    asyncio.create_task(fail())
    await asyncio.sleep(0.01)

asyncio.run(main())
""")
    assert [record["event"] for record in records] == ["request failed", "Task exception was never retrieved"]
    assert all(re.search(r"in fail\n.*KeyError$", record["exception"], re.DOTALL) for record in records)
    assert "private" not in json.dumps(records)


def test_a_burst_just_before_the_exit_is_written_whole_and_in_order():
    records = logged_by("for number in range(3000): structlog.get_logger().info('line', number=number)")
    assert [record["number"] for record in records] == list(range(3000))


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit_and_its_losses_are_counted():
    arguments = ["serve", checkpoint("llama"), "--port", "0", "--disable-log-requests"]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(commands.start(*arguments, stderr=subprocess.PIPE))
        stack.callback(process.kill)
        records = map(json.loads, process.stderr)
        url = next(record["url"] for record in records if record["event"] == "listening")
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE_S)
        stack.callback(connection.close)

        def get(route):
            connection.request("GET", route, headers={"X-Request-Id": "x" * 128})
            response = connection.getresponse()
            return response.status, response.read().decode()

        def overflow():
            assert {get("/" + "%F0%9F%8C%8A" * 128)[0] for _ in range(1000)} == {404}  # 1.8 kB a record
            return float(re.search(r"\nselfright_log_lines_dropped_total (.*)", get("/metrics")[1])[1])

        num_dropped = overflow()
        assert num_dropped > 0
        assert get("/health/live")[0] == 200
        assert (
            next(record["count"] for record in records if record["event"] == "log lines dropped")
            >= num_dropped
        )
        assert overflow() > num_dropped
        process.terminate()
        assert process.wait(PATIENCE_S) == 0
