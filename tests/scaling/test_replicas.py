"""Two engines behind one gateway."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import checkpoint
from support.pictures import image_part, picture
from support.replies import chat, disturbed, text_part, together
from support.server import Server, wait_for

ENDLESS = {"max_tokens": 3500, "ignore_eos": True}
BODIES = [
    chat(f"Name harbour {n}.", temperature=1, seed=n, max_tokens=400, ignore_eos=True) for n in range(4)
]


@pytest.fixture(scope="module")
def two_replicas():
    flags = "--dtype float32 --data-parallel-size 2 --enable-fault-injection"
    with Server(checkpoint("idefics3"), *flags.split()) as server:
        yield server


@pytest.fixture
def server(two_replicas):
    two_replicas.wait_until_idle()
    for engine in (0, 1):
        two_replicas.engine_pids(engine)
    return two_replicas


@pytest.fixture(scope="module")
def undisturbed(two_replicas):
    return together(two_replicas, BODIES)


def each_engine(server, field):
    return [engine[field] for engine in server.status["engines"]]


@contextlib.contextmanager
def running(server, content):
    """A stream that has begun and does not end. Gives the replica that it went to."""
    before = each_engine(server, "num_requests")
    with contextlib.closing(server.stream(chat(content, **ENDLESS))) as events:
        for _ in range(3):
            next(events)
        (replica,) = [n for n, now in enumerate(each_engine(server, "num_requests")) if now > before[n]]
        yield replica
    wait_for(lambda: sum(each_engine(server, "num_requests")) == sum(before), "the stream to be let go")


def test_requests_go_to_the_replica_with_less_to_do(server):
    with contextlib.ExitStack() as streams:
        assert [streams.enter_context(running(server, f"Boat {n}")) for n in range(4)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "opening",
    [text_part("A self-righting boat capsizes and comes back up. " * 12), image_part(picture(100, 80))],
    ids=["prefix", "image"],
)
def test_a_request_goes_to_the_replica_that_has_its_opening(server, opening):
    with (
        running(server, "Keep the first one busy."),
        running(server, [opening, text_part("Why?")]) as replica,
    ):
        assert replica == 1
    hits = server.metric("vllm:prefix_cache_hits_total")
    with running(server, [opening, text_part("How?")]) as replica:
        assert replica == 1  # although both are idle, when any other request goes to the first
    assert server.metric("vllm:prefix_cache_hits_total") > hits


def test_a_stream_stays_with_the_replica_whose_standby_takes_over(server):
    standby = server.standby_pids(0)
    with running(server, "One") as first, running(server, "Two") as second:
        assert (first, second) == (0, 1)
        server.kill_engine(engine=0)
        assert server.engine_pids(0) == standby
        assert each_engine(server, "num_requests") == [1, 1]


def test_a_stream_moves_to_the_healthy_replica_rather_than_wait_for_a_cold_start(server):
    with running(server, "One") as first, running(server, "Two") as second:
        assert (first, second) == (0, 1)
        (pid,) = server.engine_pids(0)
        server.inject("canary")  # on the first replica, which then finds it before it blames the poison
        server.inject("nan", seed=667)
        assert server.refusal(chat("Poison", seed=667), status=422)["code"] == "request_quarantined"
        server.disarm()
        assert server.engine_pids(0) != [pid]
        # Had the stream waited, it would now be on the new engine, which has less to do.
        assert each_engine(server, "num_requests") == [0, 2]


@pytest.mark.parametrize("engine", [0, 1])
def test_streams_keep_their_text_and_each_replica_is_accounted_for(server, undisturbed, engine):
    restarts, other_pids = each_engine(server, "restarts"), server.engine_pids(1 - engine)
    assert disturbed(server, BODIES, lambda: server.kill_engine(engine=engine)) == undisturbed

    server.engine_pids(engine)
    restarts[engine] += 1
    assert each_engine(server, "restarts") == restarts
    assert server.engine_pids(1 - engine) == other_pids
    assert server.status["incidents"][-1]["engine"] == engine
    assert [server.metric("selfright_engine_restarts_total", engine=label) for label in "01"] == restarts
    assert [server.metric("selfright_engine_up", engine=label) for label in "01"] == [1, 1]


def test_a_poison_request_restarts_only_one_replica(server, undisturbed):
    restarts = each_engine(server, "restarts")
    server.inject("illegal_address", seed=666)
    with ThreadPoolExecutor(1) as pool:
        bystanders = pool.submit(together, server, BODIES)
        wait_for(lambda: all(each_engine(server, "num_requests")), "both replicas to be busy")
        assert server.refusal(chat("Poison", seed=666), status=422)["code"] == "request_quarantined"
        assert bystanders.result() == undisturbed
    server.disarm()
    was_restarted = [now > then for now, then in zip(each_engine(server, "restarts"), restarts, strict=True)]
    assert sorted(was_restarted) == [False, True]


def test_sighup_rolls_the_replicas_one_at_a_time(server, undisturbed):
    old_pids, num_faults = each_engine(server, "pids"), server.status["totals"]["faults"]
    seen_states = []

    def has_rolled():
        engines = server.status["engines"]
        seen_states.append([engine["state"] for engine in engines])
        return all(each["state"] == "ready" and each["pids"] not in old_pids for each in engines)

    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(together, server, BODIES)
        wait_for(lambda: sum(each_engine(server, "num_requests")) == len(BODIES), "the requests to arrive")
        server.process.send_signal(signal.SIGHUP)
        wait_for(has_rolled, "both engines to be new")
        assert outcomes.result() == undisturbed
    assert all("ready" in states for states in seen_states)
    assert server.status["totals"]["faults"] == num_faults
