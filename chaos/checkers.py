"""The checkers. Each reads a history and yields the violations of one promise, which is its name."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise, zip_longest
from typing import Literal, NamedTuple

from ..contract.errors import Code
from ..contract.faults import FaultKind
from . import pauses
from .differences import differences, is_tie, references
from .embeddings import EMBEDDINGS
from .history import DOUBLE_NAN, STANDBY_LOST, Attempt, History, Said, total
from .liveness import harmless_callers_make_progress, poison_is_convicted_soon

# /health allows twice the last cold start without an engine, and at least 5 s.
_STARTS_EXCUSED, _MIN_EXCUSED_OUTAGE_S = 2, 5.0
_SAMPLING_SLACK_S = 3.0
_MEMORY_GROWTH, _MEMORY_SLACK_BYTES = 1.1, 16 * 2**20
_IDLE_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
_CURED_IN_PLACE = (FaultKind.OOM, FaultKind.NAN)


def every_request_ends_once(history: History) -> Iterator[str]:
    for name, attempt in history.named_attempts():
        case = history.cases[attempt.case]
        num_choices = len(case.body["input"]) if case.route == EMBEDDINGS else case.body.get("n", 1)
        counts = [len(choice.finish_reasons) for choice in attempt.choices.values()]
        if len(attempt.endings) != 1 or attempt.endings[0] in ("cut off", "timed out"):
            yield f"{name} ended with {attempt.endings}"
        elif attempt.endings == ["done"] and counts != [1] * num_choices:
            yield f"the {num_choices} choices of {name} finished {counts} times"


def answers_equal_the_undisturbed(history: History) -> Iterator[str]:
    undisturbed = references(history)
    tied = {(each.attempt, each.choice) for each in differences(history) if is_tie(history, each)}
    for number, (name, attempt) in enumerate(history.named_attempts()):
        if attempt.purpose == "reference":
            expected_ending = history.cases[attempt.case].refusal or "done"
            if attempt.endings != [expected_ending]:
                yield f"undisturbed, {name} ended with {attempt.endings} and not {expected_ending}"
        elif attempt.purpose == "load":
            excused = {index for index in attempt.choices if (number, index) in tied}
            deviations = _deviations(attempt, undisturbed[attempt.case], excused, history.vector_tolerance)
            yield from (f"{name} {how}" for how in deviations)


def background_responses_keep_their_events(history: History) -> Iterator[str]:
    """Over all of a caller's connections. Where the tokens differ, the checker of answers decides."""
    undisturbed, differing = references(history), {each.attempt for each in differences(history)}
    for number, (name, attempt) in enumerate(history.named_attempts()):
        if not history.cases[attempt.case].body.get("background") or attempt.purpose == "probe":
            continue
        expected = undisturbed[attempt.case].events
        if wrong := [(due, event.number) for due, event in enumerate(attempt.events) if event.number != due]:
            yield f"{name} got event {wrong[0][1]} where {wrong[0][0]} was due"
        elif attempt.endings == ["done"] and number not in differing and attempt.events != expected:
            got, wanted = next(pair for pair in zip_longest(attempt.events, expected) if pair[0] != pair[1])
            yield f"{name} got {got} and not {wanted}"


def only_poison_is_quarantined(history: History) -> Iterator[str]:
    for name, attempt in history.named_attempts():
        has_given_up = attempt.manner == "impatient" and attempt.endings == ["hung up"]
        if attempt.purpose == "evaluation" or has_given_up:
            continue
        if (attempt.purpose in ("poison", "retry")) != (Code.REQUEST_QUARANTINED in attempt.endings):
            yield f"{name} ended with {attempt.endings}"
    evaluations = [attempt for attempt in history.attempts if attempt.purpose == "evaluation"]
    for operation in history.blows:
        endings = [each.endings for each in evaluations if operation.at <= each.began_at < operation.ended_at]
        # A request that is alone when it meets its second NaN cannot be told from poison.
        excused = [[Code.REQUEST_QUARANTINED]] if operation.num_met == 1 else []
        if [each for each in endings if each != ["done"]] not in ([], excused):
            yield f"the requests that shared a seed at {operation.at} s ended with {endings}"


def health_tells_the_truth(history: History) -> Iterator[str]:
    last_up_at: float | None = None
    num_restarts = num_draining = 0
    outages_s = _outages_s(history)
    longest_s = statistics.median_low(outages_s.values() or [0.0])
    for sample in history.samples:
        if history.draining_at is not None and sample.at >= history.draining_at:
            num_draining += 1  # the first sample may have been requested before the signal
            if sample.health == 200 and num_draining > 1 and sample.at > history.draining_at + 1:
                yield f"/health said 200 at {sample.at} s, during the drain"
            continue
        was_down = sample.num_ready == 0 and sample.num_restarts == num_restarts
        last_up_at, num_restarts = last_up_at if was_down else sample.at, sample.num_restarts
        is_open = history.ready_at is not None and sample.at > history.ready_at
        if sample.live != 200:
            yield f"/health/live said {sample.live} at {sample.at} s"
        if sample.health != 200 and sample.num_ready and is_open:
            yield f"/health said {sample.health} at {sample.at} s, with an engine ready"
        # A takeover cannot be told from a cold start here, so the longest outage so far stands for the last.
        longest_s = max(longest_s, outages_s.get(sample.at, 0.0))
        excused_s = max(_MIN_EXCUSED_OUTAGE_S, _STARTS_EXCUSED * longest_s) + _SAMPLING_SLACK_S
        # An engine may have become ready just after the sample counted them.
        is_long_down = last_up_at is None or sample.at - last_up_at > excused_s
        if sample.health == 200 and is_long_down and not _is_up_soon_after(history, sample.at):
            yield f"/health said 200 at {sample.at} s, long after any engine was ready"


