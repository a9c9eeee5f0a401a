"""Turns submitted jobs into sequences, and keeps their grammars from holding up the steps."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ...contract.errors import Refusal
from ...contract.images import ImageSpan
from ...contract.messages import Submit
from ...contract.structure import Grammar
from ..sampling.grammar import GrammarError, GrammarRuntime, Matcher
from ..sampling.grammar_pacing import GrammarPacer, PacedMatcher, TimeAccount
from .sequence import ImageInput, Sequence

# The guards have already compiled each grammar in much less time, so only a stuck thread takes this long.
_GRAMMAR_TIMEOUT_S = 120
_COMPILER_THREADS = 4

# A prompt's rotary positions, from its spans and its length. None if they simply count up.
Positions = Callable[[tuple[ImageSpan, ...], int], NDArray[np.int64] | None]


class JobIntake:
    def __init__(
        self,
        positions: Positions,
        grammars: GrammarRuntime | None,  # None for an embedding model
        cross_attends: bool,
        pacer: GrammarPacer | None = None,
    ) -> None:
        self._positions = positions
        self._grammars = grammars
        self._cross_attends = cross_attends
        self._pacer = pacer or GrammarPacer()
        self._images: WeakValueDictionary[str, ImageInput] = WeakValueDictionary()
        self._compiler = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")
        self._builds: WeakValueDictionary[Grammar, Future[Matcher]] = WeakValueDictionary()
        self._live: dict[Sequence, None] = {}
        self._pending: dict[Sequence, None] = {}  # those that the scheduler has not had yet
        self._compiling: dict[Sequence, tuple[Future[Matcher], TimeAccount]] = {}
        self._progressed_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return bool(self._pending) or any(sequence.waits_for_grammar for sequence in self._live)

    def __len__(self) -> int:
        return len(self._pending)

    def accept(self, submit: Submit) -> Iterator[Sequence]:
        images = {
            key: self._images.setdefault(key, ImageInput(key, unit, unit.features))
            for key, unit in submit.units.items()
        }
        if not self._compiling:
            self._progressed_at = time.monotonic()
        account = TimeAccount(len(submit.jobs) or 1)
        for job_id, job in submit.jobs.items():
            positions = self._positions(job.image_spans, len(job.prompt_ids))
            sequence = Sequence(
                job_id, job, images, positions, self._cross_attends, submit.fingerprint, submit.request_id
            )
            self._live[sequence] = self._pending[sequence] = None
            if job.grammar:
                self._compiling[sequence] = self._build(job.grammar), account
            yield sequence

    def discard(self, sequence: Sequence) -> None:
        self._live.pop(sequence, None)
        self._pending.pop(sequence, None)
        if entry := self._compiling.pop(sequence, None):
            build, _ = entry
            if all(other is not build for other, _ in self._compiling.values()):
                build.cancel()

    def take_ready(self) -> Iterator[tuple[Sequence, GrammarError | Refusal | None]]:
        """New sequences that can run, and any sequence that its grammar has finished or failed."""
        yield from self._take_compiled()
        yield from self._catch_up()
        for sequence in list(self._pending):
            if sequence not in self._compiling and not sequence.waits_for_grammar:
                del self._pending[sequence]
                yield sequence, None

    def _build(self, grammar: Grammar) -> Future[Matcher]:
        """Jobs with the same grammar share one build. A cached grammar does not wait for a thread."""
        assert self._grammars is not None
        build = self._builds.get(grammar)
        if build is not None and not build.cancelled():
            return build
        if start := self._grammars.compiled(grammar):
            build = Future()
            build.set_result(start)
        else:
            build = self._compiler.submit(self._grammars.compile, grammar)
        self._builds[grammar] = build
        return build

    def _take_compiled(self) -> Iterator[tuple[Sequence, GrammarError]]:
        for sequence, (build, account) in list(self._compiling.items()):
            if not build.done():
                continue
            del self._compiling[sequence]
            self._progressed_at = time.monotonic()
            job = sequence.job
            try:
                sequence.matcher = PacedMatcher(
                    build.result(), job.output_ids, job.max_tokens, account, self._pacer
                )
            except GrammarError as error:
                self.discard(sequence)
                yield sequence, error
        if self._compiling and time.monotonic() - self._progressed_at > _GRAMMAR_TIMEOUT_S:
            raise TimeoutError("the threads that build grammars have stopped")

    def _catch_up(self) -> Iterator[tuple[Sequence, GrammarError | None]]:
        behind = {each: each.matcher for each in self._live if each.matcher and each.matcher.is_behind}
        until = self._pacer.refill(others_wait=any(map(_runs_freely, self._live)))
        for sequence in sorted(behind, key=lambda each: behind[each].rank):
            try:
                behind[sequence].catch_up(until)
            except GrammarError as error:
                self.discard(sequence)
                yield sequence, error
                continue
            sequence.finish_if_complete()
            if sequence.finish_reason:
                self.discard(sequence)
                yield sequence, None


def _runs_freely(sequence: Sequence) -> bool:
    is_paced = sequence.matcher and (sequence.matcher.is_behind or sequence.matcher.account.is_costly)
    return sequence.is_running and not is_paced
