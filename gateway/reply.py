"""A reply in the making: it follows a flight, and gives its choices' deltas as they come."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from ..contract.checks import ReplyOptions, Verify
from ..contract.errors import Refusal
from ..supervisor.journal import Flight
from .choice import Choice, Delta
from .service import Service

_QUIET_S = 15.0


class Reply:
    def __init__(self, service: Service, flight: Flight, options: ReplyOptions, arrived_at: float) -> None:
        vocabulary = service.card.vocabulary
        self._prompts = [track for track in flight.tracks if track.job.choice_index == 0]
        n = len(flight.tracks) // len(self._prompts)
        self.choices = [
            Choice(index, track, options, vocabulary, options.echoes[index // n] if options.echo else None)
            for index, track in enumerate(flight.tracks)
        ]
        self.first_token_s: float | None = None
        self._service = service
        self.flight = flight
        self.options = options
        self.arrived_at = arrived_at
        self._last_token_at: dict[int, float] = {}

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(track.job.prompt_ids) for track in self._prompts)

    @property
    def num_cached_tokens(self) -> int:
        return sum(track.num_cached_tokens or 0 for track in self._prompts)

    @property
    def num_completion_tokens(self) -> int:
        return sum(choice.num_tokens for choice in self.choices)

    @property
    def num_scores(self) -> int:
        return sum(len(track.prompt_scores) + len(track.scores) for track in self.flight.tracks)

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Raises Refusal if the request fails. A quiet spell gives an empty delta."""
        flight, unfinished = self.flight, self.choices
        spoke_at = time.monotonic()
        while unfinished:
            flight.news.clear()
            if deltas := [delta for choice in unfinished if (delta := choice.read())]:
                if self.options.expectation and self.first_token_s is None:
                    yield []  # opens a stream, so that a violation looks the same however soon it comes
                for delta in deltas:
                    await self._settle(delta)
                unfinished = [choice for choice in unfinished if not choice.finish_reason]
                yield deltas
                spoke_at = time.monotonic()
                await asyncio.sleep(0)  # catching up must not hold up other callers
            elif flight.problem:
                raise Refusal.of(flight.problem)
            elif not flight.has_started:
                async with self._service.queueing(self.arrived_at):
                    await flight.news.wait()
                spoke_at = time.monotonic()
            elif not await _is_set_within(flight.news, spoke_at + _QUIET_S - time.monotonic()):
                yield [Delta(unfinished[0].index)]
                spoke_at = time.monotonic()

    async def _settle(self, delta: Delta) -> None:
        choice = self.choices[delta.index]
        if not delta.is_echo:
            self._measure(delta)
        if not delta.finish_reason:
            return
        self._service.supervisor.stop_track(choice.track)
        if self.options.expectation and delta.finish_reason != "length":
            async with self._service.queueing(time.monotonic()):
                await self._service.guards.ask(
                    Verify(self.options.expectation, choice.content, choice.tool_calls)
                )
        self._service.metrics.note_finish(delta.finish_reason)

    def _measure(self, delta: Delta) -> None:
        metrics, now = self._service.metrics, time.monotonic()
        if self.first_token_s is None:
            self.first_token_s = now - self.arrived_at
            metrics.first_token.observe(self.first_token_s)
            metrics.prompt_tokens.inc(self.num_prompt_tokens)
        if delta.index in self._last_token_at:
            metrics.inter_token.observe(now - self._last_token_at[delta.index])
        self._last_token_at[delta.index] = now
        metrics.generation_tokens.inc(len(delta.tokens))


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
