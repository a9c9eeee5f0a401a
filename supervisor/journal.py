"""Each live request and the tokens that it has been given. It is all that a new engine needs."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ..contract.checks import Checked
from ..contract.errors import Problem
from ..contract.jobs import FinishReason, Job, Output
from .policy.fault_history import ProgressKind
from .scores import PackedScores
from .timeline import Timeline

_AFFINITY_TOKENS = 64


@dataclass(eq=False)
class JobState:
    """One job. The job's own `output_ids` and `next_to_score` are kept up to date."""

    request: "RequestState"
    job: Job
    scores: PackedScores = field(default_factory=PackedScores)
    prompt_scores: PackedScores = field(default_factory=PackedScores)
    num_cached_tokens: int | None = None
    finish_reason: FinishReason | None = None
    embedding: bytes = b""
    # New at each dispatch, so that what an engine says of a job it has lost is ignored.
    job_id: int | None = None
    furthest: int = 0  # the most tokens that any engine has computed for it
    has_token_on_engine: bool = False

    def copy_job(self) -> Job:
        """The job as it stands now. Later tokens do not change the copy."""
        return msgspec.structs.replace(self.job, output_ids=list(self.job.output_ids))

    def record(self, output: Output) -> ProgressKind | None:
        """Returns how the job got further than it ever has, if it did."""
        length = len(self.job.prompt_ids) + len(self.job.output_ids)
        is_decode = self.has_token_on_engine and output.start + 1 == length
        self.has_token_on_engine |= bool(output.token_ids)
        self.job.output_ids += output.token_ids
        self.scores += output.scores
        if output.prompt_scores:
            self.prompt_scores += output.prompt_scores
            position = 1 + len(self.prompt_scores)
            self.job.next_to_score = position if position < len(self.job.prompt_ids) else None
        if self.num_cached_tokens is None:
            self.num_cached_tokens = output.num_cached_tokens
        self.finish_reason = output.finish_reason
        num_further = max(0, output.num_computed_tokens - self.furthest)
        self.furthest += num_further
        self.request.position += num_further
        if output.embedding:
            self.embedding = output.embedding
            return ProgressKind.DECODE  # it shows that all of the job's work can be done
        if output.token_ids or output.finish_reason:
            return ProgressKind.DECODE if is_decode else ProgressKind.FIRST_TOKEN
        return ProgressKind.PREFILL if num_further else None


class RequestState:
    """One request. Its reader goes at its own pace; what waits for it is bounded by `max_tokens`."""

    def __init__(
        self,
        number: int,
        request_id: str,
        checked: Checked,
        on_end: Callable[[], None],
        on_output: Callable[[Output], None],
    ) -> None:
        self.number = number
        self.request_id = request_id
        self.fingerprint = checked.fingerprint
        self.units = checked.units
        self.encoded_keys: set[str] = set()
        self.position = 0  # tokens computed and image units encoded, each counted once
        self.jobs = [JobState(self, job) for job in checked.jobs]
        self.on_end = on_end
        self.on_output = on_output  # raises Refusal if the gateway has no room for it
        self.problem: Problem | None = None
        self.timeline = Timeline(time.monotonic())
        self.was_interrupted = False  # its engine died, and it has not been dispatched again
        self.news = asyncio.Event()  # set when it is first scheduled, gets output, or ends

    @property
    def has_started(self) -> bool:
        return self.timeline.scheduled_at is not None

    @property
    def live_jobs(self) -> list[JobState]:
        return [job_state for job_state in self.jobs if job_state.finish_reason is None]

    @property
    def affinity(self) -> int | None:
        """A key for routing, equal for requests that begin alike enough to share cached pages."""
        job = self.jobs[0].job
        if job.image_spans:
            return hash((job.cache_salt, job.image_spans[0].key))
        is_long = len(job.prompt_ids) > _AFFINITY_TOKENS
        return hash((job.cache_salt, *job.prompt_ids[:_AFFINITY_TOKENS])) if is_long else None


class Journal:
    def __init__(self) -> None:
        self.requests: dict[int, RequestState] = {}
        self.jobs: dict[int, JobState] = {}  # those that an engine has, by job id
        self._numbers = itertools.count()

    def open(
        self,
        request_id: str,
        checked: Checked,
        on_end: Callable[[], None],
        on_output: Callable[[Output], None],
    ) -> RequestState:
        request = RequestState(next(self._numbers), request_id, checked, on_end, on_output)
        self.requests[request.number] = request
        return request

    def attach(self, request: RequestState) -> dict[int, Job]:
        """Gives the unfinished jobs new ids, and returns them as they stand now, to be sent to an engine."""
        jobs = {}
        for job_state in request.live_jobs:
            job_state.job_id, job_state.has_token_on_engine = next(self._numbers), False
            self.jobs[job_state.job_id] = job_state
            jobs[job_state.job_id] = job_state.copy_job()
        return jobs

    def detach(self, job_states: list[JobState]) -> list[int]:
        """From now on, ignore the engine's outputs for these jobs. Returns the ids that they had."""
        job_ids = [job_state.job_id for job_state in job_states if job_state.job_id is not None]
        for job_id in job_ids:
            self.jobs.pop(job_id).job_id = None
        return job_ids

    def requests_of(self, job_ids: list[int] | tuple[int, ...]) -> list[RequestState]:
        return list({self.jobs[job_id].request: None for job_id in job_ids if job_id in self.jobs})

    def close(self, request: RequestState, problem: Problem | None) -> None:
        del self.requests[request.number]
        request.problem = problem
        request.timeline.end_pause(time.monotonic())
        request.units = {}
        request.news.set()
        request.on_end()
