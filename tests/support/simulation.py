"""The supervisor's real policy with simulated engines, requests, faults and clock."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from selfright.contract.faults import FaultKind
from selfright.supervisor.policy.actions import (
    Dispatch,
    GiveUp,
    Reject,
    RetireEngine,
    StartEngine,
    StartStandby,
    Withdraw,
)
from selfright.supervisor.policy.fault_history import ProgressKind
from selfright.supervisor.policy.isolation import RejectReason
from selfright.supervisor.policy.policy import DECIDE_INTERVAL_S, Policy
from selfright.supervisor.trust import Trust

STEP_S = 0.02
START_S = 0.3
TAKEOVER_S = 0.002
HANG_S = 1.0
_WAKE_S = 0.01  # until an idle engine has taken in a request
_LONGEST_S = 3600


@dataclass(eq=False)
class Request:
    num_tokens: int
    poison_at: int | None = None  # it breaks any step that would give it this token
    poison_after: int | None = None  # it breaks each engine that has given it this many tokens
    patience_s: float | None = None  # its caller gives up after so long without a token, and sends it again
    fingerprint: object = field(default_factory=object)
    retry: "Request | None" = None
    tokens_on_engine: int = 0
    incompatible: "Request | None" = None  # it breaks any step that it shares with that one
    breaks_intake: bool = False
    num_prompt_steps: int = 0  # to take again on each engine, before it gets tokens
    kind: FaultKind = FaultKind.ILLEGAL_ADDRESS
    affinity: int | None = None
    number: int = -1
    progress: int = 0
    prompt_progress: int = 0
    furthest_in_prompt: int = 0
    token_times: list = field(default_factory=list)
    ending: object = None  # "finished", "left", "abandoned" or a RejectReason
    ended_at: float | None = None

    @property
    def is_poison(self):
        return self.poison_at is not None or self.poison_after is not None

    @property
    def last_attempt(self):
        return self.retry.last_attempt if self.retry else self

    def breaks(self, step):
        return (
            self.progress == self.poison_at
            or self.tokens_on_engine == self.poison_after
            or self.incompatible in step
        )


@dataclass
class Engine:
    is_ready: bool = False
    is_idle: bool = False
    started_at: float = 0.0
    requests: list = field(default_factory=list)


class World:
    def __init__(self, seed, num_replicas=1, max_batch=64, *, keeps_standbys=False):
        self.random = random.Random(seed)
        self.policy = Policy(num_replicas)
        if keeps_standbys:
            self.policy.standbys_requested()
        self.now = 0.0
        self.requests = []
        self.deaths = Counter()  # by replica
        self.has_given_up = False
        self.flakiness = [0.0] * num_replicas  # the chance that any step fails, the canary's two included
        self.fewest_ready = num_replicas  # since it was last reset
        self.do_standbys_fail, self.do_standbys_have_weights = False, True
        self.starts, self.standby_starts = {trust: [] for trust in Trust}, []  # their times
        self._standbys = [None] * num_replicas
        self._quarantined = set()
        self._engines = [None] * num_replicas
        self._max_batch = max_batch
        self._agenda, self._order = [], itertools.count()
        self._num_scripted = 0

    def at(self, time, action, *arguments):
        def scripted():
            self._num_scripted -= 1
            action(*arguments)

        self._num_scripted += 1
        self._plan(time - self.now, scripted)

    def run(self):
        """Until the script is done, every request has ended and every engine is ready."""
        self._tick()
        while not self.has_given_up and not self._is_settled():
            self.now, _, action = heapq.heappop(self._agenda)
            assert self.now < _LONGEST_S, "the world never settled"
            action()
            for decision in self.policy.decide(self.now):
                self._perform(decision)
        return self

    def arrive(self, request):
        request.number = len(self.requests)
        self.requests.append(request)
        if request.fingerprint in self._quarantined:
            self._end(request, RejectReason.POISON)
            return
        self.policy.arrived(request.number, request.fingerprint, self.now, 1, request.affinity)
        if request.patience_s:
            self._wait_impatiently(request)

    def hang_up(self, request):
        if request.ending is None:
            self.policy.left(request.number, self.now, is_finished=False)
            self._end(request, "left")

    def _wait_impatiently(self, request):
        def look(progress):
            if request.ending is None and request.progress > progress:
                self._wait_impatiently(request)
            elif request.ending is None:
                request.retry = replace(request, progress=0, furthest_in_prompt=0, token_times=[])
                # The server may see the retry before the hang-up, or long after it.
                self.at(self.now + self.random.choice([0, 0.002, 0.5]), self.arrive, request.retry)
                self.at(self.now + 0.001, self.hang_up, request)

        self._plan(request.patience_s, lambda progress=request.progress: look(progress))

    def kill(self, replica, kind=FaultKind.KILLED):
        if self._engines[replica]:
            self.deaths[replica] += 1
            self.policy.engine_failed(replica, kind, self.now)
            self._reap(replica)

    def kill_standby(self, replica):
        if self._standbys[replica]:
            self._standbys[replica] = None
            self.policy.standby_lost(replica, self.now)

    def _is_settled(self):
        if self._num_scripted or not all(request.ending for request in reversed(self.requests)):
            return False
        is_idle = not any(replica.step or replica.leaving for replica in self.policy.replicas)
        engines = zip(self._engines, self.flakiness, strict=True)
        return is_idle and all(engine and engine.is_ready for engine, flaky in engines if not flaky)

    def _plan(self, delay_s, action):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action))

    def _tick(self):
        self._plan(DECIDE_INTERVAL_S, self._tick)

    def _reap(self, replica):
        self._engines[replica] = None
        self.fewest_ready = min(self.fewest_ready, sum(bool(e and e.is_ready) for e in self._engines))
        self._plan(0.01, lambda: self.policy.engine_gone(replica, self.now))

    def _perform(self, decision):
        match decision:
            case StartEngine(replica, trust):
                self._start_engine(replica, trust)
            case StartStandby(replica):
                assert self._engines[replica].is_ready
                assert self._standbys[replica] is None
                standby = self._standbys[replica] = Engine(started_at=self.now)
                self.standby_starts.append(self.now)
                self._plan(START_S, lambda: self._stand_by(replica, standby))
            case RetireEngine(replica):
                self._reap(replica)
            case Dispatch(number, replica):
                request, engine = self.requests[number], self._engines[replica]
                assert engine.is_ready
                assert request.ending is None
                assert not any(other and request in other.requests for other in self._engines)
                engine.requests.append(request)
                request.prompt_progress = request.tokens_on_engine = 0
                if engine.is_idle:
                    engine.is_idle = False
                    self._plan(_WAKE_S, lambda: self._begin_step(replica, engine))
            case Withdraw(number, replica):
                self._engines[replica].requests.remove(self.requests[number])
            case Reject(number, _, reason, _):
                if reason == RejectReason.POISON:
                    self._quarantined.add(self.requests[number].fingerprint)
                if self.requests[number].ending != "left":
                    self._end(self.requests[number], reason)
            case GiveUp():
                self.has_given_up = True

    def _start_engine(self, replica, trust):
        assert self._engines[replica] is None
        standby, self._standbys[replica] = self._standbys[replica], None
        self.starts[trust].append(self.now)
        engine = self._engines[replica] = (trust >= Trust.STANDBY and standby) or Engine(started_at=self.now)
        delay_s = max(TAKEOVER_S, START_S - (self.now - engine.started_at))
        self._plan(delay_s, lambda: self._become_ready(replica, engine))

    def _stand_by(self, replica, standby):
        if self._standbys[replica] is not standby:
            return
        if self.do_standbys_fail or self._flakes(replica):
            self.kill_standby(replica)
        else:
            self.policy.standby_ready(replica, has_weights=self.do_standbys_have_weights)

    def _end(self, request, ending):
        assert request.ending is None, "a request ended twice"
        request.ending, request.ended_at = ending, self.now
        for engine in self._engines:
            if engine and request in engine.requests:
                engine.requests.remove(request)

    def _flakes(self, replica):
        return self.random.random() < self.flakiness[replica]

    def _become_ready(self, replica, engine):
        if self._engines[replica] is not engine:
            return
        if self._flakes(replica) or self._flakes(replica):
            self.kill(replica, FaultKind.CANARY)
            return
        engine.is_ready = True
        self.policy.engine_ready(replica, self.now)
        self._plan(0, lambda: self._begin_step(replica, engine))

    def _begin_step(self, replica, engine):
        if self._engines[replica] is engine:
            if any(request.breaks_intake for request in engine.requests):
                self.kill(replica, FaultKind.SEGFAULT)
                return
            for request in engine.requests:
                self.policy.accepted(replica, request.number)
            step = engine.requests[: self._max_batch]
            self.policy.step_began(replica, frozenset(request.number for request in step) or None, self.now)
            engine.is_idle = not step
            if step:
                self._plan(STEP_S, lambda: self._end_step(replica, engine, step))

    def _end_step(self, replica, engine, step):
        if self._engines[replica] is not engine:
            return
        kinds = [each.kind for each in step if each.breaks(step)]
        if kinds[:1] == [FaultKind.HANG]:
            self._plan(HANG_S, lambda: self._engines[replica] is engine and self.kill(replica, kinds[0]))
            return
        if kinds or self._flakes(replica):
            self.kill(replica, kinds[0] if kinds else FaultKind.DEVICE_ERROR)
            return
        for request in step:
            if request in engine.requests:
                self._advance(request)
        self._begin_step(replica, engine)

    def _advance(self, request):
        if request.prompt_progress < request.num_prompt_steps:
            request.prompt_progress += 1
            if request.prompt_progress > request.furthest_in_prompt:
                request.furthest_in_prompt = request.prompt_progress
                self.policy.progressed(
                    request.number, request.prompt_progress, ProgressKind.PREFILL, self.now
                )
            else:
                self.policy.replayed(request.number, self.now)
            return
        request.progress += 1
        request.token_times.append(self.now)
        kind = ProgressKind.DECODE if request.tokens_on_engine else ProgressKind.FIRST_TOKEN
        request.tokens_on_engine += 1
        self.policy.progressed(request.number, request.num_prompt_steps + request.progress, kind, self.now)
        if request.progress == request.num_tokens:
            self.policy.left(request.number, self.now, is_finished=True)
            self._end(request, "finished")
