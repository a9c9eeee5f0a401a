"""The bound on requests in the server, by count and by bytes. A slot is taken before any work is done."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ..contract.checks import Checked
from ..contract.errors import Code, Refusal

_MAX_BYTES = 2 * 2**30
_BYTES_PER_TOKEN = 40  # as a Python integer in a list
_BYTES_PER_SCORE = 120


class Admission:
    def __init__(self, num_slots: int, max_bytes: int = _MAX_BYTES) -> None:
        self.num_slots = num_slots
        self.max_bytes = max_bytes
        self.holders: set[Ticket] = set()
        self.num_bytes = 0
        self.is_empty = asyncio.Event()  # no handler is at work, not even on a reply that has its tokens
        self.is_empty.set()
        self._num_handlers = 0

    @contextmanager
    def enter(self) -> Iterator["Ticket"]:
        if len(self.holders) >= self.num_slots:
            raise Refusal(
                Code.OVERLOADED,
                f"The server has {self.num_slots} requests running or waiting, which is its limit. "
                "Try again shortly, or start it with a larger --max-queued-requests.",
            )
        ticket = Ticket(self)
        self.holders.add(ticket)
        self._num_handlers += 1
        self.is_empty.clear()
        try:
            yield ticket
        finally:
            ticket.release()
            self._num_handlers -= 1
            if not self._num_handlers:
                self.is_empty.set()


class Ticket:
    def __init__(self, admission: Admission) -> None:
        self.num_bytes = 0
        self._admission = admission

    def weigh(self, num_bytes: int) -> None:
        """Say how much memory the request holds now."""
        admission, limit = self._admission, f"{self._admission.max_bytes // 2**20} MiB"
        if num_bytes > admission.max_bytes:
            message = f"The request would hold {num_bytes // 2**20} MiB, and the limit is {limit}; split it."
            raise Refusal(Code.REQUEST_TOO_LARGE, message)
        if admission.num_bytes - self.num_bytes + num_bytes > admission.max_bytes:
            message = f"Requests in the server hold {limit} already, which is its limit. Try again shortly."
            raise Refusal(Code.OVERLOADED, message)
        admission.num_bytes += num_bytes - self.num_bytes
        self.num_bytes = num_bytes

    def release(self) -> None:
        """As soon as the engine is done with the request, so that a slow reader keeps nobody out."""
        self.weigh(0)
        self._admission.holders.discard(self)


def weight_of(checked: Checked) -> int:
    num_bytes = sum(unit.num_bytes for unit in checked.units.values())
    for job in checked.jobs:
        num_scores = 1 + (job.num_top_logprobs or 0) if job.next_to_score else 0
        num_bytes += len(job.prompt_ids) * (_BYTES_PER_TOKEN + num_scores * _BYTES_PER_SCORE)
        num_bytes += len(job.grammar.source) if job.grammar else 0
        num_bytes += _BYTES_PER_SCORE * (
            len(job.sampling.logit_bias) + len(job.sampling.allowed_token_ids or ())
        )
    return num_bytes
