"""The supervisor's state machine, over thousands of seeded schedules."""

import math
from itertools import pairwise

import pytest

from selfright.contract.faults import RESTART_BUDGET, FaultKind
from selfright.supervisor.policy.isolation import RejectReason
from selfright.supervisor.policy.lifecycle import ReplicaState
from support.simulation import HANG_S, START_S, STEP_S, Request, World

CRASHES = (FaultKind.ILLEGAL_ADDRESS, FaultKind.ABORT, FaultKind.HANG, FaultKind.KILLED)


def add_requests(world, count, at=1.0, num_tokens=40):
    requests = [Request(num_tokens) for _ in range(count)]
    for request in requests:
        world.at(at, world.arrive, request)
    return requests


def endings(requests):
    return {request.ending for request in requests}


def mixed_world(seed):
    """Harmless requests, poison, incompatible pairs, hang-ups, retries, kills, reloads and standbys."""
    chance = World(seed).random
    world = World(
        seed,
        num_replicas=chance.choice([1, 1, 2, 3]),
        max_batch=chance.choice([2, 8, 64]),
        keeps_standbys=seed % 2,
    )
    for _ in range(chance.randint(1, 24)):
        request, time = (
            Request(chance.randint(1, 25), affinity=chance.choice([None, 1, 2])),
            chance.uniform(0, 4),
        )
        request.kind, request.num_prompt_steps = chance.choice(CRASHES), chance.choice([0, 0, 3, 40])
        if chance.random() < 0.1:
            request.poison_at = chance.choice([0, chance.randrange(request.num_tokens)])
            request.patience_s = chance.choice([None, None, 0.9 + request.num_prompt_steps * STEP_S])
        elif chance.random() < 0.03:
            request.num_tokens, request.poison_after = 1000, chance.choice([1, 1, 3])
            # Between kills, a few tokens count as real progress.
            request.kind = chance.choice(CRASHES if request.poison_after == 1 else CRASHES[:-1])
        elif chance.random() < 0.05:
            request.incompatible = Request(chance.randint(1, 25))
            world.at(time, world.arrive, request.incompatible)
        world.at(time, world.arrive, request)
        if chance.random() < 0.1:
            world.at(time + chance.uniform(0.001, 2), world.hang_up, request)
    for _ in range(chance.randint(0, 5)):
        world.at(chance.uniform(0, 6), world.kill, chance.randrange(len(world.flakiness)))
    for _ in range(chance.randint(0, 2)):
        world.at(chance.uniform(0, 6), world.policy.reload_requested)
    for _ in range(chance.randint(0, 3)):
        world.at(chance.uniform(0, 6), world.kill_standby, chance.randrange(len(world.flakiness)))
    return world


@pytest.mark.parametrize("first_seed", range(0, 3000, 500))
def test_in_any_schedule_poison_is_quarantined_and_everyone_else_finishes(first_seed):
    for seed in range(first_seed, first_seed + 500):
        world = mixed_world(seed).run()
        assert not world.has_given_up, seed
        for request in world.requests:
            expected = RejectReason.POISON if request.is_poison else "finished"
            assert request.ending in (expected, "left"), (seed, request)
        assert not any(replica.requests for replica in world.policy.replicas), seed


@pytest.mark.parametrize("size", [1, 2, 8, 64, 256])
@pytest.mark.parametrize("poison_at", [0, 10])
def test_restarts_grow_with_the_logarithm_of_the_batch(size, poison_at):
    for seed in range(5):
        world = World(seed, max_batch=size)
        requests = add_requests(world, size, num_tokens=15)
        poison = requests.pop(world.random.randrange(size))
        poison.poison_at = poison_at
        world.run()
        assert poison.ending == RejectReason.POISON
        assert endings(requests) <= {"finished"}
        assert world.deaths.total() <= math.log2(size) + (4 if poison_at else 3)


@pytest.mark.parametrize(("poison_after", "more_restarts"), [(1, 3), (2, 13), (15, 13)])
@pytest.mark.parametrize("size", [1, 8, 64])
def test_a_few_tokens_on_each_engine_do_not_hide_poison(size, poison_after, more_restarts):
    world = World(0)
    poison, *others = add_requests(world, size, num_tokens=2000)
    poison.poison_after = poison_after
    world.run()
    assert poison.ending == RejectReason.POISON
    assert endings(others) <= {"finished"}
    assert world.deaths.total() <= math.log2(size) + more_restarts