def metrics_match_what_happened(history: History) -> Iterator[str]:
    if history.after is None:
        return
    for series, (fewest, most) in _expected_counts(history).items():
        if not fewest <= (count := total(history.after.metrics, series)) <= most:
            yield f"{series} is {count:g}, but must be from {fewest:g} to {most:g}"


def nothing_leaks(history: History) -> Iterator[str]:
    if history.before and (after := history.after):
        if after.num_descriptors > history.before.num_descriptors:
            yield f"descriptors went from {history.before.num_descriptors} to {after.num_descriptors}"
        if len(after.stray_processes) > len(history.before.stray_processes):
            yield f"/status does not know the processes {after.stray_processes}"
        yield from (
            f"{name} is {after.metrics[name]:g} when idle" for name in _IDLE_GAUGES if after.metrics[name]
        )
    if remains := history.remains:
        if remains.exit_code != 0:
            yield f"after SIGTERM the server's exit status was {remains.exit_code}"
        if remains.processes or remains.files:
            yield f"the server left {[*remains.processes, *remains.files]} behind"


def memory_is_flat(history: History) -> Iterator[str]:
    for process, (early, late) in memory_trend(history).items():
        if late > early * _MEMORY_GROWTH + _MEMORY_SLACK_BYTES:
            yield f"the {process} grew from {early / 1e6:.0f} to {late / 1e6:.0f} MB"


def the_run_is_complete(history: History) -> Iterator[str]:
    yield from history.mishaps


CHECKERS: tuple[Callable[[History], Iterator[str]], ...] = (
    the_run_is_complete,
    every_request_ends_once,
    answers_equal_the_undisturbed,
    background_responses_keep_their_events,
    only_poison_is_quarantined,
    poison_is_convicted_soon,
    harmless_callers_make_progress,
    pauses.a_crash_recomputes_at_most_a_page,
    pauses.only_scribbled_pages_are_damaged,
    pauses.the_standby_takes_over,
    pauses.pauses_are_short,
    health_tells_the_truth,
    metrics_match_what_happened,
    nothing_leaks,
    memory_is_flat,
)


class Results(NamedTuple):
    outcome: Literal["pass", "fail", "unknown"]
    findings: dict[str, list[str]]  # by promise
    summary: str


def analyze(history: History) -> Results:
    """The outcome is "unknown" if no request had to resume, since such a run proves nothing."""
    findings = {checker.__name__.replace("_", " "): list(checker(history)) for checker in CHECKERS}
    metrics = history.after.metrics if history.after else {}
    num_resumed = total(metrics, "selfright_requests_resumed_total")
    num_ties = sum(is_tie(history, difference) for difference in differences(history))
    summary = (
        f"{len(history.attempts)} requests, {total(metrics, 'selfright_engine_faults_total'):.0f} faults, "
        f"{total(metrics, 'selfright_engine_restarts_total'):.0f} restarts, {num_resumed:.0f} resumptions, "
        f"{total(metrics, 'selfright_requests_quarantined_total'):.0f} quarantined, {num_ties} verified ties"
    )
    for name, what in (("recomputed_tokens", "tokens recomputed"), ("damaged_pages", "pages found damaged")):
        summary += f", {total(metrics, f'selfright_{name}_total'):.0f} {what}"
    if cost := pauses.summary(history):
        summary += f", {cost}"
    for process, (early, late) in memory_trend(history).items():
        summary += f", {process} {early / 1e6:.0f} to {late / 1e6:.0f} MB"
    deaths = history.gateway_deaths
    if deaths:
        summary += f", {sum(death.num_resumed for death in deaths)} responses outlived their gateway"
    is_proof = num_resumed > 0 and history.remains is not None and all(death.num_resumed for death in deaths)
    return Results("fail" if any(findings.values()) else "pass" if is_proof else "unknown", findings, summary)


