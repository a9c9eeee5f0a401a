"""The `selfright` command. A command's module is imported only to run it, so --help needs no torch."""

import argparse
import contextlib
import importlib
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..contract.errors import StartupError
from .settings.flags import Parser, UnknownFlag, add_settings, suggestion


class Command(NamedTuple):
    summary: str
    usage: str
    add_arguments: Callable[[Parser], None]


def _add_check_arguments(parser: Parser) -> None:
    parser.add_argument("--gpu-memory", metavar="SIZE", help="Plan for cards of this size, such as 40GiB.")
    add_settings(parser)


def _add_chaos_arguments(parser: Parser) -> None:
    add = parser.add_argument_group("chaos", "--seed picks the requests and the faults.").add_argument
    add(
        "--duration",
        type=_positive,
        default=60,
        metavar="SECONDS",
        help="How long to inject faults. Default: 60.",
    )
    add(
        "--rounds",
        type=int,
        choices=range(100),
        default=0,
        metavar="N",
        help="Inject each fault at least N times.",
    )
    add(
        "--gateway-kills",
        type=int,
        choices=range(100),
        default=1,
        metavar="N",
        help="How often to kill the gateway under background responses. Default: 1.",
    )
    add(
        "--users",
        type=int,
        choices=range(1, 65),
        default=8,
        metavar="N",
        help="Concurrent clients. Default: 8.",
    )
    add(
        "--patience",
        type=_positive,
        default=600,
        metavar="SECONDS",
        help="The longest wait for a reply or a restart. Default: 600.",
    )
    add(
        "--max-pause",
        type=_positive,
        metavar="SECONDS",
        help="Fail if a crash pauses a lone stream with a long prompt for longer. Default: no limit.",
    )
    add("--out", metavar="FOLDER", help="Where the timeline, history and log go. Default: chaos-SEED.")
    add("--history", metavar="FILE", help="Run nothing, and check this saved history again.")
    add_settings(parser)


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e7:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _add_replay_arguments(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="A file from --incident-dir.")
    parser.add_argument("--model", help="The model, if it is not where it was.")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], help="Another device than the server's.")
    parser.add_argument("--engine", choices=["native", "vllm"], help="Another engine than the server's.")
    parser.add_argument("--engine-python", metavar="PATH", help="The Python of vLLM's environment.")
    parser.add_argument(
        "--engine-args",
        type=shlex.split,
        metavar="TEXT",
        help="vLLM's own flags, as in --engine-args='--kv-cache-dtype fp8'. A file's own are never trusted.",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="Run code that comes with the model."
    )


COMMANDS = {
    "serve": Command("Serve a model.", "[MODEL] [flags]", add_settings),
    "check": Command(
        "Say what a model needs and whether the flags fit.", "MODEL [flags]", _add_check_arguments
    ),
    "chaos": Command(
        "Break a server under load, and check its promises.", "[MODEL] [flags]", _add_chaos_arguments
    ),
    "replay": Command("Run an incident's requests on a new engine.", "FILE", _add_replay_arguments),
}


def parser_for(name: str) -> Parser:
    command = COMMANDS[name]
    parser = Parser(prog=f"selfright {name}", usage=f"%(prog)s {command.usage}", description=command.summary)
    command.add_arguments(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name not in COMMANDS:
        return _answer_without_command(name)
    parser = parser_for(name)
    namespace = parser.read(rest)
    try:
        exit_code: int = importlib.import_module(f".{name}", __package__).run(namespace)
    except UnknownFlag as error:
        parser.error(str(error))
    except StartupError as error:
        print(f"selfright {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return exit_code


def _answer_without_command(word: str) -> int:
    if word == "--version":
        from importlib.metadata import version

        print(f"selfright {version('selfright')}")
    elif word in ("-h", "--help"):
        print("usage: selfright COMMAND [--help] | --version\n")
        print("An OpenAI-compatible server whose streams survive the death of its engine.\n")
        print("\n".join(f"  {name:8}{command.summary}" for name, command in COMMANDS.items()))
    else:
        print(f"selfright: there is no command {word}; {suggestion(word, COMMANDS)}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
