"""A real `selfright serve` on a free loopback port, and the ways in which tests talk to it."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time

import openai
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from support.commands import PATIENCE_S, start
from support.commands import SELFRIGHT as SELFRIGHT
from support.engines import engine_flags

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def wait_for(condition, what="a condition"):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """Use it in a `with`. `is_ready=False` returns as soon as the port is open. The rest is for `start`."""

    def __init__(self, model, *flags, is_ready=True, key=None, port=0, **options):
        arguments = ["serve", model, *engine_flags(), *flags, "--port", port]
        self.process = start(
            *arguments, stderr=subprocess.PIPE, cwd=tempfile.gettempdir(), text=True, **options
        )
        self.lines = []
        self.key = key
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stderr), daemon=True)
        self._reader.start()
        try:
            self.url = self.wait_for_log("listening")["url"]
            if is_ready:
                self.wait_for_log("ready")
        except BaseException:
            self.stop()
            raise
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.kill()
        self.wait_for_exit()

    def wait_for_exit(self):
        exit_code = self.process.wait(PATIENCE_S)
        self._reader.join(PATIENCE_S)
        self.process.stderr.close()
        return exit_code

    @property
    def address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])

    def logged(self, event):
        records = [json.loads(line) for line in list(self.lines) if line.startswith("{")]
        return [record for record in records if record["event"] == event]

    def wait_for_log(self, event):
        def found():
            has_ended = not self._reader.is_alive()
            records = self.logged(event)
            assert records or not has_ended, "the server exited:\n" + "".join(self.lines)
            return records

        return wait_for(found, f"the log to say {event!r}")[0]

    def records_of(self, request_id):
        """The log's records of a request, once there is one."""

        def found():
            return [json.loads(line) for line in list(self.lines) if f'"request_id": "{request_id}"' in line]

        return wait_for(found, f"the log to name {request_id}")

    def request(self, method, route, headers=None, **options):
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        return requests.request(method, self.url + route, headers=headers, timeout=PATIENCE_S, **options)

    def get(self, route, **options):
        return self.request("GET", route, **options)

    def post(self, route, body=None, **options):
        return self.request("POST", route, json=body, **options)

    def generate(self, body, **options):
        """The response to a chat or a plain completion, whichever the body is."""
        return self.post("/v1/chat/completions" if "messages" in body else "/v1/completions", body, **options)

    def answer(self, body):
        response = self.generate(body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, body, status=400):
        response = self.generate(body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def stream(self, body):
        """The events of a stream, as they come."""
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self.generate(streamed, stream=True) as response:
            assert response.status_code == 200, response.text
            for line in response.iter_lines(chunk_size=None):
                if line == b"data: [DONE]":
                    return
                if line:
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream ended without [DONE]")

    @property
    def status(self):
        return self.get("/status").json()

    @property
    def restarts(self):
        return sum(engine["restarts"] for engine in self.status["engines"])

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def inject(self, kind, seed=None):
        self.post("/admin/faults", {"kind": kind, "seed": seed}).raise_for_status()

    def disarm(self):
        self.request("DELETE", "/admin/faults").raise_for_status()

    def engine_pids(self, engine=0):
        """Waits until that engine is ready."""

        def ready():
            entry = self.status["engines"][engine]
            return entry["state"] == "ready" and not any(map(is_gone, entry["pids"])) and entry["pids"]

        return wait_for(ready, "a ready engine")

    def standby_pids(self, engine=0):
        """Waits until that engine and its standby are ready. Empty if the server keeps no standby."""
        self.engine_pids(engine)
        if self.status["engines"][engine]["standby"] is None:
            return []

        def ready():
            entry = self.status["engines"][engine]
            pids = entry["standby"]["pids"]
            is_ready = entry["state"] == entry["standby"]["state"] == "ready"
            return is_ready and not any(map(is_gone, entry["pids"] + pids)) and pids

        return wait_for(ready, "a ready standby")

    def kill_engine(self, number=signal.SIGKILL, engine=0, rank=0):
        pid = self.engine_pids(engine)[rank]
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
        wait_for(lambda: is_gone(pid), "the engine to be gone")

    @contextlib.contextmanager
    def frozen(self):
        """The engine stands still meanwhile."""
        (pid,) = self.engine_pids()
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def wait_until_idle(self):
        """No request, no queue and no page in use."""
        names = ("running", "waiting", "slots_taken", "cache_usage")
        wait_for(lambda: not any(map(self.status["load"].get, names)), "the gauges to return to zero")
