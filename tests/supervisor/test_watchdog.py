"""A hung engine is told from a slow one, and from one that cannot get a core."""

from selfright.supervisor.watchdog import Activity, Watchdog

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
