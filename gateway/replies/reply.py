"""A reply in the making: it follows a flight, and gives its choices' deltas as they come."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator

from ...contract.checks import ReplyOptions, Verify
from ...contract.errors import Refusal
from ...contract.model import Vocabulary
from ...supervisor.journal import RequestState
from ..requests.queueing import QueueClock
from ..requests.sizes import OutputMeter
from ..service import Service
from .choice import Choice, ChoiceReader, Delta

_QUIET_S = 15.0
# Work on the event loop, in units of about one logprob to spell out.
_WORK_PER_DELTA = 4
_WORK_PER_BATCH = 512
_WORK_TO_PACE = 128


class Reply:
    def __init__(
        self,
        service: Service,
        flight: RequestState,
        options: ReplyOptions,
        meter: OutputMeter,
        arrived_at: float,
    ) -> None:
        self.flight = flight
        self.options = options
        self.arrived_at = arrived_at
        self.choices = [Choice(index) for index in range(len(flight.jobs))]
        self._prompts = [track for track in flight.jobs if track.job.choice_index == 0]
        self.readers = self._make_readers(service.card.vocabulary)
        self.num_prompt_tokens = sum(len(track.job.prompt_ids) for track in self._prompts)
        self.num_cached_tokens = 0
        self.num_completion_tokens = 0
        self.first_token_s: float | None = None
        self._service = service
        self._meter = meter
        self._last_token_at: dict[int, float] = {}

    def _make_readers(self, vocabulary: Vocabulary) -> list[ChoiceReader]:
        options, n = self.options, len(self.choices) // len(self._prompts)
        special_ids = vocabulary.special_ids if options.skip_special_tokens else frozenset()
        hidden_ids = special_ids - options.reply_format.visible_token_ids
        echoes = options.echoes or (None,) * len(self._prompts)
        return [
            ChoiceReader(choice, track, options, vocabulary, hidden_ids, echoes[choice.index // n])
            for choice, track in zip(self.choices, self.flight.jobs, strict=True)
        ]

    def close(self) -> None:
        """Frees all but the counts. An idle connection keeps its last request, and with it this object."""
        self._count_cached_tokens()
        self.readers, self._prompts, self.flight.jobs = [], [], []
        self.options = ReplyOptions(stream=self.options.stream, user=self.options.user)

    async def deltas(self, clock: QueueClock) -> AsyncGenerator[list[Delta], None]:
        """Raises Refusal if the request fails. A quiet spell gives an empty delta."""
        flight, unfinished = self.flight, self.readers
        spoke_at = time.monotonic()
        while unfinished:
            flight.news.clear()
            has_read = False
            for deltas, work in self._batches(unfinished):
                has_read = True
                if self.options.expectation and self.first_token_s is None:
                    yield []  # opens a stream, so that a violation looks the same however soon it comes
                self._count_cached_tokens()
                for delta in deltas:
                    await self._settle(delta)
                yield deltas
                spoke_at = time.monotonic()
                # Catching up must not hold up other callers.
                await (self._service.pacer.pause() if work >= _WORK_TO_PACE else asyncio.sleep(0))
            if has_read:
                unfinished = [reader for reader in unfinished if not reader.choice.finish_reason]
            elif flight.problem:
                raise Refusal.of(flight.problem)
            elif not flight.has_started:
                async with self._service.queueing("an engine", clock):
                    await flight.news.wait()
                spoke_at = time.monotonic()
            elif not await _is_set_within(flight.news, spoke_at + _QUIET_S - time.monotonic()):
                yield [Delta(unfinished[0].choice.index)]
                spoke_at = time.monotonic()

    def _batches(self, readers: list[ChoiceReader]) -> Iterator[tuple[list[Delta], int]]:
        """A delta from each reader that has one, in batches of a millisecond or two of work."""
        work_per_token = 1 + (readers[0].track.job.num_top_logprobs or 0) + len(self.options.stop)
        deltas, work = [], 0
        for delta in filter(None, map(ChoiceReader.read, readers)):
            deltas.append(delta)
            work += _WORK_PER_DELTA + work_per_token * len(delta.tokens) + delta.num_characters // 256
            if work >= _WORK_PER_BATCH:
                yield deltas, work
                deltas, work = [], 0
        if deltas:
            yield deltas, work

    def _count_cached_tokens(self) -> None:
        self.num_cached_tokens = sum(track.num_cached_tokens or 0 for track in self._prompts)

    async def _settle(self, delta: Delta) -> None:
        reader = self.readers[delta.index]
        self._meter.add_text(delta.num_characters)
        if not delta.is_echo:
            self._measure(delta)
        if not delta.finish_reason:
            return
        self._service.supervisor.stop_job(reader.track)
        if self.options.expectation and delta.finish_reason != "length":
            async with self._service.queueing("the check of its reply"):
                await self._service.guards.ask(
                    Verify(self.options.expectation, reader.content, reader.tool_calls)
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
        self.num_completion_tokens += len(delta.tokens)
        metrics.generation_tokens.inc(len(delta.tokens))


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
