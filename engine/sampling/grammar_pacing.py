"""Shares out the time that grammars take, so that a slow one delays only its own request.

Following a grammar is work between two steps, and everybody waits for it. An ordinary token is dealt with
at once. A request whose tokens take longer is marked as costly. Its matchers then fall behind, its sequences
skip steps, and they catch up in a share of the engine's time that all costly requests divide among them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable

from .grammar import Bitmask, GrammarError, Mask, Matcher

# llguidance's own budgets let an ambiguous grammar grow slower with every token. So a request earns processor
# time by the token, which its choices divide, and may save up some. It fails when it has none left.
ALLOWANCE_PER_TOKEN_S = 0.025
MAX_ALLOWANCE_S = 1.0
_LEAST_ALLOWANCE_PER_TOKEN_S = 0.001  # for each of very many choices
_ORDINARY_S = 0.0005  # most tokens take a fraction of this; what one takes beyond it is its excess
_SLICE_S = 0.025
_SHARE = 0.25  # excess may take this much for each second that the engine spends on other work


class TimeAccount:
    """One request's use of time, over all its choices."""

    def __init__(self, num_choices: int) -> None:
        self.turn_s = 0.0  # the lowest goes first, as in start-time fair queueing
        self.excess_s = 0.0
        self._allowance_s = MAX_ALLOWANCE_S
        self._earning_s = max(ALLOWANCE_PER_TOKEN_S / num_choices, _LEAST_ALLOWANCE_PER_TOKEN_S)

    @property
    def is_costly(self) -> bool:
        return self.excess_s > _SLICE_S

    def charge(self, cost_s: float) -> None:
        """For one token of one choice."""
        self.excess_s = min(max(0, self.excess_s + cost_s - _ORDINARY_S), 2 * _SLICE_S)
        self._allowance_s = min(self._allowance_s + self._earning_s, MAX_ALLOWANCE_S) - cost_s

    def check(self) -> None:
        if self._allowance_s < 0:
            raise GrammarError(
                f"The constraint takes more than {ALLOWANCE_PER_TOKEN_S * 1000:.0f} ms a token to follow, "
                "over all choices. Make it simpler or less ambiguous, or ask for fewer choices."
            )


class GrammarPacer:
    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,  # so that waiting for a core is not charged
    ) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        # The time left for excess, by `is_costly`. Ordinary requests have their own, for a rare slow mask.
        self._credit_s = {False: _SLICE_S, True: _SLICE_S}
        self._turn_s = 0.0
        self._refilled_at = clock()
        self._busy_s = 0.0  # on grammars, since then

    def refill(self, *, others_wait: bool) -> float:
        """Call between two steps. Returns the time until which matchers may catch up."""
        now = self._clock()
        earned_s = _SHARE * max(0, now - self._refilled_at - self._busy_s)
        for is_costly, credit_s in self._credit_s.items():
            self._credit_s[is_costly] = min(credit_s + earned_s, _SLICE_S) if others_wait else _SLICE_S
        self._refilled_at, self._busy_s = now, 0.0
        return now + _SLICE_S

    def has_time(self, account: TimeAccount, until: float | None) -> bool:
        """Within a step `until` is None, and a costly request waits for its turn after the step."""
        has_credit = self._credit_s[account.is_costly] > 0
        if until is None:
            return has_credit and not account.is_costly
        # A request with no excess goes on even when others have used up the credit.
        return (has_credit or not account.excess_s) and self._clock() < until

    def spend(self, account: TimeAccount, work: Callable[[], None]) -> float:
        """Returns the processor time that it took."""
        began_at, began_at_cpu = self._clock(), self._cpu_clock()
        try:
            work()
        finally:
            cost_s = self._cpu_clock() - began_at_cpu
            self._busy_s += self._clock() - began_at
            self._credit_s[account.is_costly] -= max(0, cost_s - _ORDINARY_S)
            self._credit_s[False] = max(self._credit_s[False], -_SLICE_S)
            if account.is_costly:
                self._turn_s = max(self._turn_s, account.turn_s)
                account.turn_s = self._turn_s + cost_s
        return cost_s


class PacedMatcher:
    """A matcher that may be behind its sequence's tokens. Until it catches up, it has no mask and no end."""

    _matcher: Matcher  # a copy of the compiled matcher, made when there is time

    def __init__(
        self,
        start: Matcher,
        output_ids: Iterable[int],
        max_tokens: int,
        account: TimeAccount,
        pacer: GrammarPacer,
    ) -> None:
        self.account = account
        self._compiled = start
        self._max_tokens = max_tokens
        self._pacer = pacer
        self.rewind(output_ids)

    def rewind(self, output_ids: Iterable[int]) -> None:
        """Start over with these tokens. The back ends cannot take a token back."""
        self.is_finished = False
        self._needs_copy = True
        self._backlog = deque(output_ids)
        self.num_tokens = len(self._backlog)  # that it has been given, the backlog included

    @property
    def is_behind(self) -> bool:
        return self._needs_copy or bool(self._backlog)

    @property
    def rank(self) -> tuple[bool, float, int]:
        """The lowest catches up first: ordinary requests, and of those the shortest replay."""
        account = self.account
        return (
            account.is_costly,
            account.turn_s if account.is_costly else account.excess_s,
            len(self._backlog),
        )

    def allowed(self) -> Mask:
        assert not self.is_behind
        return self._matcher.allowed()

    def bitmask(self) -> Bitmask:
        assert not self.is_behind
        return self._matcher.bitmask()

    def accept(self, token_id: int) -> None:
        self._backlog.append(token_id)
        self.num_tokens += 1
        self.catch_up(None)

    def catch_up(self, until: float | None) -> None:
        """As far as there is time. Raises GrammarError."""
        self.account.check()
        while self.is_behind and self._pacer.has_time(self.account, until):
            if self._needs_copy:
                self._pacer.spend(self.account, self._copy)
            else:
                self.account.charge(self._pacer.spend(self.account, self._advance))
                self.account.check()

    def _copy(self) -> None:
        self._matcher, self._needs_copy = self._compiled.fresh(), False
        self._look_ahead()

    def _advance(self) -> None:
        self._matcher.accept(self._backlog.popleft())
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Compute the next mask now, so that the step finds it ready."""
        if not self._backlog:
            self.is_finished = self._matcher.is_finished
            if not self.is_finished and self.num_tokens < self._max_tokens:
                self._matcher.bitmask()
