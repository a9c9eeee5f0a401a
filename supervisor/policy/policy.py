"""What the supervisor does, with no I/O: events and a clock go in, and `decide` gives the actions.

`lifecycle.py` says when an engine starts, `isolation.py` who is tried, and `routing.py` where a request goes.
This module joins them. Trials use one replica, the court, so that a suspect cannot take down the others.
If the court is the only replica that is ready, then after each failed trial there is a recess, as long as
the time that the trial cost, in which it serves the streams that are known to be harmless. Those streams
also run beside a trial of requests that have nothing against them yet.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...contract.faults import FaultKind
from .isolation import Blame, Verdict
from .fault_history import Gain
from .lifecycle import Replica, State
from .routing import Router

_NEWCOMERS_PER_TRIAL = 16
_REPLAY_PATIENCE_S = 30.0
_NOBODYS_FAULT = (FaultKind.CANARY, FaultKind.NODE_LOST, FaultKind.START)


class StartEngine(NamedTuple):
    replica: int


class RetireEngine(NamedTuple):
    replica: int


class Dispatch(NamedTuple):
    request: int
    replica: int


class Withdraw(NamedTuple):
    request: int
    replica: int


class Reject(NamedTuple):
    """The policy has already forgotten this request."""

    request: int
    verdict: Verdict
    kind: FaultKind


class GiveUp(NamedTuple):
    pass


Action = StartEngine | RetireEngine | Dispatch | Withdraw | Reject | GiveUp


@dataclass
class _Request:
    num_jobs: int
    affinity: int | None
    replica: Replica | None = None
    pinned_to: Replica | None = None
    is_finished: bool = False


@dataclass
class _Recess:
    """Replaying is not yet serving, so it lasts from when every stream has gone on."""

    lost_since: float
    replaying: set[int]
    ends_at: float

    def note_replay(self, request: int, now: float) -> None:
        if request in self.replaying:
            self.ends_at = now + _REPLAY_PATIENCE_S

    def note_resumed(self, request: int, now: float) -> None:
        if request in self.replaying:
            self.replaying.remove(request)
            self.ends_at = now + (_REPLAY_PATIENCE_S if self.replaying else now - self.lost_since)


class Policy:
    def __init__(self, num_replicas: int) -> None:
        self.replicas = [Replica(index) for index in range(num_replicas)]
        self._requests: dict[int, _Request] = {}
        self._unplaced: set[int] = set()
        self._blame = Blame()
        self._router = Router()
        self._actions: list[Action] = []
        self._to_replace: list[Replica] = []
        self._replacing: Replica | None = None
        self._court: Replica | None = None
        self._newcomers: set[int] = set()
        self._lost_since: float | None = None  # when the harmless streams last had the court
        self._recess: _Recess | None = None

    @property
    def is_isolating(self) -> bool:
        return self._blame.has_accused

    def arrived(
        self, request: int, fingerprint: str, now: float, num_jobs: int = 1, affinity: int | None = None
    ) -> None:
        self._requests[request] = _Request(num_jobs, affinity)
        self._unplaced.add(request)
        self._blame.add(request, fingerprint, now)

    def left(self, request: int, now: float, *, is_finished: bool) -> None:
        """It stays a suspect until its engine begins a step without it, since it may be what hangs."""
        entry = self._requests[request]
        entry.is_finished = is_finished
        if entry.replica:
            entry.replica.leaving.add(request)
        else:
            self._forget(request, now)

    def progressed(self, request: int, position: int, gain: Gain, now: float) -> None:
        """The request got further than it has on this connection; `position` says how far."""
        entry = self._requests[request]
        if entry.replica:
            entry.replica.note_work()
        if gain is Gain.DECODE:
            entry.pinned_to = None
        if gain is not Gain.PREFILL and self._recess:
            self._recess.note_resumed(request, now)
        self._blame.note_progress(request, position, gain)

    def replayed(self, request: int, now: float) -> None:
        """The request got further on this engine, but has been further before."""
        if self._recess:
            self._recess.note_replay(request, now)

    def accepted(self, replica: int, request: int) -> None:
        self.replicas[replica].unaccepted.discard(request)

    def step_began(self, replica: int, requests: frozenset[int] | None, now: float) -> None:
        """None means that the engine runs no request's step."""
        self.replicas[replica].step = requests
        for request in sorted(self.replicas[replica].leaving.difference(requests or ())):
            self._forget(request, now)

    def engine_ready(self, replica: int, now: float) -> None:
        self.replicas[replica].become_ready(now)
        self._blame.restart_s = now - self.replicas[replica].started_at
        if self.replicas[replica] is self._court and self._lost_since is not None:
            self._recess = _Recess(self._lost_since, self._streams(), now + _REPLAY_PATIENCE_S)
            self._lost_since = None

    def engine_failed(self, replica: int, kind: FaultKind, now: float) -> set[int]:
        """Returns the suspects."""
        failed = self.replicas[replica]
        # Between steps the engine only takes requests in, so then any of its requests may be to blame.
        present = (
            set(failed.loads)
            if failed.step is None
            else failed.loads.keys() & (failed.step | failed.unaccepted)
        )
        if kind == FaultKind.HANG and failed.step:
            # A request may be withdrawn from the very step that it has hung.
            present |= self._requests.keys() & failed.step
        suspects = set() if kind in _NOBODYS_FAULT else present
        # The step may also hold requests that were withdrawn after it was planned.
        is_alone = len(suspects.union(failed.step or ())) == 1
        is_unexplained = kind in _NOBODYS_FAULT or (failed.step is None and not suspects)
        leaving = self._vacate(failed)
        failed.fail(kind, has_suspects=not is_unexplained, now=now)
        if is_unexplained:
            self._blame.note_unhealthy_engine(now)
        elif suspects:
            self._suspect(suspects, failed, kind, now, is_alone=is_alone)
        for request in sorted(leaving & self._requests.keys()):
            self._forget(request, now)
        if failed is self._court:
            self._blame.adjourn()
            self._recess = None
            self._lost_since = now if self._lost_since is None else self._lost_since
        return suspects

    def engine_gone(self, replica: int, now: float) -> None:
        self.replicas[replica].note_gone(now)
        if all(each.is_spent for each in self.replicas):
            self._actions.append(GiveUp())

    def reload_requested(self) -> None:
        self._to_replace = list(self.replicas)
        self._blame.forget_abandoned()

    def decide(self, now: float) -> list[Action]:
        self._replace_next(now)
        for replica in self.replicas:
            if replica.is_due(now):
                replica.start(now)
                self._actions.append(StartEngine(replica.index))
        ready = [replica for replica in self.replicas if replica.state == State.READY]
        if self._blame.has_accused and not self._blame.is_open and not self._blame.on_trial:
            self._blame.close()
        if self._blame.has_accused:
            self._hold_court(ready, now)
        else:
            self._court = self._recess = self._lost_since = None
            self._place(self._unplaced, ready)
        actions, self._actions = self._actions, []
        return actions

    def _suspect(
        self, suspects: set[int], failed: Replica, kind: FaultKind, now: float, *, is_alone: bool
    ) -> None:
        for request in suspects:
            # One that has never produced a token is the likeliest cause, and waits for this replica.
            if not self._blame.records[request].has_spoken:
                self._requests[request].pinned_to = failed
        for request, verdict in self._blame.note_fault(suspects, kind, now, is_alone=is_alone).items():
            self._requests[request].is_finished = True
            self._forget(request, now)
            self._actions.append(Reject(request, verdict, kind))
        if self._blame.has_accused:
            self._court = self._court or failed

    def _hold_court(self, ready: list[Replica], now: float) -> None:
        self._court = self._court or (ready or self.replicas)[0]
        if ready and not self._court.is_dependable:
            self._court = ready[0]
        court, blame = self._court, self._blame
        others = [replica for replica in ready if replica is not court]
        self._line_up_newcomers(has_other_replica=bool(others))
        if court.state == State.READY and not blame.on_trial and (others or not self._is_in_recess(now)):
            blame.begin_trial()
            self._recess, self._lost_since = None, now

        is_sealed = any(blame.records[request].strikes for request in blame.on_trial)
        for replica in ready:
            may_stay = blame.on_trial if replica is court else set()
            for request in sorted(replica.loads.keys() - may_stay - replica.leaving):
                if blame.is_accused(request) or (is_sealed and replica is court):
                    self._unplace(request)
                    self._actions.append(Withdraw(request, replica.index))
        # A fault proves nothing while the step may still hold those that were withdrawn.
        if not is_sealed or blame.on_trial.issuperset(court.step or ()):
            for request in sorted(blame.on_trial & self._unplaced):
                self._dispatch(request, court)
        free = {request for request in self._unplaced if not blame.is_accused(request)}
        if others:
            self._place({request for request in free if not self._requests[request].pinned_to}, others)
        elif not is_sealed:
            self._place({request for request in free if blame.records[request].has_spoken}, ready)

    def _line_up_newcomers(self, *, has_other_replica: bool) -> None:
        """Untested requests take turns with the suspects, so that they cannot spoil a recess."""
        # The next group waits until each of the last is acquitted, or has failed alone.
        pending = filter(self._blame.is_accused, self._newcomers)
        if not all(self._blame.records[request].evidence.solo_strikes for request in pending):
            return
        untested = [
            request
            for request in sorted(self._unplaced)
            if not self._blame.is_accused(request)
            and not self._blame.records[request].has_spoken
            and (self._requests[request].pinned_to or not has_other_replica)
        ]
        self._newcomers = set(untested[:_NEWCOMERS_PER_TRIAL])
        self._blame.accuse(set(self._newcomers))

    def _streams(self) -> set[int]:
        """Those known to be harmless."""
        records = self._blame.records
        return {
            request
            for request in records
            if records[request].has_spoken and not self._blame.is_accused(request)
        }

    def _is_in_recess(self, now: float) -> bool:
        if self._recess is None:
            return False
        streams = self._streams()
        for request in self._recess.replaying - streams:
            self._recess.note_resumed(request, now)
        return bool(streams) and now < self._recess.ends_at

    def _place(self, requests: set[int], ready: list[Replica]) -> None:
        for request in sorted(requests) if ready else ():
            entry = self._requests[request]
            pin, opponents = entry.pinned_to, self._blame.opponents(request)
            candidates = [
                replica
                for replica in ready
                if (pin is None or replica is pin or not pin.is_dependable)
                and opponents.isdisjoint(replica.loads)
            ]
            if candidates:
                self._dispatch(request, self._router.choose(candidates, entry.affinity))

    def _replace_next(self, now: float) -> None:
        """One at a time, so that the others serve meanwhile."""
        if self._replacing and self._replacing.state == State.FENCED:
            self._to_replace.clear()  # new engines do not work, so the old ones stay
        elif self._replacing and self._replacing.state != State.READY:
            return
        # One that is not ready will get a new engine anyway.
        self._to_replace = [replica for replica in self._to_replace if replica.state == State.READY]
        self._replacing = self._to_replace.pop(0) if self._to_replace else None
        if self._replacing:
            for request in sorted(self._vacate(self._replacing)):
                self._forget(request, now)
            self._replacing.retire()
            self._actions.append(RetireEngine(self._replacing.index))
            if self._replacing is self._court:
                self._blame.adjourn()

    def _dispatch(self, request: int, replica: Replica) -> None:
        self._unplaced.remove(request)
        self._requests[request].replica = replica
        replica.loads[request] = self._requests[request].num_jobs
        replica.unaccepted.add(request)
        self._actions.append(Dispatch(request, replica.index))

    def _unplace(self, request: int) -> None:
        entry = self._requests[request]
        if entry.replica:
            del entry.replica.loads[request]
            entry.replica.unaccepted.discard(request)
            entry.replica.leaving.discard(request)
        entry.replica = None
        self._unplaced.add(request)

    def _vacate(self, replica: Replica) -> set[int]:
        """Returns those whose callers have left."""
        leaving = set(replica.leaving)
        for request in list(replica.loads):
            self._unplace(request)
        return leaving

    def _forget(self, request: int, now: float) -> None:
        self._unplace(request)
        self._unplaced.remove(request)
        self._blame.remove(request, now, may_be_retried=not self._requests.pop(request).is_finished)
