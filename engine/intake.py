"""Turns submitted jobs into sequences, building their grammars beside the steps and not between them."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

from ..contract.messages import Submit
from .families.base import Family
from .grammar import GrammarError, GrammarRuntime, Matcher
from .sequence import Picture, Sequence

# The guards compiled each grammar in a fraction of this.
_GRAMMAR_TIMEOUT_S = 120


class Intake:
    def __init__(self, family: Family, grammars: GrammarRuntime, cross_attends: bool) -> None:
        self._family = family
        self._grammars = grammars
        self._cross_attends = cross_attends
        self._pictures: WeakValueDictionary[str, Picture] = WeakValueDictionary()
        self._builder = ThreadPoolExecutor(2, "grammar")
        self._pending: dict[Sequence, Future[Matcher] | None] = {}
        self._progressed_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._pending)

    def accept(self, submit: Submit) -> Iterator[Sequence]:
        pictures = {
            key: self._pictures.setdefault(key, Picture(key, unit, unit.features))
            for key, unit in submit.units.items()
        }
        if not self._pending:
            self._progressed_at = time.monotonic()
        for job_id, job in submit.jobs.items():
            positions = self._family.positions(job.image_spans, len(job.prompt_ids))
            sequence = Sequence(
                job_id, job, pictures, positions, self._cross_attends, submit.fingerprint, submit.request_id
            )
            build = self._grammars.matcher
            self._pending[sequence] = (
                self._builder.submit(build, job.grammar, job.output_ids) if job.grammar else None
            )
            yield sequence

    def discard(self, sequence: Sequence) -> None:
        if building := self._pending.pop(sequence, None):
            building.cancel()

    def take_ready(self) -> Iterator[tuple[Sequence, GrammarError | None]]:
        for sequence, building in list(self._pending.items()):
            if building and not building.done():
                continue
            del self._pending[sequence]
            self._progressed_at = time.monotonic()
            try:
                sequence.matcher = building.result() if building else None
                if sequence.matcher and sequence.matcher.is_finished:
                    sequence.finish_reason = "stop"
            except GrammarError as error:
                yield sequence, error
            else:
                yield sequence, None
        if self._pending and time.monotonic() - self._progressed_at > _GRAMMAR_TIMEOUT_S:
            raise TimeoutError("the threads that build grammars have stopped")
