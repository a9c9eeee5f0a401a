"""What an engine says and waits for before it may use a GPU. tests/recovery has the same on a CPU."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from selfright.contract.frames import Channel
from selfright.contract.messages import FromEngine, StandingBy, Start, TakeOver, ToEngine
from selfright.engine import takeover
from support.server import PATIENCE_S


@pytest.mark.parametrize(("is_standby", "rank"), [(True, 0), (True, 1), (False, 0)])
def test_no_rank_uses_a_gpu_before_it_takes_over_and_none_waits_twice(monkeypatch, is_standby, rank):
    monkeypatch.setattr(takeover, "setproctitle", lambda title: None)
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, theirs, ours:
        channel = Channel(ours, FromEngine)
        waiter = takeover.Takeover(Channel(theirs, ToEngine), Start(rank, rank, None, None, is_standby))
        waiting = pool.submit(waiter.wait_before_using_gpu)
        if is_standby and rank == 0:
            assert channel.receive() == StandingBy(has_weights=False)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        channel.send(TakeOver())
        waiting.result(PATIENCE_S)
        pool.submit(waiter.wait).result(PATIENCE_S)
        assert not channel.poll(0)
