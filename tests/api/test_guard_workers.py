"""A check that is slow, hangs or crashes costs only its own request."""

import base64
import contextlib
import io
import json
import os
import select
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from signal import SIGKILL, SIGSEGV, SIGSTOP

import psutil
from PIL import Image

from support.replies import chat
from support.server import is_gone, wait_for

# Its automaton has 2**40 states, and Outlines builds them all.
ENDLESS = chat("Hi", guided_regex="(a|b)*a(a|b){40}", guided_decoding_backend="outlines")
ORDINARY = chat("Hi", guided_choice=["yes"])


def work_s(server):
    times = {}
    for pid in server.status["guard_pids"]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times[pid] = psutil.Process(pid).cpu_times().user
    return times


def busy_workers(server, before):
    return [pid for pid, used_s in work_s(server).items() if used_s > before.get(pid, 0) + 0.3]


def test_a_compiler_that_hangs_is_ended_while_others_are_served(llama):
    before = work_s(llama)
    with ThreadPoolExecutor() as pool:
        refusal = pool.submit(llama.refusal, ENDLESS)
        (pid,) = wait_for(lambda: busy_workers(llama, before), "the compiler to start")
        llama.answer(ORDINARY)
        assert not refusal.done()
        error = refusal.result()
    assert (error["code"], error["param"]) == ("invalid_schema", "guided_regex")
    assert "more than 10 s" in error["message"]
    wait_for(lambda: is_gone(pid), "the worker to be ended")


def test_a_compiler_that_keeps_crashing_costs_its_request(llama):
    before = work_s(llama)
    with ThreadPoolExecutor() as pool:
        refusal = pool.submit(llama.refusal, ENDLESS)

        def crash_whoever_compiles():
            for pid in busy_workers(llama, before):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, SIGSEGV)
            return refusal.done()

        wait_for(crash_whoever_compiles, "the refusal")
    assert refusal.result()["code"] == "invalid_schema"
    assert "crashed" in refusal.result()["message"]


@contextlib.contextmanager
def unanswered(server, body, count):
    """The sockets of callers who wait, and who hang up afterwards."""
    with contextlib.ExitStack() as stack:
        sockets = []
        for _ in range(count):
            caller = stack.enter_context(
                contextlib.closing(HTTPConnection(server.url.removeprefix("http://")))
            )
            caller.request(
                "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            sockets.append(caller.sock)
        wait_for(
            lambda: server.status["load"]["slots_taken"] >= count or answered(sockets), "all to be let in"
        )
        yield sockets
    server.wait_until_idle()


def answered(sockets):
    return select.select(sockets, [], [], 0)[0]


def test_text_and_simple_constraints_do_not_wait_behind_small_costly_schemas(llama):
    with unanswered(llama, ENDLESS, 12) as costly:
        llama.answer(chat("Hi", max_tokens=1))
        assert not answered(costly)
        llama.answer(ORDINARY)  # which is checked again when it is finished
        assert len(answered(costly)) <= 4


def test_text_does_not_wait_behind_small_files_of_many_pixels(mllama):
    Image.new("1", (5000, 5000)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    body = chat([{"type": "image_url", "image_url": {"url": url}}], max_tokens=1)
    mllama.answer(chat("Hi", max_tokens=1))
    with unanswered(mllama, body, 12) as costly:
        mllama.post("/tokenize", {"prompt": "Hi"}).raise_for_status()
        assert len(answered(costly)) < 4


def test_stopped_workers_are_replaced_whether_idle_or_not(llama):
    pids = llama.status["guard_pids"]
    for pid in pids:
        os.kill(pid, SIGSTOP)
    llama.answer(ORDINARY)
    wait_for(lambda: all(map(is_gone, pids)), "the workers that got no task to be ended too")


def test_a_worker_that_a_huge_prompt_has_swollen_is_replaced(llama):
    before = len(llama.logged("guard worker replaced"))
    llama.answer(chat("a b " * 2**20, truncate_prompt_tokens=8, max_tokens=1))
    (record,) = wait_for(lambda: llama.logged("guard worker replaced")[before:], "the replacement")
    wait_for(lambda: is_gone(record["pid"]), "the worker to be ended")
    llama.answer(ORDINARY)


def test_idle_workers_that_are_killed_cost_nothing(llama):
    llama.answer(ORDINARY)
    pids = llama.status["guard_pids"]
    for pid in pids:
        os.kill(pid, SIGKILL)
    assert llama.answer(ORDINARY)["choices"][0]["message"]["content"] == "yes"
    assert set(llama.status["guard_pids"]) - set(pids)
