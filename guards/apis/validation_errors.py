"""pydantic's errors, reworded for a caller who wrote JSON and knows nothing of our classes."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ...contract.errors import Code, Refusal, shown

Steps = list[str | int]

_REQUIREMENTS = {
    "bool_type": "be true or false",
    "dict_type": "be an object",
    "model_type": "be an object",
    "list_type": "be a list",
    "string_type": "be a string",
    "int_type": "be an integer",
    "float_type": "be a number",
    "literal_error": "be {expected}",
    "greater_than_equal": "be at least {ge}",
    "less_than_equal": "be at most {le}",
    "less_than": "be below {lt}",
    "too_short": "not be empty",
    "string_too_short": "not be empty",
    "too_long": "have at most {max_length} items, not {actual_length}",
    "string_too_long": "have at most {max_length} characters",
    "string_pattern_mismatch": "match {pattern}",
}


def refusal_for(error: ValidationError, document: dict[str, Any]) -> Refusal:
    """About one field. A wrong value comes before a missing one, since it often explains it."""
    errors = error.errors(include_url=False)
    wrong = [each for each in errors if each["type"] != "missing"]
    if not wrong:
        param = path_of([*_steps_within(document, errors[0]["loc"][:-1]), errors[0]["loc"][-1]])
        return Refusal(Code.INVALID_VALUE, f"{param} is required.", param)
    # Each member of a union gives an error. The caller probably meant the one that matched the deepest.
    candidates = [(_steps_within(document, each["loc"]), each) for each in wrong[:8]]
    outer = candidates[0][0]
    steps, first = max(
        (each for each in candidates if each[0][: len(outer)] == outer), key=lambda e: len(e[0])
    )
    requirements = dict.fromkeys(_requirement(each) for place, each in candidates if place == steps)
    param = path_of(steps)
    message = f"{param} is {shown(first['input'])}, but it must {' or '.join(requirements)}."
    return Refusal(Code.INVALID_VALUE, message, param)


def path_of(steps: Iterable[str | int]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps)
    return path.removeprefix(".") or "body"


def _requirement(error: ErrorDetails) -> str:
    if requirement := _REQUIREMENTS.get(error["type"]):
        return requirement.format_map(error.get("ctx", {}))
    return error["msg"].removeprefix("Input should ")


def _steps_within(document: Any, location: tuple[str | int, ...]) -> Steps:
    """pydantic's location, less the steps that are its own: names of union members, and our wrapping."""
    steps = []
    for step in location:
        is_item = isinstance(document, list) and step in range(len(document))
        if is_item or (isinstance(document, dict) and step in document):
            document = document[step]
            steps.append(step)
    return steps