@pytest.mark.parametrize("patience_s", [0.3 * HANG_S, 0.9 * HANG_S, 1.5 * HANG_S, 2.5 * HANG_S])
@pytest.mark.parametrize("poison", [{"poison_at": 0}, {"poison_at": 100}, {"poison_after": 1}])
def test_a_caller_who_gives_up_and_retries_is_quarantined_about_as_soon_as_a_patient_one(poison, patience_s):
    def restarts(seed, patience_s):
        world = World(seed)
        streams = add_requests(world, seed % 4, at=0.5, num_tokens=1000)
        world.at(1, world.arrive, first := Request(200, kind=FaultKind.HANG, patience_s=patience_s, **poison))
        world.run()
        assert first.last_attempt.ending == RejectReason.POISON
        assert endings(streams) <= {"finished"}
        return world.deaths.total()

    for seed in range(12):
        assert restarts(seed, patience_s) <= restarts(seed, None) + 2, seed


def test_impatient_callers_are_not_quarantined_for_the_poison_that_held_them_up():
    for seed in range(100):
        world = World(seed)
        harmless = add_requests(world, 6, num_tokens=100)
        for request in harmless:
            request.patience_s = world.random.uniform(0.5, 4)
        world.at(2, world.arrive, Request(5, poison_at=0, kind=FaultKind.HANG))
        world.run()
        assert endings(request.last_attempt for request in harmless) == {"finished"}, seed


def test_copies_of_a_poison_request_are_quarantined_together():
    world = World(0)
    for copy in add_requests(world, 16):
        copy.poison_at, copy.fingerprint = 0, "same"
    assert endings(world.run().requests) == {RejectReason.POISON}
    assert world.deaths.total() <= 6


def test_short_requests_get_their_turn_while_long_replays_are_killed_again_and_again():
    world = World(0)
    for _ in range(4):
        world.at(0.5, world.arrive, Request(10_000, num_prompt_steps=150))
    for index in range(12):
        world.at(5 + 2 * index, world.kill, 0)
    shorts = {time: add_requests(world, 1, at=time, num_tokens=2)[0] for time in range(6, 28)}
    world.run()
    assert endings(shorts.values()) == {"finished"}
    # At worst one isolation run and one turn of the streams come first, and each lasts until the next kill.
    assert max(short.ended_at - time for time, short in shorts.items()) < 2 * (2 + START_S)


def test_kills_after_every_other_token_quarantine_nothing():
    world = World(0)
    world.at(1, world.arrive, request := Request(200, poison_after=2, kind=FaultKind.KILLED))
    assert world.run().deaths.total() > 50
    assert request.ending == "finished"


def test_requests_that_fail_only_together_both_finish():
    for seed in range(50):
        world = World(seed)
        requests = add_requests(world, world.random.choice([2, 5, 16]), num_tokens=200)
        first, second = world.random.sample(requests, 2)
        first.incompatible = second
        assert endings(world.run().requests) == {"finished"}
        assert world.deaths.total() <= 12


def test_random_kills_quarantine_nothing():
    for seed in range(300):
        world, time = World(seed), 0.0
        add_requests(world, world.random.choice([1, 2, 16]), num_tokens=300)
        for _ in range(30):
            time += world.random.expovariate(1 / 1.5)
            world.at(time + 1, world.kill, 0)
        world.at(0, world.arrive, Request(2500))  # so that no engine dies idle
        assert endings(world.run().requests) == {"finished"}, seed


@pytest.mark.parametrize("flakiness", [0.02, 0.3, 1.0])
def test_a_bad_device_quarantines_nothing(flakiness):
    for seed in range(100):
        world = World(seed)
        add_requests(world, world.random.choice([2, 16]), num_tokens=30)
        world.at(1.1, world.flakiness.__setitem__, 0, flakiness)
        assert RejectReason.POISON not in endings(world.run().requests), seed
        assert world.has_given_up or flakiness < 1


def test_engines_that_never_work_are_retried_with_backoff_and_then_given_up():
    world = World(0)
    world.flakiness[0] = 1.0
    add_requests(world, 1)
    assert world.run().has_given_up
    assert world.deaths[0] == RESTART_BUDGET
    assert world.now > 3 * RESTART_BUDGET * START_S


def test_a_stream_of_poison_neither_spends_the_budget_nor_starves_others():
    world = World(0)
    streams = add_requests(world, 4, at=0.5, num_tokens=500)
    poisons = [Request(5, poison_at=0) for _ in range(200)]
    for index, poison in enumerate(poisons):
        world.at(1 + index * 0.5, world.arrive, poison)
    (latecomer,) = add_requests(world, 1, at=3.2, num_tokens=20)
    world.run()
    assert not world.has_given_up
    assert endings(poisons) == {RejectReason.POISON}
    assert endings([*streams, latecomer]) == {"finished"}
    # The poison goes on for 100 s, and alone the streams would take 10.
    assert max(stream.ended_at for stream in streams) < 4 * 500 * STEP_S
    assert latecomer.ended_at < 20


