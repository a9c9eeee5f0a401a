"""A compiler that hangs or crashes costs only the request that it was working on."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGSEGV

import psutil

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


def test_idle_workers_that_are_killed_cost_nothing(llama):
    llama.answer(ORDINARY)
    pids = llama.status["guard_pids"]
    for pid in pids:
        os.kill(pid, SIGKILL)
    assert llama.answer(ORDINARY)["choices"][0]["message"]["content"] == "yes"
    assert set(llama.status["guard_pids"]) - set(pids)
