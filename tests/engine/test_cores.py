"""The engine's thread count follows the cores that other programs leave free."""

import subprocess
import sys

import pytest
import torch

from selfright.engine.device import cores
from support.server import wait_for


@pytest.fixture
def eight_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    yield cores.Threads()
    torch.set_num_threads(before)


def test_threads_give_way_to_other_programs_and_come_back(monkeypatch, eight_threads):
    usage = cores.CpuUsage(at_s=-1000, others_s=0, num_cores=10)
    monkeypatch.setattr(cores, "_measure_usage", lambda: usage)

    def threads_after_a_second(num_busy_cores, *, is_busy=True):
        nonlocal usage
        usage = usage._replace(at_s=usage.at_s + 1, others_s=usage.others_s + num_busy_cores)
        eight_threads.adapt(is_busy=is_busy)
        return torch.get_num_threads()

    assert [threads_after_a_second(busy) for busy in (0, 2.3, 4, 10, 0)] == [8, 8, 6, 1, 8]
    assert [threads_after_a_second(10, is_busy=False), threads_after_a_second(10)] == [8, 8]

    # A standby's start is given a core at once, and is not held against the engine afterwards.
    eight_threads.spare_core(is_spared=True)
    assert [threads_after_a_second(busy) for busy in (0, 5)] == [7, 7]
    for _ in range(2):
        eight_threads.spare_core(is_spared=False)
        assert threads_after_a_second(5) == 8


def test_the_work_of_another_process_is_seen():
    before = cores._measure_usage()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            wait_for(lambda: cores._measure_usage().others_s > before.others_s + 0.2)
            assert other.poll() is None
        finally:
            other.kill()
