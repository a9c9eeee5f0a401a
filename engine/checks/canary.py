"""A known-answer test that takes the same path as every job. It tells a broken engine from a bad request."""

import math

import torch

from ...contract.jobs import Job, Sampling
from ...contract.model import Capacity
from ..kernels.kv_pool import CANARY_PAGE
from ..runner import Runner
from ..scheduling.scheduler import Budget, Scheduler, SchedulerConfig
from ..scheduling.sequence import Sequence

CANARY_JOB_ID = -1
_PROMPT_LENGTH = 10


class CanaryError(Exception):
    pass


class Canary:
    def __init__(self, runner: Runner, page_size: int, expected: list[float] | None) -> None:
        """Without `expected`, the first answer becomes the known one."""
        self.expected = expected
        self._runner = runner
        self._page_size = page_size
        self._tolerance = 0.01 if runner.model.dtype == torch.float32 else 0.5

    def check(self) -> None:
        self._check_arithmetic()
        answer = self._ask()
        self.expected = self.expected or answer
        error = max(abs(got - want) for got, want in zip(answer, self.expected, strict=True))
        if not error <= self._tolerance:
            raise CanaryError(f"known log-probabilities are off by {error:.3g}")

    def _check_arithmetic(self) -> None:
        """Compare a matrix product with the CPU's. These small integers are exact in every dtype."""
        matrix = (torch.arange(64 * 64) * 7 % 5 - 2).view(64, 64)
        on_device = matrix.to(self._runner.model.device, self._runner.model.dtype)
        if not torch.equal((on_device @ on_device).cpu().long(), matrix @ matrix):
            raise CanaryError("a matrix product differs from the CPU's")

    def _ask(self) -> list[float]:
        """Score a fixed prompt in a page of its own: all but its last token, then that one as a decode."""
        job = Job(
            prompt_ids=[(100 + 37 * index) % self._runner.num_sampleable for index in range(_PROMPT_LENGTH)],
            seed=0,
            max_tokens=1,
            sampling=Sampling(temperature=0),
            num_top_logprobs=0,
            next_to_score=1,
        )
        sequence = Sequence(CANARY_JOB_ID, job)
        scheduler = Scheduler(
            Capacity(self._page_size, 1), CANARY_PAGE, Budget(_PROMPT_LENGTH - 1, 1), SchedulerConfig(1)
        )
        scheduler.add(sequence)
        while not sequence.finish_reason:
            if scheduler.update(self._runner.run(scheduler.schedule())):
                raise CanaryError("a known prompt gave logits that are not finite")
        output = sequence.take_output()
        return [math.nan if s.logprob is None else s.logprob for s in output.prompt_scores + output.scores]
