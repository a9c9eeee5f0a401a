"""When the policy starts a standby, and when it trusts one, in simulated time."""

from itertools import pairwise

import pytest

from selfright.contract.faults import FaultKind
from selfright.supervisor.policy.isolation import RejectReason
from selfright.supervisor.policy.standby import StandbyState
from selfright.supervisor.trust import Trust
from support.simulation import START_S, STEP_S, Request, World


def world_with_stream(num_tokens=200, **fields):
    world = World(0, keeps_standbys=True, **fields)
    world.at(0.5, world.arrive, stream := Request(num_tokens))
    return world, stream


def longest_gap_s(stream):
    return max(later - earlier for earlier, later in pairwise(stream.token_times))


def test_a_takeover_pauses_a_stream_for_a_few_steps_and_does_not_count_as_a_start():
    world, stream = world_with_stream()
    for time in (1, 2, 3):
        world.at(time, world.kill, 0)
    world.run()
    assert longest_gap_s(stream) < 4 * STEP_S
    assert world.starts[Trust.STANDBY_AND_PAGES] == pytest.approx([1, 2, 3], abs=STEP_S)
    assert not world.policy.replicas[0].has_cold_start


def test_no_standby_starts_until_the_streams_have_gone_on():
    world, stream = world_with_stream()
    world.at(2, world.kill, 0)
    world.run()
    assert world.standby_starts[-1] >= min(time for time in stream.token_times if time > 2)


@pytest.mark.parametrize("kind", [FaultKind.CANARY, FaultKind.NAN, FaultKind.NODE_LOST])
def test_nothing_is_trusted_after_a_wrong_answer_or_a_lost_node(kind):
    world, stream = world_with_stream()
    world.at(2, world.kill, 0, kind)
    world.run()
    assert len(world.starts[Trust.NOTHING]) == 2
    assert longest_gap_s(stream) > START_S


def test_no_page_is_trusted_after_a_second_fault_without_progress():
    world = World(0, keeps_standbys=True)
    for time in (1, 2):
        world.at(time, world.kill, 0)
    (time,) = world.run().starts[Trust.STANDBY]
    assert time > 2


@pytest.mark.parametrize("poison", [{"poison_at": 0}, {"poison_after": 1}])
def test_a_request_is_quarantined_only_after_it_has_failed_on_clean_pages(poison):
    world, _ = world_with_stream()
    world.at(1, world.arrive, request := Request(50, **poison))
    world.run()
    assert request.ending == RejectReason.POISON
    assert any(1 < time < request.ended_at for time in world.starts[Trust.STANDBY])


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_stream_waits_for_its_own_replica_only_if_the_standby_there_can_serve_at_once(has_weights):
    world, stream = world_with_stream(num_replicas=2)
    world.do_standbys_have_weights, places = has_weights, []
    world.at(2, world.kill, 0)
    for time in (1.9, 2.5):
        world.at(time, lambda: places.append(world.policy.replica_of(0)))
    world.run()
    assert places == [0, 0 if has_weights else 1]
    assert longest_gap_s(stream) < 4 * STEP_S


def test_standbys_that_keep_dying_are_tried_ever_more_rarely_and_cost_the_engine_nothing():
    world, stream = world_with_stream()
    world.do_standbys_fail = True
    world.at(600, lambda: None)
    world.run()
    waits = [later - earlier for earlier, later in pairwise(world.standby_starts)]
    assert waits[0] < 1
    assert waits[-3:] == pytest.approx([60 + START_S] * 3, abs=0.1)
    assert longest_gap_s(stream) == pytest.approx(STEP_S)
    assert (world.deaths.total(), world.policy.replicas[0].num_failed_engines) == (0, 0)


@pytest.mark.parametrize("do_standbys_fail", [False, True])
def test_an_engine_that_has_grown_is_replaced_once_it_is_a_minute_old(do_standbys_fail):
    world, stream = world_with_stream(4000)
    world.do_standbys_fail = do_standbys_fail
    world.at(5, lambda: world.policy.engine_grew(0, is_past_bound=True))
    world.run()
    assert stream.ending == "finished"
    assert 60 < world.policy.replicas[0].started_at < 61
    assert (longest_gap_s(stream) > START_S) == do_standbys_fail


def test_an_engine_that_has_grown_waits_for_a_standby_that_is_starting():
    world, stream = world_with_stream(4000)
    world.at(70, world.kill_standby, 0)
    world.at(70.1, lambda: world.policy.engine_grew(0, is_past_bound=True))
    world.run()
    assert world.policy.replicas[0].started_at > 70 + START_S
    assert longest_gap_s(stream) < 4 * STEP_S
    assert world.policy.replicas[0].standby.state == StandbyState.READY
