"""What the supervisor does, with no I/O: events and a clock go in, and `decide` gives the actions.

`lifecycle.py` and `standby.py` say when an engine starts, `isolation.py` which requests must run apart, and
`routing.py` where a request goes. This module joins them, and alone knows which replica has which request.

Isolation runs all use one replica, the isolation replica, so that poison cannot take down the others.
If no other replica is ready, each failed run is followed by a cool-down that lasts as long as the run did.
In it, that replica serves the streams that are known to be harmless. A request is untested while it has no
output and no fault. Harmless streams also run beside an isolation run of untested requests.
"""

from dataclasses import dataclass

from ...contract.faults import FaultKind
from ..evidence import Suspected
from .actions import Action, Dispatch, GiveUp, Reject, RetireEngine, StartEngine, StartStandby, Withdraw
from .fault_history import ProgressKind
from .isolation import Isolator
from .lifecycle import Replica, ReplicaState
from .routing import Router

DECIDE_INTERVAL_S = 0.05  # how often to call `decide` when no event comes, so that timers fire
_UNTESTED_PER_RUN = 16
_FAULTS_FOR_ISOLATION = 2
_REPLAY_TIMEOUT_S = 30.0
_NOT_CAUSED_BY_REQUESTS = (FaultKind.CANARY, FaultKind.NODE_LOST, FaultKind.START)


@dataclass
class _RoutingState:
    num_jobs: int
    affinity: int | None
    pinned_to: Replica | None = None  # the replica that it may have broken, which it waits for
    last_replica: Replica | None = None  # which has its pages
    is_finished: bool = False


@dataclass
class _CoolDown:
    """Its clock starts once every stream has finished its replay, since a replay gives callers nothing."""

    paused_at: float  # when the streams lost the replica
    replaying: set[int]
    ends_at: float

    def note_replay(self, request: int, now: float) -> None:
        if request in self.replaying:
            self.ends_at = now + _REPLAY_TIMEOUT_S

    def note_resumed(self, request: int, now: float) -> None:
        if request in self.replaying:
            self.replaying.remove(request)
            self.ends_at = now + (_REPLAY_TIMEOUT_S if self.replaying else now - self.paused_at)


