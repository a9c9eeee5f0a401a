"""Where an attempt's tokens first differ from the undisturbed answer, and whether that is a near-tie."""

from typing import NamedTuple

from .history import Attempt, History


class Difference(NamedTuple):
    attempt: int
    choice: int
    position: int
    expected: int
    got: int


def references(history: History) -> dict[int, Attempt]:
    return {attempt.case: attempt for attempt in history.attempts if attempt.purpose == "reference"}


def differences(history: History) -> list[Difference]:
    found, undisturbed = [], references(history)
    for number, attempt in enumerate(history.attempts):
        expected_choices = undisturbed[attempt.case].choices if attempt.purpose == "load" else {}
        for index in expected_choices.keys() & attempt.choices.keys():
            pairs = zip(expected_choices[index].token_ids, attempt.choices[index].token_ids, strict=False)
            unequal = (
                Difference(number, index, at, *pair) for at, pair in enumerate(pairs) if pair[0] != pair[1]
            )
            found += [first] if (first := next(unequal, None)) else []
    return found


def is_tie(history: History, difference: Difference) -> bool:
    number, index, position, _, _ = difference
    wanted = history.attempts[number].choices[index].token_ids[: position + 1]
    return not history.is_exact and any(
        probe.choices[index].token_ids[: position + 1] == wanted
        for probe in history.attempts
        if probe.probe_of == (number, index) and index in probe.choices
    )
