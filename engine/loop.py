"""The engine's life: receive, schedule, report, run. A fault has a cure here, or ends the process."""

import time

import torch

from ..contract.errors import Code, Problem
from ..contract.faults import Fault, FaultKind
from ..contract.frames import Channel
from ..contract.messages import Arm, Cancel, Load, PlannedStep, Report, Submit, Tally
from .checks.canary import Canary
from .checks.injection import Injector
from .device.cores import Threads
from .device.diagnosis import diagnose
from .device.ranks import RankError
from .runner import Runner, Trouble
from .sampling.grammar import GrammarError
from .sampling.sampler import NoToken
from .scheduling.intake import Intake
from .scheduling.scheduler import Chunk, Scheduler, Step
from .scheduling.sequence import Sequence

_IDLE_REPORT_S = 1.0
_GRAMMAR_POLL_S = 0.002
_CANARY_INTERVAL_S = 30.0
_MESSAGES_BETWEEN_STEPS = 256
_OOMS_ALONE_TO_CONVICT = 5
_FIRST_OOM_PAUSE_S = 0.05


class _Unfit(Exception):
    """Only a new engine can help."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class EngineLoop:
    def __init__(
        self, channel: Channel, intake: Intake, scheduler: Scheduler, runner: Runner, canary: Canary
    ) -> None:
        self._channel = channel
        self._intake = intake
        self._scheduler = scheduler
        self._runner = runner
        self._canary = canary
        self._sequences: dict[int, Sequence] = {}
        self._report = Report()
        self._canary_due = time.monotonic() + _CANARY_INTERVAL_S
        self._num_ooms_in_a_row = 0
        self._ooms_paused_for = 0  # the highest count that has had its pause since a step last fitted
        self._threads = Threads()

    def run(self) -> None:
        try:
            self._loop()
        except _Unfit as unfit:
            self._channel.send(unfit.fault)

    def _loop(self) -> None:
        while True:
            self._receive()
            step = self._scheduler.schedule()
            job_ids = [sequence.id for sequence in step.sequences]
            self._send(PlannedStep(job_ids, self._runner.flops(step)) if job_ids else None)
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
                case Arm(injection) if isinstance(self._runner.hook, Injector):
                    self._runner.hook.arm(injection)
        for sequence, error in self._intake.take_ready():
            self._report.accepted.append(sequence.id)
            if error:
                self._fail(sequence, error)
            elif sequence.finish_reason:
                self._report_progress(sequence)
            else:
                self._scheduler.add(sequence)

    def _send(self, next_step: PlannedStep | None) -> None:
        report, self._report = self._report, Report()
        report.tally, self._scheduler.tally = self._scheduler.tally, Tally()
        load = self._scheduler.load
        report.load = Load(load.num_running, load.num_waiting + len(self._intake), load.cache_usage)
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
            troubles = self._runner.run(step, self._scheduler.fresh_pages, self._scheduler.tally)
            self._advance(step, troubles)
        except (RankError, _Unfit):
            raise
        except Exception as error:
            fault = diagnose(error, self._runner.model.device)
            if fault.kind != FaultKind.OOM:
                raise
        else:
            self._num_ooms_in_a_row = self._ooms_paused_for = 0
            self._scheduler.note_fit(step)
            return
        # Outside the handler, where the traceback no longer holds the step's tensors.
        self._shrink(step, fault)

    def _advance(self, step: Step, troubles: dict[Sequence, Trouble]) -> None:
        for chunk in step.chunks:
            if chunk.sequence not in troubles:
                self._scheduler.advance(chunk)
        if spoiled := [chunk for chunk in step.chunks if troubles.get(chunk.sequence) is NoToken.NOT_FINITE]:
            self._recompute_or_blame(spoiled, has_sound_mates=len(spoiled) < len(step.chunks))
        for sequence in step.sequences:
            if sequence not in troubles:
                self._report_progress(sequence)
            elif troubles[sequence] is not NoToken.NOT_FINITE:
                self._fail(sequence, troubles[sequence])
        self._report.features |= {
            picture.key: picture.features for picture in step.pictures if picture.features
        }
        decoding = [
            s for s in step.sequences if s.pages and s.num_uncomputed_tokens == 1 and s.num_output_tokens
        ]
        self._runner.proposer.propose(decoding)

    def _report_progress(self, sequence: Sequence) -> None:
        self._report.outputs.append(sequence.take_output())
        if sequence.finish_reason:
            self._end(sequence)

    def _fail(self, sequence: Sequence, trouble: Trouble) -> None:
        if isinstance(trouble, GrammarError):
            problem = Problem(Code.SCHEMA_VIOLATION, f"The reply cannot go on: {trouble}")
        else:
            problem = Problem(
                Code.INVALID_VALUE,
                "No token is left to choose: the output format, allowed_token_ids, bad_words and min_tokens "
                "together forbid them all. Relax one of them.",
            )
        self._report.failures[sequence.id] = problem
        self._end(sequence)

    def _recompute_or_blame(self, spoiled: list[Chunk], *, has_sound_mates: bool) -> None:
        """Once from clean pages. If that fails too, the fault is a request's only if no other shares it."""
        fault = Fault(FaultKind.NAN, "logits were not finite", tuple(chunk.sequence.id for chunk in spoiled))
        requests = {chunk.sequence.request for chunk in spoiled}
        is_shared = not has_sound_mates and len(requests) > 1
        if is_shared and any(chunk.sequence.nan_at is not None for chunk in spoiled):
            raise _Unfit(Fault(FaultKind.NAN, "logits were not finite twice, in every request of a step"))
        self._report.survived.append(fault)
        for sequence, _, stop in spoiled:
            self._scheduler.distrust(sequence)
            sequence.nan_at = min(stop, len(sequence))
            if not is_shared:
                sequence.nan_strikes += 1
                sequence.nan_positions.append(sequence.nan_at)
            for picture in sequence.pictures.values():
                if picture.unit.pixels is not None:
                    picture.features = None
        for sequence, _, _ in spoiled:
            if sequence.causes_nan:
                self._convict(sequence, FaultKind.NAN, "its logits were not finite, again and again")

    def _shrink(self, step: Step, fault: Fault) -> None:
        if self._runner.model.device.type == "cuda":
            torch.cuda.empty_cache()
        self._report.survived.append(Fault(fault.kind, fault.cause, tuple(s.id for s in step.sequences)))
        for sequence in step.sequences:
            sequence.draft_ids = []
            if sequence.finish_reason:
                self._report_progress(sequence)
        self._scheduler.note_out_of_memory(step)
        first = step.sequences[0]
        if first.num_ooms_alone >= _OOMS_ALONE_TO_CONVICT:
            self._convict(first, FaultKind.OOM, "it does not fit in memory even alone")
            self._scheduler.budget.restore()
            self._ooms_paused_for = 0
        elif first.num_ooms_alone > self._ooms_paused_for and self._num_ooms_in_a_row:
            # Nothing fits at all, so another program may be holding the memory for a moment.
            # One pause serves all the sequences that take turns, however many they are.
            self._ooms_paused_for = first.num_ooms_alone
            self._send(None)
            time.sleep(_FIRST_OOM_PAUSE_S * 2**first.num_ooms_alone)
        self._num_ooms_in_a_row += 1

    def _convict(self, sequence: Sequence, kind: FaultKind, cause: str) -> None:
        # If the control request fails too, the fault is the engine's, and this raises.
        self._check_health()
        self._report.culprits.append(Fault(kind, cause, (sequence.id,)))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.id, None)
        self._intake.discard(sequence)
        self._scheduler.remove(sequence)
