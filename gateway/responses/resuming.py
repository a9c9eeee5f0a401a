"""Makes a stored background response run again, from its request and its tokens so far."""

import time
from contextlib import ExitStack

import msgspec
import structlog

from ...contract.checks import Check, Checked
from ...contract.errors import Code, Refusal
from ...contract.jobs import Job
from ...contract.responses import ResponseOptions
from ..apis import responses
from ..apis.responses.encoder import ResponseEncoder, split_options
from ..checking import RequestChecker
from ..replies.reply import submit
from ..requests.admission import Reservation
from ..requests.sizes import COPIES_TO_SEND, size_of_jobs
from ..service import Service
from ..store.responses import ResponseStore, Unfinished
from ..store.schema import Progress, StoredRequest
from .background import BackgroundRun, NoLongerOurs

log = structlog.get_logger()


class Resumer:
    def __init__(self, service: Service, store: ResponseStore) -> None:
        self._service = service
        self._store = store
        self._checker = RequestChecker(service)

    async def resume(
        self, row: Unfinished, reservation: Reservation, cleanup: ExitStack
    ) -> tuple[BackgroundRun, float | None] | None:
        """The run and its deadline, or None if the server is too busy. Raises Refusal if it cannot go on."""
        # Claimed before it is read, so that a death in any of what follows counts against it.
        if not await self._store.claim(row.id):
            raise NoLongerOurs
        service = self._service
        stored, progress, num_events = await self._store.load(row.id)
        try:
            checked, options = await self._check(stored, progress, reservation)
            reply = submit(service, row.request_id or row.id, checked, reservation, time.monotonic())
            cleanup.callback(reply.close)
            if progress.token_ids:
                reply.restore(progress.scores, progress.num_cached_tokens)
        except Refusal as refusal:
            if refusal.problem.code in (Code.OVERLOADED, Code.ENGINE_UNAVAILABLE):
                return None
            raise
        cursor = cleanup.enter_context(reply.open_cursor())
        encoder = ResponseEncoder(row.id, service.settings.model_names[0], cursor, options, row.created_at)
        run = BackgroundRun(service, self._store, reply, cursor, encoder, reservation)
        await run.catch_up(progress, num_events)
        log.info(
            "response resumed", response_id=row.id, request_id=row.request_id, tokens=len(progress.token_ids)
        )
        return run, stored.deadline

    async def _check(
        self, stored: StoredRequest, progress: Progress, reservation: Reservation
    ) -> tuple[Checked, ResponseOptions]:
        """This server's limits may differ from the last one's, so its own guards decide."""
        service = self._service
        task = Check(
            responses.API.name,
            stored.body,
            service.capacity,
            stored.fallback_seed,
            stored.fetched,
            stored.items,
        )
        reservation.hold("body", COPIES_TO_SEND * task.num_bytes)
        _, answer = await self._checker.check_task(task, reservation, service.queue_clock())
        assert isinstance(answer, Checked)
        checked, options, _ = split_options(answer)
        reservation.hold("jobs", size_of_jobs(checked))
        job = _continued(checked.jobs[0], stored.prompt_ids, progress.token_ids)
        return msgspec.structs.replace(checked, jobs=[job]), options


def _continued(job: Job, prompt_ids: list[int], output_ids: list[int]) -> Job:
    """Keeps the first prompt, since a template may write today's date. Image spans tie a job to its own."""
    if job.image_spans:
        prompt_ids = job.prompt_ids
    max_tokens = min(job.max_tokens, job.max_length - len(prompt_ids))
    if len(output_ids) >= max_tokens:
        message = (
            f"The response has {len(output_ids)} tokens, and the server that took over has room for "
            f"{max_tokens}. Send the request again."
        )
        raise Refusal(Code.CONTEXT_LENGTH_EXCEEDED, message)
    return msgspec.structs.replace(
        job, prompt_ids=prompt_ids, max_tokens=max_tokens, output_ids=list(output_ids)
    )
