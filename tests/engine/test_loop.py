"""The engine's loop and scheduler, over a device that has no memory left."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from selfright.contract.jobs import Job
from selfright.contract.model import Capacity
from selfright.engine import loop
from selfright.engine.scheduling.budget import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence


@pytest.mark.parametrize("num_choices", [1, 64])
def test_the_pauses_for_memory_do_not_grow_with_the_number_of_choices(monkeypatch, num_choices):
    pauses = []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pauses.append))
    scheduler = Scheduler(Capacity(4, 1000), 2, Budget(512, 64), SchedulerConfig(64))
    runner, canary = Mock(), Mock()
    runner.model.device = torch.device("cpu")
    runner.run.side_effect = torch.OutOfMemoryError("out of memory")
    runner.flops.return_value = 0
    engine = loop.EngineLoop(Mock(), Mock(__len__=lambda _: 0), scheduler, runner, canary)
    for number in range(num_choices):
        scheduler.add(Sequence(number, Job(prompt_ids=[0], seed=0, max_tokens=9)))
    for _ in range(1000):
        engine._run(scheduler.schedule())
        if canary.check.called:  # it is about to convict
            break
    assert canary.check.called
    assert 1 < sum(pauses) < 2
