"""A reply's life: submit it, read it through a cursor, cancel it. It knows nothing of any connection.

The engine goes on whether or not anyone reads. Stop strings, the schema check and the token metrics apply
as a cursor reads. Whoever submits a reply must close it, since until then its memory stays reserved.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator

from ...contract.checks import Checked, ReplyOptions, Verify
from ...contract.errors import Refusal
from ...contract.jobs import Output, Score
from ...supervisor.journal import RequestState
from ..monitoring.phases import Phases
from ..requests.admission import Reservation
from ..requests.queueing import QueueClock
from ..requests.sizes import OutputMeter
from ..service import Service
from .choice import Choice, Delta
from .cursor import Cursor, count_cached_tokens, one_for_each_prompt

_KEEP_ALIVE_S = 15.0
_WORK_TO_PACE = 128  # after a batch of deltas this costly, a reader takes turns with other such readers


def submit(
    service: Service, request_id: str, checked: Checked, reservation: Reservation, arrived_at: float
) -> "Reply":
    """Raises Refusal if there is no room for the reply, or if the supervisor will not take the request."""
    meter, has_ended = OutputMeter(reservation, checked.jobs), asyncio.Event()

    def on_end() -> None:
        reservation.release_slot()  # so that a slow reader keeps nobody out
        reservation.hold("images", 0)
        has_ended.set()

    request = service.supervisor.submit(request_id, checked, on_end, meter.add_output)
    return Reply(service, request, checked.options, reservation, meter, arrived_at, has_ended)


class Reply:
    def __init__(
        self,
        service: Service,
        request: RequestState,
        options: ReplyOptions,
        reservation: Reservation,
        meter: OutputMeter,
        arrived_at: float,
        has_ended: asyncio.Event,
    ) -> None:
        self._service = service
        self._request = request
        self._options = options
        self._reservation = reservation
        self._meter = meter
        self._has_ended = has_ended
        self._is_cancelled = False
        self._last_token_at: dict[int, float] = {}
        # For the log and the metrics, which read these after `close`.
        self.user = options.user
        self.arrived_at = arrived_at
        self.timeline = request.timeline
        # Each choice's progress: the furthest that any cursor has read, or that an earlier server got.
        self.choices = [Choice(index, len(state.job.output_ids)) for index, state in enumerate(request.jobs)]
        self.num_prompt_tokens = sum(len(state.job.prompt_ids) for state in one_for_each_prompt(request.jobs))
        self.num_cached_tokens = 0  # set by `close`
        self.first_token_s: float | None = None
        reservation.retain()

    @property
    def request_id(self) -> str:
        return self._request.request_id

    @property
    def num_completion_tokens(self) -> int:
        return sum(choice.num_tokens for choice in self.choices)

    def restore(self, scores: list[Score], num_cached_tokens: int) -> None:
        """Adds the logprobs and the cache count to a reply that goes on from an earlier server's tokens."""
        (state,) = self._request.jobs
        self._meter.add_output(Output(0, 0, token_ids=state.job.output_ids, scores=scores))
        state.scores += scores
        state.num_cached_tokens = num_cached_tokens

    @contextlib.contextmanager
    def open_cursor(self) -> Iterator[Cursor]:
        """A cursor at the reply's beginning. What it holds counts against the reply's reservation."""
        with self._meter.counting_cursor():
            cursor = Cursor(self._request.jobs, self._options, self._service.card.vocabulary)
            try:
                yield cursor
            finally:
                self._meter.remove_text(cursor.num_characters)
                cursor.close()

    async def read(self, cursor: Cursor, clock: QueueClock) -> AsyncGenerator[list[Delta], None]:
        """The deltas after the cursor, until the reply ends or is cancelled. Raises Refusal if it fails.

        During a long pause it gives an empty delta, with which a stream can be kept alive.
        """
        request, yielded_at = self._request, time.monotonic()
        while cursor.unfinished:
            request.news.clear()
            has_read = False
            for deltas, work in cursor.advance():
                has_read = True
                if cursor.options.expectation and not cursor.num_characters:
                    yield []  # opens the stream, so a schema violation is always an event, never a status
                for delta in deltas:
                    self._count(cursor, delta)
                    if delta.finish_reason:
                        await self._finish_choice(cursor, delta.index, delta.finish_reason)
                yield deltas
                yielded_at = time.monotonic()
                # A reader that is far behind must not hold up other callers.
                await (self._service.pacer.pause() if work >= _WORK_TO_PACE else asyncio.sleep(0))
            if has_read:
                continue
            if request.problem:
                raise Refusal.of(request.problem)
            if self._is_cancelled:
                return
            if not request.has_started:
                async with self._service.queueing("an engine", clock):
                    await request.news.wait()
                yielded_at = time.monotonic()
            elif not await _is_set_within(request.news, yielded_at + _KEEP_ALIVE_S - time.monotonic()):
                yield [Delta(min(cursor.unfinished))]
                yielded_at = time.monotonic()

    async def wait_for_end(self, timeout_s: float) -> None:
        """Returns once the engine has no more work on it, or after the timeout."""
        await _is_set_within(self._has_ended, timeout_s)

    def cancel(self) -> None:
        """Stops the engine's work on it. The tokens so far can still be read."""
        self._is_cancelled = True
        self._service.supervisor.end(self._request)

    def close(self) -> None:
        """Cancels it, and frees all but the counts: an idle connection still refers to its last reply."""
        self.cancel()
        self.num_cached_tokens = count_cached_tokens(one_for_each_prompt(self._request.jobs))
        self._request.jobs, self._options = [], ReplyOptions()
        self._reservation.release()

    def record_success(self) -> None:
        """Adds it to the histograms of whole requests."""
        metrics, phases = self._service.metrics, Phases.of(self.timeline)
        metrics.latency.observe(time.monotonic() - self.arrived_at)
        metrics.queue_time.observe(phases.queue_s)
        metrics.prefill_time.observe(phases.prefill_s)
        metrics.decode_time.observe(phases.decode_s)
        metrics.prompt_length.observe(self.num_prompt_tokens)
        metrics.reply_length.observe(self.num_completion_tokens)
        if (num_decoded := max(choice.num_tokens for choice in self.choices) - 1) > 0:
            metrics.time_per_token.observe(phases.decode_s / num_decoded)

    def _count(self, cursor: Cursor, delta: Delta) -> None:
        """Each cursor's text takes memory, but the metrics count a token only when it is first read."""
        num_characters = delta.num_characters
        cursor.num_characters += num_characters
        self._meter.add_text(num_characters)
        furthest = self.choices[delta.index]
        num_new_tokens = cursor.readers[delta.index].choice.num_tokens - furthest.num_tokens
        if num_new_tokens <= 0 and (furthest.finish_reason or not delta.finish_reason):
            return
        furthest.num_tokens += num_new_tokens
        metrics, now = self._service.metrics, time.monotonic()
        if self.first_token_s is None:
            self.first_token_s = now - self.arrived_at
            metrics.first_token.observe(self.first_token_s)
            metrics.prompt_tokens.inc(self.num_prompt_tokens)
        if delta.index in self._last_token_at:
            metrics.inter_token.observe(now - self._last_token_at[delta.index])
        self._last_token_at[delta.index] = now
        metrics.generation_tokens.inc(num_new_tokens)

    async def _finish_choice(self, cursor: Cursor, index: int, finish_reason: str) -> None:
        service, reader, furthest = self._service, cursor.readers[index], self.choices[index]
        is_first_to_finish, furthest.finish_reason = not furthest.finish_reason, finish_reason
        service.supervisor.stop_job(reader.job_state)
        if reader.expectation and finish_reason != "length":
            async with service.queueing("the check of its reply"):
                await service.guards.ask(Verify(reader.expectation, reader.content, reader.tool_calls))
        if is_first_to_finish:
            service.metrics.note_finish(finish_reason)


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await event.wait()
    return event.is_set()
