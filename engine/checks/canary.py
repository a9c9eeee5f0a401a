"""A known-answer test that takes the same path as every job. It tells a broken engine from a bad request."""

import math
from collections.abc import Callable

import numpy as np
import torch

from ...contract.jobs import Job, Output, Sampling
from ..scheduling.base import BaseScheduler
from ..scheduling.sequence import Sequence
from ..scheduling.step import StepRunner

CANARY_JOB_ID = -1
_PROMPT_LENGTH = 10
_VECTOR_SIZE = 64


class CanaryError(Exception):
    pass


class Canary:
    def __init__(
        self, runner: StepRunner, new_scheduler: Callable[[], BaseScheduler], expected: list[float] | None
    ) -> None:
        """`new_scheduler` gives an empty one. Without `expected`, the first answer becomes the known one."""
        self.expected = expected
        self._runner = runner
        self._new_scheduler = new_scheduler
        self._tolerance = 0.01 if runner.dtype == torch.float32 else 0.5

    def check(self) -> None:
        self._check_arithmetic()
        answer = self._ask()
        self.expected = self.expected or answer
        error = max(abs(got - want) for got, want in zip(answer, self.expected, strict=True))
        if not error <= self._tolerance:
            raise CanaryError(f"a known answer is off by {error:.3g}")

    def _check_arithmetic(self) -> None:
        """Compare a matrix product with the CPU's. These small integers are exact in every dtype."""
        matrix = (torch.arange(64 * 64) * 7 % 5 - 2).view(64, 64)
        on_device = matrix.to(self._runner.device, self._runner.dtype)
        if not torch.equal((on_device @ on_device).cpu().long(), matrix @ matrix):
            raise CanaryError("a matrix product differs from the CPU's")

    def _ask(self) -> list[float]:
        """Score a fixed prompt and two fixed tokens after it, the second in a decode step."""
        job = Job(
            prompt_ids=self._prompt_ids(),
            seed=0,
            max_tokens=2,
            sampling=Sampling(temperature=0, allowed_token_ids=(7,)),
            num_top_logprobs=0,
            next_to_score=1,
        )
        output = self._run(job)
        return [math.nan if s.logprob is None else s.logprob for s in output.prompt_scores + output.scores]

    def _prompt_ids(self) -> list[int]:
        return [(100 + 37 * index) % self._runner.num_sampleable for index in range(_PROMPT_LENGTH)]

    def _run(self, job: Job) -> Output:
        sequence = Sequence(CANARY_JOB_ID, job)
        scheduler = self._new_scheduler()
        scheduler.add(sequence)
        while not sequence.finish_reason:
            if scheduler.update(self._runner.run(scheduler.schedule())):
                raise CanaryError("a known prompt gave results that are not finite")
        scheduler.remove(sequence)
        return sequence.take_output()


class EmbeddingCanary(Canary):
    def _ask(self) -> list[float]:
        """The first numbers of a fixed prompt's vector, scaled so that they are about 1 in size."""
        job = Job(prompt_ids=self._prompt_ids(), seed=0, max_tokens=0, embedding_size=_VECTOR_SIZE)
        vector = np.frombuffer(self._run(job).embedding, "<f4")
        scaled: list[float] = (vector / (np.sqrt(np.mean(vector**2)) or 1)).tolist()
        return scaled