class Policy:
    def __init__(self, num_replicas: int) -> None:
        self.replicas = [Replica(index) for index in range(num_replicas)]
        self.keeps_standbys = False
        self._requests: dict[int, _RoutingState] = {}
        self._waiting: set[int] = set()  # each request is either here or in one replica's `requests`
        self._isolator = Isolator()
        self._router = Router()
        self._actions: list[Action] = []
        self._to_replace: list[Replica] = []
        self._replacing: Replica | None = None
        self._isolation_replica: Replica | None = None
        self._untested_group: set[int] = set()  # the last that was queued for an isolation run
        self._streams_paused_at: float | None = None  # when harmless streams lost the isolation replica
        self._cool_down: _CoolDown | None = None

    @property
    def is_isolating(self) -> bool:
        return self._isolator.is_active

    def replica_of(self, request: int) -> int | None:
        for replica in self.replicas:
            if request in replica.requests:
                return replica.index
        return None

    def standbys_requested(self) -> None:
        self.keeps_standbys = True

    def standby_ready(self, replica: int, *, has_weights: bool) -> None:
        self.replicas[replica].standby.become_ready(has_weights=has_weights)

    def standby_lost(self, replica: int, now: float) -> None:
        self.replicas[replica].standby.note_lost(now)

    def engine_grew(self, replica: int, *, is_past_bound: bool) -> None:
        self.replicas[replica].has_grown = is_past_bound

    def arrived(
        self, request: int, fingerprint: str, now: float, num_jobs: int = 1, affinity: int | None = None
    ) -> None:
        self._requests[request] = _RoutingState(num_jobs, affinity)
        self._waiting.add(request)
        self._isolator.add(request, fingerprint, now)

    def left(self, request: int, now: float, *, is_finished: bool) -> None:
        """The request has ended. It is remembered until a step begins without it, since it may have hung."""
        self._requests[request].is_finished = is_finished
        if (replica := self.replica_of(request)) is None:
            self._forget(request, now)
        else:
            self.replicas[replica].leaving.add(request)

    def progressed(self, request: int, position: int, kind: ProgressKind, now: float) -> None:
        """The request got further than ever since it was submitted; `position` says how far."""
        if (replica := self.replica_of(request)) is not None:
            self.replicas[replica].note_work()
        if kind is ProgressKind.DECODE:
            self._requests[request].pinned_to = None
        if self._cool_down and kind is not ProgressKind.PREFILL:
            self._cool_down.note_resumed(request, now)
        self._isolator.note_progress(request, position, kind)

    def replayed(self, request: int, now: float) -> None:
        """The request got further on this engine, but has been further before."""
        if self._cool_down:
            self._cool_down.note_replay(request, now)

    def accepted(self, replica: int, request: int) -> None:
        self.replicas[replica].unaccepted.discard(request)

    def step_began(self, replica: int, requests: frozenset[int] | None, now: float) -> None:
        """None means that the engine is running no request."""
        self.replicas[replica].step = requests
        for request in sorted(self.replicas[replica].leaving.difference(requests or ())):
            self._forget(request, now)

    def engine_ready(self, replica: int, now: float) -> None:
        self.replicas[replica].become_ready(now)
        if self.replicas[replica].has_cold_start:
            self._isolator.restart_s = now - self.replicas[replica].started_at
        if self.replicas[replica] is self._isolation_replica and self._streams_paused_at is not None:
            streams = self._harmless_streams()
            self._cool_down = _CoolDown(self._streams_paused_at, streams, now + _REPLAY_TIMEOUT_S)
            self._streams_paused_at = None

    def engine_failed(self, replica: int, kind: FaultKind, now: float) -> set[int]:
        """Returns the suspects: the requests that may have caused the fault."""
        failed = self.replicas[replica]
        suspects = self._suspects(failed, kind)
        # The step may also hold requests that were withdrawn after it was planned.
        is_alone = len(suspects.union(failed.step or ())) == 1
        is_unexplained = kind in _NOT_CAUSED_BY_REQUESTS or (failed.step is None and not suspects)
        leaving = self._unplace_all(failed)
        failed.fail(kind, has_suspects=not is_unexplained, now=now)
        if is_unexplained:
            self._isolator.note_unhealthy_engine(now)
        elif suspects:
            self._count_fault(suspects, failed, kind, now, is_alone=is_alone)
        for request in sorted(leaving & self._requests.keys()):
            self._forget(request, now)
        if failed is self._isolation_replica:
            self._isolator.abort_run()
            self._cool_down = None
            if self._streams_paused_at is None:
                self._streams_paused_at = now
        return suspects

    def engine_gone(self, replica: int, now: float) -> None:
        self.replicas[replica].note_gone(now)
        if all(each.is_out_of_restarts for each in self.replicas):
            self._actions.append(GiveUp())

    def suspects(self, now: float) -> list[Suspected]:
        return self._isolator.suspects(now)

    def suspect_restored(self, record: Suspected, now: float) -> None:
        self._isolator.restore(record, now)

    def reload_requested(self) -> None:
        self._to_replace = list(self.replicas)
        self._isolator.forget_abandoned()

    def decide(self, now: float) -> list[Action]:
        if not self._to_replace and not self._isolator.is_active:
            self._to_replace = [replica for replica in self.replicas if replica.is_due_for_replacement(now)]
        if self._to_replace or self._replacing:
            self._replace_next(now)
        ready = []
        for replica in self.replicas:
            if replica.state == ReplicaState.READY:
                ready.append(replica)
            elif replica.is_due(now):
                replica.start(now)
                self._actions.append(StartEngine(replica.index, replica.trust))
        self._isolator.end_if_no_suspects()
        if self._isolator.is_active:
            self._place_during_isolation(ready, now)
        else:
            self._isolation_replica = self._cool_down = self._streams_paused_at = None
            self._place(self._waiting, ready)
        self._start_standbys(ready, now)
        actions, self._actions = self._actions, []
        return actions

    def _start_standbys(self, ready: list[Replica], now: float) -> None:
        """Not before the streams have gone on, since a start takes processor time from their replay."""
        for replica in ready if self.keeps_standbys else ():
            if replica.standby.is_due(now) and replica.is_settled:
                replica.standby.start(now)
                self._actions.append(StartStandby(replica.index))

    def _suspects(self, failed: Replica, kind: FaultKind) -> set[int]:
        if kind in _NOT_CAUSED_BY_REQUESTS:
            return set()
        if failed.step is None:
            # Between steps the engine only takes requests in, so any of them may be the cause.
            return set(failed.requests)
        suspects = failed.requests.keys() & (failed.step | failed.unaccepted)
        if kind == FaultKind.HANG:
            # A request may have been withdrawn from the very step that it hung.
            suspects |= self._requests.keys() & failed.step
        return suspects

    def _count_fault(
        self, suspects: set[int], failed: Replica, kind: FaultKind, now: float, *, is_alone: bool
    ) -> None:
        for request in suspects:
            # A request with no output is the likeliest cause, so it is kept off the other replicas.
            if not self._isolator.health[request].has_output:
                self._requests[request].pinned_to = failed
        rejected = self._isolator.note_fault(suspects, kind, now, is_alone=is_alone)
        # Isolation runs begin now, and a kept page must not be what they convict a request for.
        if any(self._isolator.health[request].num_faults == _FAULTS_FOR_ISOLATION for request in suspects):
            failed.distrust_pages()
        for request, reason in rejected.items():
            self._actions.append(Reject(request, self.replica_of(request), reason, kind))
            self._requests[request].is_finished = True
            self._forget(request, now)
        if self._isolator.is_active:
            self._isolation_replica = self._isolation_replica or failed

    def _place_during_isolation(self, ready: list[Replica], now: float) -> None:
        isolator, target = self._isolator, self._choose_isolation_replica(ready)
        others = [replica for replica in ready if replica is not target]
        self._isolate_untested(has_other_replica=bool(others))
        if target in ready and not isolator.running and (others or not self._is_cooling_down(now)):
            isolator.begin_run()
            self._cool_down, self._streams_paused_at = None, now

        # Suspects have the replica to themselves. Untested requests share it with harmless streams.
        is_exclusive = isolator.has_faults(isolator.running)
        for replica in ready:
            may_stay = isolator.running if replica is target else set()
            for request in sorted(replica.requests.keys() - may_stay - replica.leaving):
                if isolator.is_isolated(request) or (is_exclusive and replica is target):
                    self._unplace(request)
                    self._actions.append(Withdraw(request, replica.index))
        # A fault would prove nothing while the step still holds requests that were withdrawn.
        if not is_exclusive or isolator.running.issuperset(target.step or ()):
            for request in sorted(isolator.running & self._waiting):
                self._dispatch(request, target)
        free = {request for request in self._waiting if not isolator.is_isolated(request)}
        if others:
            self._place({request for request in free if not self._requests[request].pinned_to}, others)
        elif not is_exclusive:
            self._place({request for request in free if isolator.health[request].has_output}, ready)

    def _choose_isolation_replica(self, ready: list[Replica]) -> Replica:
        self._isolation_replica = self._isolation_replica or (ready or self.replicas)[0]
        if ready and not self._isolation_replica.is_dependable:
            self._isolation_replica = ready[0]
        return self._isolation_replica

    def _isolate_untested(self, *, has_other_replica: bool) -> None:
        """Untested requests take turns with the suspects, so that new poison cannot end a cool-down."""
        isolator = self._isolator
        # The next group waits until each request of the last has been cleared, or has failed alone.
        pending = filter(isolator.is_isolated, self._untested_group)
        if not all(isolator.health[request].history.num_solo_faults for request in pending):
            return
        untested = [
            request
            for request in sorted(self._waiting)
            if not isolator.is_isolated(request)
            and not isolator.health[request].has_output
            and (self._requests[request].pinned_to or not has_other_replica)
        ]
        self._untested_group = set(untested[:_UNTESTED_PER_RUN])
        isolator.isolate(set(self._untested_group))

    def _harmless_streams(self) -> set[int]:
        return {
            request
            for request, health in self._isolator.health.items()
            if health.has_output and not self._isolator.is_isolated(request)
        }

    def _is_cooling_down(self, now: float) -> bool:
        if self._cool_down is None:
            return False
        streams = self._harmless_streams()
        for request in self._cool_down.replaying - streams:
            self._cool_down.note_resumed(request, now)
        return bool(streams) and now < self._cool_down.ends_at

    def _place(self, requests: set[int], ready: list[Replica]) -> None:
        for request in sorted(requests) if ready else ():
            routing = self._requests[request]
            if routing.last_replica and routing.last_replica.is_taking_over:
                continue  # another replica would have to compute its whole context again
            pin, incompatible = routing.pinned_to, self._isolator.incompatible_with(request)
            candidates = [
                replica
                for replica in ready
                if (pin is None or replica is pin or not pin.is_dependable)
                and incompatible.isdisjoint(replica.requests)
            ]
            if routing.last_replica and routing.last_replica in candidates:
                self._dispatch(request, routing.last_replica)
            elif candidates:
                self._dispatch(request, self._router.choose(candidates, routing.affinity))

    def _replace_next(self, now: float) -> None:
        """One engine is replaced at a time, so that the others serve meanwhile."""
        if self._replacing and self._replacing.state == ReplicaState.FENCED:
            self._to_replace.clear()  # new engines do not work, so the old ones stay
        elif self._replacing and self._replacing.state != ReplicaState.READY:
            return
        # A replica that is not ready will get a new engine anyway.
        self._to_replace = [replica for replica in self._to_replace if replica.state == ReplicaState.READY]
        self._replacing = self._to_replace.pop(0) if self._to_replace else None
        if self._replacing:
            self._actions.append(RetireEngine(self._replacing.index, sorted(self._replacing.requests)))
            for request in sorted(self._unplace_all(self._replacing)):
                self._forget(request, now)
            self._replacing.retire()
            if self._replacing is self._isolation_replica:
                self._isolator.abort_run()

    def _dispatch(self, request: int, replica: Replica) -> None:
        self._waiting.remove(request)
        self._requests[request].last_replica = None
        replica.add(request, self._requests[request].num_jobs)
        self._actions.append(Dispatch(request, replica.index))

    def _unplace(self, request: int) -> None:
        if (replica := self.replica_of(request)) is not None:
            self.replicas[replica].remove(request)
        self._waiting.add(request)

    def _unplace_all(self, replica: Replica) -> set[int]:
        """Returns the requests among them that have ended."""
        leaving = set(replica.leaving)
        for request in list(replica.requests):
            self._requests[request].last_replica = replica
            self._unplace(request)
        return leaving

    def _forget(self, request: int, now: float) -> None:
        self._unplace(request)
        self._waiting.remove(request)
        self._isolator.remove(request, now, may_be_retried=not self._requests.pop(request).is_finished)
