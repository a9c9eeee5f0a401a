"""A request's time with the engines, split as vLLM splits it."""

import time
from typing import NamedTuple, Self

from ...supervisor.timeline import Timeline


class Phases(NamedTuple):
    queue_s: float
    prefill_s: float
    decode_s: float

    @classmethod
    def of(cls, timeline: Timeline) -> Self:
        """A queue or a prefill that is not over lasts until now, and what would follow it takes no time."""
        now = time.monotonic()
        scheduled_at = timeline.scheduled_at or now
        first_token_at = timeline.first_token_at or now
        last_token_at = timeline.last_token_at or now
        return cls(
            scheduled_at - timeline.submitted_at,
            first_token_at - scheduled_at,
            last_token_at - first_token_at,
        )
