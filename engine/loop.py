"""The engine's main loop: take in messages, then schedule, run and update, and report each step.

Out of memory and NaN go to the recovery policy. Any other fault ends the process.
"""

import time

import torch

from ..contract.errors import Code, Problem, Refusal
from ..contract.faults import Fault, FaultKind
from ..contract.frames import Channel
from ..contract.messages import Arm, Cancel, Load, PlannedStep, Report, SpareCore, Submit
from .checks.canary import Canary
from .checks.injection import Injector
from .device.cores import Threads
from .device.diagnosis import diagnose
from .device.ranks import RankError
from .recovery import RecoveryPolicy, Remedy
from .sampling.grammar import GrammarError
from .sampling.outcomes import NoToken, SamplingError
from .scheduling.base import BaseScheduler
from .scheduling.intake import JobIntake
from .scheduling.sequence import CANARY_JOB_ID, Sequence
from .scheduling.step import Step, StepRunner

_IDLE_REPORT_S = 1.0
_GRAMMAR_POLL_S = 0.002
_CANARY_INTERVAL_S = 30.0
_MESSAGES_BETWEEN_STEPS = 256


class _FatalFault(Exception):
    """This engine must be replaced."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class EngineLoop:
    def __init__(
        self,
        channel: Channel,
        intake: JobIntake,
        scheduler: BaseScheduler,
        runner: StepRunner,
        canary: Canary,
        injector: Injector | None,
        threads: Threads | None = None,
    ) -> None:
        self._channel = channel
        self._intake = intake
        self._scheduler = scheduler
        self._runner = runner
        self._canary = canary
        self._injector = injector
        self._recovery = RecoveryPolicy(scheduler)
        self._sequences: dict[int, Sequence] = {}
        self._report = Report()
        self._canary_due = time.monotonic() + _CANARY_INTERVAL_S
        self._threads = threads

    def inherit_pages(self) -> None:
        """Before the engine says that it is ready, so that a failure is not blamed on a request."""
        self._scheduler.inherit_pages(heartbeat=lambda: self._send(None))

    def run(self) -> None:
        try:
            self._loop()
        except _FatalFault as error:
            self._channel.send(error.fault)

    def _loop(self) -> None:
        while True:
            self._receive()
            self._add_canary_if_due()
            step = self._scheduler.schedule()
            job_ids = [sequence.id for sequence in step.sequences]
            self._send(PlannedStep(job_ids, self._runner.flops(step)) if job_ids else None)
            if self._threads:
                self._threads.adapt(is_busy=bool(job_ids))
            if job_ids:
                self._run(step)
            elif not self._channel.poll(_GRAMMAR_POLL_S if self._intake.is_busy else _IDLE_REPORT_S):
                self._when_idle()

    def _receive(self) -> None:
        for _ in range(_MESSAGES_BETWEEN_STEPS):
            if not self._channel.poll(0):
                break
            match self._channel.receive():
                case Submit() as submit:
                    self._sequences.update(
                        {sequence.id: sequence for sequence in self._intake.accept(submit)}
                    )
                case Cancel(job_ids):
                    for job_id in self._sequences.keys() & job_ids:
                        self._end(self._sequences[job_id])
                case Arm(injection) if self._injector:
                    self._injector.arm(injection)
                case SpareCore() as order:
                    self._spare_core(order)
        for sequence, error in self._intake.take_ready():
            self._report.accepted.append(sequence.id)
            if error:
                self._fail(sequence, error)
            elif sequence.finish_reason:
                self._report_progress(sequence)
            else:
                self._scheduler.add(sequence)

    def _spare_core(self, order: SpareCore) -> None:
        if self._threads:
            self._threads.spare_core(is_spared=order.is_spared)
        self._channel.send(order)

    def _add_canary_if_due(self) -> None:
        """Some damage shows only in a batch, and a busy engine may never be idle."""
        if self._sequences and CANARY_JOB_ID not in self._sequences and time.monotonic() >= self._canary_due:
            self._sequences[CANARY_JOB_ID] = self._canary.question()
            self._scheduler.add(self._sequences[CANARY_JOB_ID])

    def _send(self, next_step: PlannedStep | None) -> None:
        report, self._report = self._report, Report()
        report.tally = self._scheduler.take_tally()
        load = self._scheduler.load
        num_running, num_waiting = load.num_running, load.num_waiting + len(self._intake)
        if canary := self._sequences.get(CANARY_JOB_ID):  # the gauges count only callers' jobs
            is_running = canary.is_running and num_running > 0
            num_running, num_waiting = num_running - is_running, max(0, num_waiting - (not is_running))
        report.load = Load(num_running, num_waiting, load.cache_usage)
        report.next_step = next_step
        self._channel.send(report)

    def _when_idle(self) -> None:
        if not self._sequences:
            assert self._scheduler.load == Load(), "pages have leaked"
            if time.monotonic() >= self._canary_due:
                self._check_health()

    def _check_health(self) -> None:
        self._send(PlannedStep([], self._runner.flops(Step())))
        self._canary.check()
        self._canary_due = time.monotonic() + _CANARY_INTERVAL_S

    def _run(self, step: Step) -> None:
        try:
            errors = self._scheduler.update(self._runner.run(step))
            remedy = self._recovery.after_step(step, errors)
            self._report_step(step, errors)
            self._apply(remedy)
            self._propose_drafts(step)
            return
        except (RankError, _FatalFault):
            raise
        except Exception as error:
            fault = diagnose(error, self._runner.device)
            if fault.kind != FaultKind.OOM:
                raise
        # Outside the handler, where the traceback no longer holds the step's tensors.
        if self._runner.device.type == "cuda":
            torch.cuda.empty_cache()
        self._apply(self._recovery.after_out_of_memory(step, fault.cause))

    def _apply(self, remedy: Remedy) -> None:
        if remedy.fatal:
            raise _FatalFault(remedy.fatal)
        if remedy.survived:
            self._report.survived.append(remedy.survived)
        for sequence, fault in remedy.culprits.items():
            # If the canary fails too, the engine is at fault and not the request, and this raises.
            self._check_health()
            self._report.culprits.append(fault)
            self._end(sequence)
        if remedy.pause_s:
            self._send(None)
            time.sleep(remedy.pause_s)

    def _report_step(self, step: Step, errors: dict[Sequence, SamplingError]) -> None:
        for sequence in step.sequences:
            if sequence not in errors:
                self._report_progress(sequence)
            elif errors[sequence] is not NoToken.NOT_FINITE:
                self._fail(sequence, errors[sequence])
        self._report.features |= {image.key: image.features for image in step.images if image.features}

    def _propose_drafts(self, step: Step) -> None:
        decoding = [
            s for s in step.sequences if s.is_running and s.num_uncomputed_tokens == 1 and s.num_output_tokens
        ]
        self._scheduler.set_drafts(self._runner.propose(decoding))

    def _report_progress(self, sequence: Sequence) -> None:
        if not sequence.is_canary:
            self._report.outputs.append(sequence.take_output())
        elif sequence.finish_reason:
            self._canary.judge(sequence)  # if this raises, no token of this step is sent
            self._canary_due = time.monotonic() + _CANARY_INTERVAL_S
        if sequence.finish_reason:
            self._end(sequence)

    def _fail(self, sequence: Sequence, error: SamplingError | Refusal) -> None:
        if isinstance(error, Refusal):
            problem = error.problem
        elif isinstance(error, GrammarError):
            problem = Problem(Code.SCHEMA_VIOLATION, f"The reply cannot go on: {error}")
        else:
            problem = Problem(
                Code.INVALID_VALUE,
                "No token is left to choose: the output format, allowed_token_ids, bad_words and min_tokens "
                "together forbid them all. Relax one of them.",
            )
        self._report.failures[sequence.id] = problem
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.id, None)
        self._intake.discard(sequence)
        self._scheduler.remove(sequence)
