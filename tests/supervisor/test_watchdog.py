"""A hung engine is told from a slow one, and from one that cannot get a core."""

import random

import pytest

from selfright.supervisor.processes.watchdog import Activity, Watchdog

FLOOR_S = 10


def seconds_until_hung(watchdog, activity_at, began_at=0.0):
    now = began_at
    while now - began_at < 10_000:
        now += watchdog.tick_s
        if watchdog.is_hung(activity_at(now), now):
            return now - began_at
    return None


def stepping(flops):
    """A watchdog that has seen 1 GFLOP take 10 ms, at the start of a step of this size."""
    watchdog = Watchdog(FLOOR_S)
    watchdog.expect_step(1e9, -0.01)
    watchdog.expect_step(flops, 0)
    return watchdog


def computing(now):
    return Activity(now, wants_cpu=True, is_stopped=False)


def test_a_small_step_is_hung_after_the_floor_whether_it_sleeps_or_spins():
    assert FLOOR_S <= seconds_until_hung(stepping(1e9), lambda now: Activity(0, False, False)) <= FLOOR_S + 1
    assert FLOOR_S <= seconds_until_hung(stepping(1e9), computing) <= FLOOR_S + 1


def test_a_step_that_should_take_35_seconds_gets_several_times_that_but_not_for_ever():
    assert 4 * 35 < seconds_until_hung(stepping(3500e9), computing) < 10 * 35


def test_a_starved_engine_is_charged_only_for_the_time_that_it_ran():
    assert seconds_until_hung(stepping(1e9), lambda now: Activity(now / 100, True, False)) >= 99 * FLOOR_S


def test_a_stopped_engine_is_hung_after_the_floor_however_large_its_step():
    assert seconds_until_hung(stepping(3500e9), lambda now: Activity(0, False, True)) <= FLOOR_S + 1


def test_a_pause_of_the_whole_machine_is_no_hang():
    watchdog, asleep = stepping(1e9), Activity(0, False, False)
    assert not watchdog.is_hung(asleep, 0.25)
    assert not watchdog.is_hung(asleep, 3600)


def test_an_idle_engine_that_stops_reporting_is_hung():
    watchdog = Watchdog(FLOOR_S)
    watchdog.expect_step(None, 0)
    assert seconds_until_hung(watchdog, lambda now: Activity(0, False, False)) <= FLOOR_S + 2


def flops_of(num_tokens):
    """Of a 7B model."""
    return 14e9 * max(num_tokens, 4)


def on_a_gpu(num_tokens):
    return 0.008 + flops_of(num_tokens) / 500e12


def on_a_cpu(num_tokens):
    """Reading the weights hides the arithmetic of a small step altogether."""
    return max(0.5, flops_of(num_tokens) / 1e12)


def allowances(watchdog, steps, seconds_of):
    """Run steps of these many tokens, and give the time that each was allowed."""
    now, allowed = 0.0, []
    for num_tokens in steps:
        watchdog.expect_step(flops_of(num_tokens), now)
        allowed.append(watchdog.allowance_s)
        now += seconds_of(num_tokens)
    watchdog.expect_step(None, now)
    return allowed


@pytest.mark.parametrize("prompt_length", [200, 8192])
def test_decode_steps_do_not_stretch_a_prefills_deadline(prompt_length):
    assert allowances(Watchdog(FLOOR_S), [prompt_length, *[1] * 1000, 8192], on_a_gpu)[-1] == FLOOR_S


@pytest.mark.parametrize("seconds_of", [on_a_gpu, on_a_cpu])
@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_steps_leaves_one_too_little_time(seconds_of, seed):
    sizes = random.Random(seed)
    steps = [*range(1, 33), *(int(2 ** sizes.uniform(0, 13)) for _ in range(300))]
    allowed = allowances(Watchdog(0.01), steps, seconds_of)
    assert all(each > 7 * seconds_of(size) for each, size in zip(allowed, steps, strict=True))


def test_a_step_that_failed_at_once_leaves_the_next_enough_time():
    watchdog = Watchdog(FLOOR_S)
    allowances(watchdog, [2048], on_a_cpu)
    allowances(watchdog, [2048], lambda _: 0)
    assert allowances(watchdog, [2048], on_a_cpu)[0] > 3 * on_a_cpu(2048)


def test_a_step_that_was_ended_while_it_computed_gets_twice_as_long_next_time():
    watchdog = stepping(500e9)
    first_s = seconds_until_hung(watchdog, computing)
    watchdog.expect_start(60, 0)
    watchdog.expect_step(500e9, 0)
    assert seconds_until_hung(watchdog, computing) == pytest.approx(2 * first_s, abs=1)