def memory_trend(history: History) -> dict[str, tuple[int, int]]:
    """Resident bytes in the second and the last quarter of the run, while an engine was ready."""
    end = min((death.at for death in history.gateway_deaths), default=math.inf)
    ready = [each for each in history.samples if each.num_ready and each.launcher_bytes and each.at < end]
    if not (quarter := len(ready) // 4):
        return {}
    early, late = ready[quarter : 2 * quarter], ready[-quarter:]
    return {
        "gateway": (
            statistics.median_low(sample.gateway_bytes for sample in early),
            statistics.median_low(sample.gateway_bytes for sample in late),
        ),
        # The peak, since a restarted launcher is small until it has loaded the model.
        "launcher": (
            max(sample.launcher_bytes for sample in ready[: 2 * quarter]),
            max(sample.launcher_bytes for sample in late),
        ),
    }


def _deviations(attempt: Attempt, reference: Attempt, excused: set[int], tolerance: float) -> Iterator[str]:
    has_hung_up = attempt.endings == ["hung up"]
    if not has_hung_up and attempt.endings != reference.endings:
        yield f"ended with {attempt.endings} and not {reference.endings}"
        return
    for index in reference.choices.keys() & attempt.choices.keys() - excused:
        choice, expected = attempt.choices[index], reference.choices[index]
        if expected.vector:
            if not math.dist(choice.vector, expected.vector) <= tolerance * math.hypot(*expected.vector):
                yield f"gave input {index} the vector {choice.vector} and not {expected.vector}"
        elif not (_is_start(choice, expected) if has_hung_up else choice == expected):
            is_same_text = choice.texts == expected.texts and choice.logprobs != expected.logprobs
            got, wanted = (each.logprobs if is_same_text else each.texts for each in (choice, expected))
            yield f"said {got} and not {wanted}"
    if not has_hung_up and not excused and attempt.usage != reference.usage:
        yield f"has the usage {attempt.usage} and not {reference.usage}"


def _is_start(choice: Said, whole: Said) -> bool:
    return (
        whole.token_ids[: len(choice.token_ids)] == choice.token_ids
        and whole.logprobs[: len(choice.logprobs)] == choice.logprobs
        and all(whole.texts.get(part, "").startswith(text) for part, text in choice.texts.items())
    )


def _outages_s(history: History) -> dict[float, float]:
    """How long each restart took, by the time at which it ended."""
    firsts = [next(run) for _, run in groupby(history.samples, key=lambda sample: sample.num_ready > 0)]
    return {after.at: after.at - first.at for first, after in pairwise(firsts[1:]) if not first.num_ready}


def _is_up_soon_after(history: History, at: float) -> bool:
    following = next((sample for sample in history.samples if sample.at > at), None)
    before = next(sample for sample in history.samples if sample.at == at)
    return following is not None and (following.num_ready > 0 or following.num_restarts > before.num_restarts)


def _expected_counts(history: History) -> dict[str, tuple[float, float]]:
    assert history.after is not None
    assert history.census_at is not None
    metrics = history.after.metrics
    attempts = [attempt for attempt in history.attempts if attempt.began_at < history.census_at]
    operations = [operation for operation in history.blows if operation.at < history.census_at]
    expected: dict[str, tuple[float, float]] = {}
    for kind in FaultKind:
        bounds = [operation.causes[kind] for operation in operations if kind in operation.causes]
        expected[f"selfright_engine_faults_total/{kind}"] = (
            sum(b[0] for b in bounds),
            sum(b[1] for b in bounds),
        )
    endings = Counter(ending for attempt in attempts for ending in attempt.endings)
    expected |= {f"selfright_guard_rejections_total/{code}": (endings[code], endings[code]) for code in Code}
    # A caller may give up just as its refusal is sent.
    num_given_up = sum(each.manner == "impatient" and each.endings == ["hung up"] for each in attempts)
    num_refused = endings[Code.REQUEST_QUARANTINED]
    expected[f"selfright_guard_rejections_total/{Code.REQUEST_QUARANTINED}"] = (
        num_refused,
        num_refused + num_given_up,
    )

    num_fatal = sum(
        total(metrics, f"selfright_engine_faults_total/{k}") for k in FaultKind if k not in _CURED_IN_PLACE
    )
    num_engines = sum(series.startswith("selfright_engine_up/") for series in metrics)
    num_restarts = num_fatal + num_engines * sum(operation.name == "reload" for operation in operations)
    num_double_nans = sum(operation.name == DOUBLE_NAN for operation in operations)  # each may cost an engine
    num_convicted = len({attempt.case for attempt in attempts if Code.REQUEST_QUARANTINED in attempt.endings})
    num_received = sum(len(choice.token_ids) for attempt in attempts for choice in attempt.choices.values())
    bodies = [history.cases[attempt.case].body for attempt in attempts if attempt.endings == ["hung up"]]
    num_unreceived = sum(body.get("max_tokens", 0) * body.get("n", 1) for body in bodies)
    # A standby is also lost if the launcher dies as it forks one.
    num_lost = sum(STANDBY_LOST in operation.causes for operation in operations)
    num_launchers = sum("launcher" in operation.name for operation in operations)
    return expected | {
        "selfright_standbys_lost_total": (num_lost, num_lost + num_engines * num_launchers),
        "selfright_engine_up": (num_engines, num_engines),
        "selfright_engine_restarts_total": (num_restarts, num_restarts + num_double_nans),
        "selfright_requests_quarantined_total": (num_convicted, num_convicted),
        "vllm:generation_tokens_total": (num_received, num_received + num_unreceived),
    }
