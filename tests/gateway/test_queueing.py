"""The queue's clock and readiness, with a supervisor whose figures the test sets."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from selfright.contract.errors import Code, Refusal
from selfright.contract.settings import Settings
from selfright.gateway.monitoring.recovery_times import RecoveryTimes
from selfright.gateway.service import Service
from selfright.supervisor.supervisor import Supervisor

LIMIT_S = 0.1


class SetSupervisor(Supervisor):
    outage_s = 0.0


def open_service():
    service = Service(Settings(queue_timeout=LIMIT_S), None, SetSupervisor([], RecoveryTimes()))
    service.guards = SimpleNamespace(outage_s=0.0)
    service.open(SimpleNamespace(limits=SimpleNamespace(max_num_seqs=1)))
    return service


async def wait_in_vain(service):
    with pytest.raises(Refusal) as raised:
        async with service.queueing("an engine"):
            await asyncio.Event().wait()
    return raised.value.problem


def test_the_clock_stands_still_during_a_recovery_and_the_message_names_it():
    async def run():
        service = open_service()
        began_at, waiting = time.monotonic(), asyncio.create_task(wait_in_vain(service))
        await asyncio.sleep(0)
        service.supervisor.recovering_s += 1
        problem = await waiting
        assert time.monotonic() - began_at >= 1
        assert problem.code == Code.ENGINE_UNAVAILABLE
        assert "engine faults took 1.0 s" in problem.message
        assert "Other requests" not in problem.message

        problem = await wait_in_vain(service)
        assert problem.code == Code.OVERLOADED
        assert "faults" not in problem.message

    asyncio.run(run())


def test_an_outage_that_does_not_end_ends_the_wait():
    async def run():
        service = open_service()
        waiting = asyncio.create_task(wait_in_vain(service))
        await asyncio.sleep(0)
        service.supervisor.outage_s = service.supervisor.recovering_s = 300
        async with asyncio.timeout(60):
            assert "The server is unavailable" in (await waiting).message

    asyncio.run(run())


@pytest.mark.parametrize(
    ("start_s", "outage_s", "state"),
    [(0.2, 4, "recovering"), (0.2, 6, "unavailable"), (9, 11, "recovering"), (9, 19, "unavailable")],
)
def test_readiness_allows_for_a_restart_as_slow_as_the_start(start_s, outage_s, state):
    async def run():
        service = open_service()
        service.supervisor.start_s, service.supervisor.outage_s = start_s, outage_s
        assert service.state == state

    asyncio.run(run())
