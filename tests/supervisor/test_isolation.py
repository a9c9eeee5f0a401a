"""What a retry inherits from a caller who hung up."""

import pytest

from selfright.contract.faults import FaultKind
from selfright.supervisor.policy.isolation import Blame
from selfright.supervisor.policy.fault_history import Gain


@pytest.mark.parametrize("kind", [FaultKind.ABORT, FaultKind.KILLED])
def test_passing_faults_do_not_add_up_against_a_retry_that_runs_well_between_them(kind):
    blame = Blame()
    blame.add(0, "same", now=0)
    for position in range(1, 1000):
        blame.note_progress(0, position, Gain.DECODE)
    blame.note_fault({0}, kind, now=0, is_alone=True)
    blame.remove(0, now=0, may_be_retried=True)

    blame.add(1, "same", now=0)
    for position in range(1, 1000):
        blame.note_progress(1, position, Gain.DECODE)
        if position % 60 == 0:
            assert not blame.note_fault({1}, kind, now=position, is_alone=True)
            blame.adjourn()
            if blame.has_accused:
                blame.begin_trial()
    assert not blame.has_accused
