"""The flags of `serve` and `check`, made from `Settings`. Importing this is quick, so --help is too."""

import argparse
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, get_args, get_origin, get_type_hints

from ...contract.errors import StartupError
from ...contract.settings import Settings
from .vllm_flags import VLLM_LISTS, VLLM_SWITCHES, VLLM_VALUES

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["-pp"],
    "quantization": ["-q"],
    "compilation_config": ["-cc", "-O"],
    "attention_config": ["-ac"],
    "speculative_config": ["-sc"],
    "enable_expert_parallel": ["-ep"],
    "decode_context_parallel_size": ["-dcp"],
    "data_parallel_size_local": ["-dpl"],
}
_PLACEHOLDERS = {  # by the last word of a setting's name
    "bytes": "SIZE",
    "certfile": "FILE",
    "dir": "FOLDER",
    "domains": "HOST",
    "host": "ADDRESS",
    "key": "KEY",
    "keyfile": "FILE",
    "model": "MODEL",
    "name": "NAME",
    "origins": "ORIGIN",
    "timeout": "SECONDS",
    "utilization": "SHARE",
}
_EPILOG = (
    "Every flag can also be a variable, such as SELFRIGHT_MAX_MODEL_LEN=8192, or a line of the --config "
    "file, such as `max-model-len: 8192`. A flag beats a variable, which beats the file. vLLM's other "
    "flags go to vLLM with --engine vllm. The native engine accepts them with a notice, or refuses them if "
    "ignoring them would change what is served."
)


class UnknownFlag(StartupError):
    """A mistake on the command line that shows only once the engine is known."""


class Field(NamedTuple):
    name: str
    annotation: Any
    kind: Any  # the type without its bounds
    default: Any
    group: str
    description: str

    @property
    def is_switch(self) -> bool:
        return self.kind in (bool, bool | None)

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def is_object(self) -> bool:
        return get_origin(self.kind) is dict


def _fields() -> Iterator[Field]:
    defaults, kinds = Settings(), get_type_hints(Settings)
    for name, annotation in get_type_hints(Settings, include_extras=True).items():
        about = get_args(annotation)[-1]
        yield Field(
            name, annotation, kinds[name], getattr(defaults, name), about.extra["group"], about.description
        )


FIELDS = {field.name: field for field in _fields()}


def flag_of(name: str) -> str:
    head, dot, path = name.partition(".")
    return "--" + head.replace("_", "-") + dot + path


def suggestion(word: str, known: Iterable[str]) -> str:
    meant = likely_meant(word, known)
    return f"did you mean {meant}?" if meant else "--help lists what there is."


def likely_meant(word: str, known: Iterable[str]) -> str | None:
    """Only for a likely typo or abbreviation: a name that merely looks alike would do something else."""
    typed = _bare(word)
    names = {_bare(name): name for name in known}
    allowed = 0 if len(typed) <= 3 else 2 if len(typed) < 12 else 3
    typos = sorted((count, bare) for bare in names if (count := _num_differences(typed, bare)) <= allowed)
    longer = [bare for bare in names if len(typed) > 3 and bare.startswith(typed)]
    if typos or len(longer) == 1:
        return names[typos[0][1] if typos else longer[0]]
    return None


def _bare(name: str) -> str:
    return re.sub(r"^selfright_|[-_]", "", name.lower())


def _num_differences(one: str, other: str) -> int:
    """A missing letter counts once. A wrong letter counts twice, as do two that changed places."""
    blocks = difflib.SequenceMatcher(None, one, other).get_matching_blocks()
    return len(one) + len(other) - 2 * sum(block.size for block in blocks)


