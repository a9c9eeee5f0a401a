"""A known-answer test that takes the same path as every job. It tells a broken engine from a bad request."""

import math
from collections.abc import Callable

import numpy as np
import torch

from ...contract.jobs import Job, Output, Sampling
from ..scheduling.base import BaseScheduler
from ..scheduling.sequence import CANARY_JOB_ID, Sequence
from ..scheduling.step import StepRunner

_PROMPT_LENGTH = 10
_VECTOR_SIZE = 64


class CanaryError(Exception):
    pass


class Canary:
    def __init__(
        self,
        runner: StepRunner,
        new_scheduler: Callable[[], BaseScheduler],
        expected: list[float] | None,
        *,
        is_exact: bool = False,
    ) -> None:
        """`new_scheduler` gives an empty one. Without `expected`, the first answer becomes the known one."""
        self.expected = expected
        self._runner = runner
        self._new_scheduler = new_scheduler
        self._tolerance = 0.01 if runner.dtype == torch.float32 else 0.5
        # Batch-mates change the rounding, which can be enough to send a token to another expert.
        self._tolerance_in_batch = 0.1 if runner.dtype == torch.float32 else 2.0
        if is_exact:
            self._tolerance = self._tolerance_in_batch = 0

    def check(self) -> None:
        """Ask it alone, now."""
        sequence, scheduler = self.question(), self._new_scheduler()
        scheduler.add(sequence)
        while not sequence.finish_reason:
            if scheduler.update(self._runner.run(scheduler.schedule())):
                raise CanaryError("a known prompt gave results that are not finite")
        scheduler.remove(sequence)
        self._compare(self._answer(sequence.take_output()), self._tolerance)

    def question(self) -> Sequence:
        """A busy engine schedules this beside its jobs, and then gives it to `judge`."""
        self._check_arithmetic()
        return Sequence(CANARY_JOB_ID, self._job())

    def judge(self, sequence: Sequence) -> None:
        self._compare(self._answer(sequence.take_output()), self._tolerance_in_batch)

    def _compare(self, answer: list[float], tolerance: float) -> None:
        self.expected = self.expected or answer
        error = max(abs(got - want) for got, want in zip(answer, self.expected, strict=True))
        if not error <= tolerance:
            raise CanaryError(f"a known answer is off by {error:.3g}")

    def _check_arithmetic(self) -> None:
        """Compare a matrix product with the CPU's. These small integers are exact in every dtype."""
        matrix = (torch.arange(64 * 64) * 7 % 5 - 2).view(64, 64)
        on_device = matrix.to(self._runner.device, self._runner.dtype)
        if not torch.equal((on_device @ on_device).cpu().long(), matrix @ matrix):
            raise CanaryError("a matrix product differs from the CPU's")

    def _job(self) -> Job:
        """Score a fixed prompt and two fixed tokens after it, the second in a decode step."""
        return Job(
            prompt_ids=self._prompt_ids(),
            seed=0,
            max_tokens=2,
            sampling=Sampling(temperature=0, allowed_token_ids=(7,)),
            num_top_logprobs=0,
            next_to_score=1,
        )

    def _answer(self, output: Output) -> list[float]:
        return [math.nan if s.logprob is None else s.logprob for s in output.prompt_scores + output.scores]

    def _prompt_ids(self) -> list[int]:
        return [(100 + 37 * index) % self._runner.num_sampleable for index in range(_PROMPT_LENGTH)]


class EmbeddingCanary(Canary):
    def _job(self) -> Job:
        return Job(prompt_ids=self._prompt_ids(), seed=0, max_tokens=0, embedding_size=_VECTOR_SIZE)

    def _answer(self, output: Output) -> list[float]:
        """The first numbers of a fixed prompt's vector, scaled so that they are about 1 in size."""
        vector = np.frombuffer(output.embedding, "<f4")
        scaled: list[float] = (vector / (np.sqrt(np.mean(vector**2)) or 1)).tolist()
        return scaled
