"""The flags of `serve` and `check`, made from `Settings`. Importing this is quick, so --help is too."""

import argparse
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, get_args, get_origin, get_type_hints

from ..contract.settings import Settings
from .vllm_flags import VLLM_SWITCHES, VLLM_VALUES

_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"]}


class Field(NamedTuple):
    name: str
    annotation: Any
    kind: Any  # the type without its bounds
    default: Any
    group: str
    description: str

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple


def _fields() -> Iterator[Field]:
    defaults, kinds = Settings(), get_type_hints(Settings)
    for name, annotation in get_type_hints(Settings, include_extras=True).items():
        about = get_args(annotation)[-1]
        yield Field(
            name, annotation, kinds[name], getattr(defaults, name), about.extra["group"], about.description
        )


FIELDS = {field.name: field for field in _fields()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"did you mean {close[0]}?" if close else "--help lists what there is."


class Parser(argparse.ArgumentParser):
    """Takes underscores for dashes, suggests the flag that was meant, and keeps its errors short."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), each) for each in arguments]
        namespace, rest = self.parse_known_args(dashed)
        if flags := [each.partition("=")[0] for each in rest if each.startswith("-")]:
            self.error(f"there is no flag {flags[0]}; {suggestion(flags[0], self._option_string_actions)}")
        if rest:
            # Not quoted, since it may be a key that has lost its flag.
            self.error(f"{len(rest)} argument(s) belong to no flag. Give one MODEL; a switch takes no value.")
        return namespace

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def add_settings(parser: Parser) -> None:
    """Only flags that are given reach the namespace, as text. `sources.py` converts them."""
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="A hub name or a folder.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags and their values.")
    groups = {
        name: parser.add_argument_group(name) for name in dict.fromkeys(f.group for f in FIELDS.values())
    }
    for field in FIELDS.values():
        names = [flag_of(field.name), *_SHORT_FLAGS.get(field.name, [])]
        groups[field.group].add_argument(*names, help=describe(field), **_form(field))
    groups["speculation"].add_argument(
        "--speculative-config",
        metavar="JSON",
        help='The flags above in one, such as {"method": "ngram", "num_speculative_tokens": 5}.',
    )
    for name in VLLM_SWITCHES:
        parser.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for name in VLLM_VALUES:
        parser.add_argument(flag_of(name), nargs="+", help=argparse.SUPPRESS)


def describe(field: Field) -> str:
    if field.default in (None, (), {}) or field.default is False:
        return field.description
    return f"{field.description} Default: {'on' if field.default is True else field.default}."


def choices_of(field: Field) -> list[str]:
    members = [field.kind, *get_args(field.kind)]
    return [choice for member in members for choice in get_args(member) if isinstance(choice, str)]


def _form(field: Field) -> dict[str, Any]:
    if field.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.is_list:
        return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
    if choices := choices_of(field):
        return {"metavar": "{" + ",".join(choices) + "}"}
    kinds = {field.kind, *get_args(field.kind)}
    return {"metavar": "JSON" if get_origin(field.kind) is dict else "TEXT" if str in kinds else "N"}
