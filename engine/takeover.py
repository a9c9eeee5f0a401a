"""How a new engine waits until the last one is dead. A standby waits here until it is needed."""

import contextlib
import ctypes

import torch
from setproctitle import setproctitle

from ..contract.frames import Channel
from ..contract.messages import StandingBy, Start, TakeOver


class Takeover:
    def __init__(self, channel: Channel, start: Start) -> None:
        self._channel = channel
        self._is_standby = start.is_standby
        self._is_over = False
        # Of a standby's ranks, only the first speaks for it. On a CPU the others wait in their usual loop.
        self._leads_standby = start.is_standby and start.rank == 0
        self._num_threads: int | None = None  # to go back to
        if self._leads_standby:
            setproctitle("selfright standby")

    def wait_before_using_gpu(self) -> None:
        """The running engine has the card's memory, so a standby only loads the driver, which needs none."""
        if self._is_standby:
            with contextlib.suppress(OSError):  # the start that follows reports a missing driver
                ctypes.CDLL("libcuda.so.1").cuInit(0)
        self._wait(has_weights=False)

    def spare_cores(self) -> None:
        """A standby starts on one thread, since more would stall the running engine's."""
        if self._leads_standby and not self._is_over:
            self._num_threads = torch.get_num_threads()
            torch.set_num_threads(1)

    def wait(self) -> None:
        """Rank 0 calls this after its canary, and before it touches anything that engines share."""
        if not self._is_over:
            self._wait(has_weights=True)

    def _wait(self, *, has_weights: bool) -> None:
        if self._leads_standby:
            self._channel.send(StandingBy(has_weights))
        order = self._channel.receive()
        assert isinstance(order, TakeOver)
        self._is_over = True
        if self._leads_standby:
            setproctitle("selfright engine")
        if self._num_threads:
            torch.set_num_threads(self._num_threads)
