"""A request of another API, translated into chat's fields. Refusals must name the caller's own fields."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ...contract.checks import NeedsItems
from ...contract.errors import Refusal
from .body import validate
from .fields import Fields

RequestT = TypeVar("RequestT", bound=Fields, covariant=True)
FieldsT = TypeVar("FieldsT", bound=Fields)
# The caller's path for each path of the translated request, such as {"messages[2]": "input[1]"}.
FieldNames = Mapping[str, str]

_STEP = re.compile(r"[.\[]|\Z")
# A path in a message, unless it is part of a quoted value, a flag or a route.
_PATH = re.compile(r"""(?<![\w'"/.-])[a-z_]+(?:\[\d+\]|\.[a-z_]+)*""")


@dataclass(frozen=True)
class Translation(Generic[RequestT]):
    request: RequestT
    names: FieldNames = field(default_factory=dict)
    extras: bytes = b""  # what the API's encoder needs of the original request, as `ReplyOptions.extras`


@dataclass(frozen=True)
class Incomplete(Generic[RequestT]):
    """A request that names stored items, and can be translated once the gateway has read them."""

    needs: NeedsItems
    translate: Callable[[Mapping[str, list[bytes]]], Translation[RequestT]]


def validate_as(kind: type[FieldsT], document: dict[str, Any], names: FieldNames) -> FieldsT:
    with renaming(names):
        return validate(kind, document)


@contextmanager
def renaming(names: FieldNames) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if not names:
            raise
        problem = refusal.problem

        def in_message(match: re.Match[str]) -> str:
            # Elsewhere in a sentence, a plain word such as "messages" is prose.
            is_field = match.start() == 0 or not match[0].isalpha()
            return renamed(match[0], names) if is_field else match[0]

        param = problem.param and renamed(problem.param, names)
        raise Refusal(problem.code, _PATH.sub(in_message, problem.message), param) from None


def renamed(path: str, names: FieldNames) -> str:
    """Replaces the longest start of the path that has another name."""
    for step in reversed(list(_STEP.finditer(path))):
        if name := names.get(path[: step.start()]):
            return name + path[step.start() :]
    return path