@pytest.mark.parametrize("replay_s", [3, 50])
def test_a_stream_of_poison_does_not_starve_a_stream_with_a_long_replay(replay_s):
    world = World(0)
    world.at(0.5, world.arrive, Request(100_000 if replay_s > 10 else 10_000))
    world.at(0.5, world.arrive, long := Request(600, num_prompt_steps=int(replay_s / STEP_S)))
    for index in range(150):
        world.at(replay_s + 2 + 2 * index, world.arrive, Request(5, poison_at=0))
    world.run()
    assert long.ending == "finished"
    assert long.ended_at < 200


def test_the_isolation_run_of_a_harmless_long_prompt_does_not_pause_the_streams():
    world = World(0)
    (stream,) = add_requests(world, 1, at=0.5, num_tokens=3000)
    world.at(1, world.arrive, Request(5, poison_at=0))
    world.at(1.1, world.arrive, Request(5, num_prompt_steps=int(35 / STEP_S)))
    world.run()
    assert max(later - earlier for earlier, later in pairwise(stream.token_times)) < 5 * START_S


def test_a_request_that_breaks_a_busy_engine_as_it_is_taken_in_is_quarantined():
    world = World(0)
    streams = add_requests(world, 4, at=0.5, num_tokens=500)
    world.at(1, world.arrive, poison := Request(5, breaks_intake=True))
    world.run()
    assert (poison.ending, endings(streams)) == (RejectReason.POISON, {"finished"})
    assert world.deaths.total() <= 6


def test_a_new_poison_request_takes_down_one_replica_only():
    for seed in range(100):
        world = World(seed, num_replicas=3)
        harmless = add_requests(world, world.random.randint(0, 20), num_tokens=200)
        world.at(1.5, world.arrive, poison := Request(5, poison_at=0))
        world.run()
        assert poison.ending == RejectReason.POISON
        assert endings(harmless) <= {"finished"}
        assert len(world.deaths) == 1, seed


def test_streams_move_to_a_healthy_replica_without_waiting_for_the_restart():
    world = World(0, num_replicas=2)
    streams = add_requests(world, 4, num_tokens=50)
    world.at(1.5, world.kill, 0)
    world.run()
    assert max(stream.ended_at for stream in streams) < 1 + 50 * STEP_S + START_S / 2


def test_a_replica_that_keeps_failing_is_fenced_and_tried_again_later():
    world, seen = World(0, num_replicas=2), []
    world.flakiness[1] = 1.0
    served_meanwhile = add_requests(world, 4, at=30)
    world.at(40, lambda: seen.append(world.policy.replicas[1].state))
    world.at(41, world.flakiness.__setitem__, 1, 0.0)
    world.run()
    assert seen == [ReplicaState.FENCED]
    assert all(request.ended_at < 40 for request in served_meanwhile)
    assert world.policy.replicas[1].state == ReplicaState.READY


def test_a_reload_rolls_the_replicas_one_at_a_time():
    world = World(0, num_replicas=3)
    streams = add_requests(world, 9, num_tokens=200)
    world.at(1.4, setattr, world, "fewest_ready", 3)
    world.at(1.5, world.policy.reload_requested)
    world.run()
    assert world.fewest_ready == 2
    assert all(replica.started_at >= 1.5 for replica in world.policy.replicas)
    assert endings(streams) == {"finished"}


def test_a_reload_stops_at_a_replica_whose_new_engines_do_not_work():
    world = World(0, num_replicas=2)
    world.at(1, world.flakiness.__setitem__, 0, 1.0)
    world.at(2, world.policy.reload_requested)
    world.at(50, lambda: None)
    world.run()
    assert world.policy.replicas[1].started_at < 1


def test_the_server_does_not_give_up_while_a_replica_that_was_fenced_is_ready():
    world = World(0, num_replicas=2)
    world.flakiness[1] = 1.0
    world.at(30, world.flakiness.__setitem__, 1, 0.0)
    world.at(100, world.flakiness.__setitem__, 0, 1.0)
    world.at(101, world.kill, 0)
    late = add_requests(world, 2, at=150)
    assert endings(world.run().requests) == endings(late) == {"finished"}
