"""When things happened to one request, for its log record and the histograms. Times are monotonic."""

from dataclasses import dataclass


@dataclass
class Timeline:
    submitted_at: float
    scheduled_at: float | None = None  # its first step began
    first_token_at: float | None = None
    last_token_at: float | None = None
    replica: int | None = None  # the last that it was sent to
    num_resumptions: int = 0
    paused_s: float = 0.0
    paused_at: float | None = None
    _progressed_at: float | None = None

    def note_progress(self, now: float, *, has_token: bool) -> None:
        self._progressed_at = now
        if has_token:
            self.first_token_at = self.first_token_at or now
            self.last_token_at = now

    def pause(self) -> None:
        """The pause counts from the last progress, since a hang is noticed long after it began."""
        if self.paused_at is None:
            self.paused_at = self._progressed_at or self.scheduled_at

    def end_pause(self, now: float) -> float | None:
        """Returns the length of the pause, if there was one."""
        if self.paused_at is None:
            return None
        pause_s, self.paused_at = now - self.paused_at, None
        self.paused_s += pause_s
        return pause_s