class Parser(argparse.ArgumentParser):
    """Takes underscores for dashes, suggests the flag that was meant, and keeps its errors short."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), each) for each in arguments]
        # In vLLM, -O3 is a level and -O.mode=3 a member of the compilation's configuration.
        dashed = [re.sub(r"^-O=?(\d)$", r"--optimization-level=\1", each) for each in dashed]
        known, unlisted = self._split_unlisted(dashed)
        others, members = self._split_dotted(known)
        namespace, rest = self.parse_known_args(others)
        vars(namespace).update(members)
        if unlisted:
            namespace.unlisted_flags = unlisted
        flags = [re.split(r"[.=]", each)[0] for each in rest if each.startswith("-")]
        # A long word with one dash may be an API key, so it is not quoted.
        if flags := [each for each in flags if each.startswith("--") or len(each) <= len("-tp8")]:
            self.error(f"there is no flag {flags[0]}; {suggestion(flags[0], self._working_flags())}")
        if rest:
            # Not quoted, since it may be an API key given without its flag.
            self.error(f"{len(rest)} argument(s) belong to no flag. Give one MODEL; a switch takes no value.")
        return namespace

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def _working_flags(self) -> list[str]:
        actions = self._option_string_actions
        return [flag for flag, action in actions.items() if action.help != argparse.SUPPRESS]

    def _split_unlisted(self, arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
        """Takes out the flags that only vLLM's parser may know, each with the words up to the next flag."""
        if "--engine" not in self._option_string_actions or "--config" not in self._option_string_actions:
            return arguments, {}
        known: list[str] = []
        unlisted: dict[str, list[str]] = {}
        words = known
        for argument in arguments:
            match = re.fullmatch(r"(--[\w-]+)(\.[^=]+)?(?:=(.*))?", argument, re.DOTALL)
            if match and not (
                match[1] in self._option_string_actions or likely_meant(match[1], self._working_flags())
            ):
                name = match[1][2:].replace("-", "_") + (match[2] or "")
                words = unlisted[name] = unlisted.get(name, []) if name.endswith("+") else []
                if match[3] is not None:
                    words.append(match[3])
                    words = known
                continue
            if re.match(r"-[-a-zA-Z]", argument):
                words = known
            words.append(argument)
        return known, dict(_as_setting(name, words) for name, words in unlisted.items())

    def _split_dotted(self, arguments: list[str]) -> tuple[list[str], dict[str, str]]:
        """Takes out vLLM's `-cc.mode=3` and `--limit-mm-per-prompt.image 2`, which argparse cannot read."""
        others: list[str] = []
        members: dict[str, str] = {}
        remaining = iter(arguments)
        for argument in remaining:
            match = re.fullmatch(r"(-[\w-]+)\.([^=]+)(?:=(.*))?", argument, re.DOTALL)
            if not match or match[1] not in self._option_string_actions:
                others.append(argument)
                continue
            flag, path, value = match.groups()
            if value is None and (value := next(remaining, "--")).startswith("--"):
                self.error(f"{flag}.{path} needs a value.")
            name = f"{self._option_string_actions[flag].dest}.{path}"
            is_appended = path.endswith("+") and name in members
            members[name] = f"{members[name]},{value}" if is_appended else value
        return others, members


def _as_setting(name: str, words: list[str]) -> tuple[str, Any]:
    if not words:
        return name.removeprefix("no_"), not name.startswith("no_")
    return name, words[0] if len(words) == 1 else words


def add_settings(parser: Parser) -> None:
    """Only flags that are given reach the namespace, as text. `sources.py` converts them."""
    parser.argument_default, parser.epilog = argparse.SUPPRESS, _EPILOG
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="A hub name or a folder.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags and their values.")
    groups = {
        name: parser.add_argument_group(name) for name in dict.fromkeys(f.group for f in FIELDS.values())
    }
    for field in FIELDS.values():
        groups[field.group].add_argument(*_spellings(field.name), help=describe(field), **_form(field))
    groups["speculation"].add_argument(
        *_spellings("speculative_config"),
        metavar="JSON",
        help='The flags above in one, such as {"method": "ngram", "num_speculative_tokens": 5}.',
    )
    for name in VLLM_SWITCHES:
        parser.add_argument(*_spellings(name), action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for name in VLLM_VALUES:
        parser.add_argument(
            *_spellings(name), nargs="+" if name in VLLM_LISTS else None, help=argparse.SUPPRESS
        )


def _spellings(name: str) -> list[str]:
    return [flag_of(name), *_SHORT_FLAGS.get(name, [])]


def describe(field: Field) -> str:
    if field.default in (None, (), {}) or field.default is False:
        return field.description
    return f"{field.description} Default: {'on' if field.default is True else field.default}."


def choices_of(field: Field) -> list[str]:
    members = [field.kind, *get_args(field.kind)]
    return [choice for member in members for choice in get_args(member) if isinstance(choice, str)]


def _form(field: Field) -> dict[str, Any]:
    if field.is_switch:
        return {"action": argparse.BooleanOptionalAction}
    placeholder = _PLACEHOLDERS.get(field.name.rpartition("_")[2])
    if field.name == "engine_args":
        return {"metavar": "TEXT"}
    if field.name == "lora_modules":
        return {"action": "extend", "nargs": "+", "metavar": "NAME=PATH"}
    if field.is_list:
        return {"action": "extend", "nargs": "+", "metavar": placeholder or "TEXT"}
    if field.name == "hf_token":
        return {"nargs": "?", "const": "true", "metavar": "TOKEN"}
    if choices := choices_of(field):
        return {"metavar": "{" + ",".join(choices) + "}"}
    if field.is_object:
        return {"metavar": "JSON"}
    return {"metavar": placeholder or ("TEXT" if str in (field.kind, *get_args(field.kind)) else "N")}
