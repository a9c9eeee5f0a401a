"""What a retry inherits from a caller who hung up."""

import pytest

from selfright.contract.faults import FaultKind
from selfright.supervisor.policy.fault_history import ProgressKind
from selfright.supervisor.policy.isolation import Isolator


@pytest.mark.parametrize("kind", [FaultKind.ABORT, FaultKind.KILLED])
def test_passing_faults_do_not_add_up_against_a_retry_that_runs_well_between_them(kind):
    isolator = Isolator()
    isolator.add(0, "same", now=0)
    for position in range(1, 1000):
        isolator.note_progress(0, position, ProgressKind.DECODE)
    isolator.note_fault({0}, kind, now=0, is_alone=True)
    isolator.remove(0, now=0, may_be_retried=True)

    isolator.add(1, "same", now=0)
    for position in range(1, 1000):
        isolator.note_progress(1, position, ProgressKind.DECODE)
        if position % 60 == 0:
            assert not isolator.note_fault({1}, kind, now=position, is_alone=True)
            isolator.abort_run()
            if isolator.is_active:
                isolator.begin_run()
    assert not isolator.is_active


@pytest.mark.parametrize(("delay_s", "num_faults"), [(599, 1), (601, 0)])
def test_a_retry_inherits_faults_for_ten_minutes(delay_s, num_faults):
    isolator = Isolator()
    isolator.add(0, "same", now=0)
    isolator.note_fault({0}, FaultKind.ABORT, now=50, is_alone=True)
    isolator.remove(0, now=100, may_be_retried=True)
    isolator.add(1, "same", now=100 + delay_s)
    assert isolator.health[1].num_faults == num_faults
