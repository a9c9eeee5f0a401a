"""The command line."""

import argparse
import json
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SELFRIGHT, TRANSFORMERS, LLAMA_CPP, URL = "selfright", "transformers", "llama.cpp", "url"
VLLM, SELFRIGHT_VLLM = "vllm", "selfright-vllm"
SERVERS = (SELFRIGHT, SELFRIGHT_VLLM, TRANSFORMERS, LLAMA_CPP, VLLM, URL)


class Load(NamedTuple):
    num_users: int
    num_prompt_tokens: int


LOADS = {"one": Load(1, 100), "sixteen": Load(16, 100), "long": Load(4, 2000), "arrivals": Load(16, 100)}


@dataclass(frozen=True)
class Options:
    scenarios: list[str]
    loads: list[str]
    out: Path
    rounds: int
    apart: bool
    seed: int
    requests_per_user: int
    max_users: int
    output_tokens: int
    temperature: float
    timeout_s: float
    model: str
    vision_model: str
    tiny_model: str | None
    servers: list[str]
    selfright_flags: list[str]
    transformers_dtypes: list[str]
    llama_server: Path | None
    gguf: list[Path]
    llama_flags: list[str]
    vllm_python: Path | None
    vllm_flags: list[str]
    threads: int
    url: str | None
    url_model: str | None
    url_fields: dict[str, Any]


def parse(scenarios: dict[str, str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Run the same loads against Selfright and its peers, one busy server at a time.",
        epilog="scenarios:\n" + "\n".join(f"  {name:18}{about}" for name, about in scenarios.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    _add_run_flags(parser)
    _add_server_flags(parser)
    options = parser.parse_args()
    if unknown := [name for name in options.scenarios if name not in scenarios]:
        parser.error(f"there is no scenario {unknown[0]!r}; choose from {', '.join(scenarios)}")
    if bool(options.llama_server) != bool(options.gguf):
        parser.error("llama.cpp needs both --llama-server and --gguf")
    for path in filter(None, [options.llama_server, options.vllm_python, *options.gguf]):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    options.scenarios = options.scenarios or list(scenarios)
    return Options(**vars(options))


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, default=Path("build/bench"), help="for results and logs (default: %(default)s)")
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="for peers (default: all)")
    add("--rounds", type=_count, default=3, help="figures are medians over these (default: %(default)s)")
    add(
        "--apart",
        action="store_true",
        help="keep one server alive at a time, for a GPU or for exact memory; rounds are not interleaved",
    )
    add("--seed", type=int, default=secrets.randbits(32), help="of the prompts (default: a new one)")
    add("--requests-per-user", type=_count, default=2, help="in each round (default: %(default)s)")
    add("--max-users", type=_count, default=1000, help="cap every load, for a quick trial")
    add("--output-tokens", type=_count, default=64, help="in each reply (default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="default: greedy")
    add("--timeout-s", type=float, default=1800, help="for one start or one round (default: %(default)s)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default: %(default)s")
    add("--tiny-model", help="a model that costs next to nothing to run; the gateway scenarios need one")


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the servers").add_argument
    add("--servers", type=_servers, default=list(SERVERS), help=f"some of {','.join(SERVERS)} (default: all)")
    add("--selfright-flags", type=shlex.split, default=[], help="as in --selfright-flags='--dtype float32'")
    add(
        "--transformers-dtypes",
        type=lambda text: text.split(","),
        default="auto,float32",
        help="each is tried with and without continuous batching (default: %(default)s)",
    )
    add("--llama-server", type=Path, help="llama.cpp's server binary, built for this machine")
    add("--gguf", type=Path, action="append", default=[], help="--model as GGUF; repeat for BF16 and F16")
    add("--llama-flags", type=shlex.split, default=[], help="as in --llama-flags='--flash-attn off'")
    add("--vllm-python", type=Path, help="the Python of vLLM's environment, for vllm and selfright-vllm")
    add("--vllm-flags", type=shlex.split, default=[], help="for both, as in --vllm-flags=--enforce-eager")
    add("--threads", type=_count, default=_num_cores(), help="for llama.cpp and the machine's peaks")
    add("--url", help="a running OpenAI-compatible server; its key, if any, is read from BENCH_API_KEY")
    add("--url-model", help="the model's name there (default: --model or --vision-model)")
    add(
        "--url-fields",
        type=json.loads,
        default='{"ignore_eos": true}',
        help="JSON added to its requests to make every reply full length (default: %(default)s)",
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _servers(text: str) -> list[str]:
    if not set(text.split(",")) <= set(SERVERS):
        raise argparse.ArgumentTypeError(f"{text!r} may name only {','.join(SERVERS)}")
    return text.split(",")


def _num_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    process = psutil.Process()
    return min(physical, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else physical
