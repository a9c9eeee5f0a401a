"""How each server is started. Selfright has its defaults; the peers are set up for the load at hand."""

import ctypes.util
import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from .options import LLAMA_CPP, SELFRIGHT, SELFRIGHT_VLLM, TRANSFORMERS, URL, VLLM, Options
from .servers import Launch

_SCRIPTS = Path(sysconfig.get_path("scripts"))
_IGNORE_EOS = {"ignore_eos": True}
_TRANSFORMERS_PAGE_SIZE = 256


class Contender(NamedTuple):
    group: str
    variant: str
    launch: Launch


def selfright(options: Options, model: str, *flags: str) -> Launch:
    command = (str(_SCRIPTS / "selfright"), "serve", model, *flags, *options.selfright_flags)
    return Launch(model, command, fields=_IGNORE_EOS)


def for_text(options: Options, num_users: int, num_tokens: int, most_users: int = 0) -> list[Contender]:
    """`num_tokens` bounds a prompt with its reply. `most_users` is for a vLLM that serves other loads too."""
    num_pages = 2 * num_users * -(-num_tokens // _TRANSFORMERS_PAGE_SIZE)
    # Left to itself, continuous batching takes most of the machine's free memory for its cache.
    batching = ("--continuous-batching", "--cb-num-blocks", str(max(num_pages, 16)))
    contenders = [Contender(SELFRIGHT, "", selfright(options, options.model))]
    for dtype in options.transformers_dtypes:
        contenders.append(_transformers(options.model, dtype, "plain"))
        contenders.append(_transformers(options.model, dtype, "continuous batching", *batching))
    contenders += [_llama_cpp(options, gguf, num_users, num_tokens) for gguf in options.gguf]
    return _chosen(options, contenders + with_vllm(options, most_users or num_users), options.model)


def with_vllm(options: Options, num_users: int, model: str = "") -> list[Contender]:
    """vLLM under Selfright and under its own server, with the same flags and environment."""
    if options.vllm_python is None:
        return []
    python, model = str(options.vllm_python.absolute()), model or options.model
    environment = ("env", *(f"{name}={value}" for name, value in _vllm_environment(Path(python)).items()))
    flags = ("--host", "127.0.0.1", "--max-num-seqs", str(num_users), *options.vllm_flags)
    commands = {
        SELFRIGHT_VLLM: selfright(options, model, "--engine", "vllm", "--engine-python", python).command,
        VLLM: (python, "-m", "vllm.entrypoints.openai.api_server", "--model", model),
    }
    return [
        Contender(group, "", Launch(model, (*environment, *command, *flags), fields=_IGNORE_EOS))
        for group, command in commands.items()
        if group in options.servers
    ]


def _vllm_environment(python: Path) -> dict[str, str]:
    """What vLLM's guide advises for its CPU build. A variable that is set already keeps its value."""
    advised = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    openmp = python.parents[1] / "lib/libiomp5.so"  # only the CPU build brings it
    if openmp.is_file():
        allocator = ctypes.util.find_library("tcmalloc_minimal")
        if not allocator:
            print(
                "vLLM runs without tcmalloc, which slows it; install libtcmalloc-minimal4.", file=sys.stderr
            )
        advised |= {
            "LD_PRELOAD": ":".join(filter(None, [allocator, str(openmp)])),
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        }
    return {name: os.environ.get(name, value) for name, value in advised.items()}


def for_images(options: Options, num_users: int, model: str) -> list[Contender]:
    """transformers serve has only its plain mode for vision models."""
    contenders = [Contender(SELFRIGHT, "", selfright(options, model))]
    contenders += [_transformers(model, dtype, "plain") for dtype in options.transformers_dtypes]
    return _chosen(options, contenders + with_vllm(options, num_users, model), options.vision_model)


def single_tile_model(options: Options) -> str:
    """The vision model with tiling turned off in its own files, which every server then obeys alike."""
    source = Path(options.vision_model)
    if not source.is_dir():
        patterns = ["*.json", "*.jinja", "*.txt", "*.safetensors"]
        source = Path(snapshot_download(options.vision_model, allow_patterns=patterns))
    folder = options.out.resolve() / "single-tile-model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file in source.iterdir():
        if file.name in ("preprocessor_config.json", "processor_config.json"):
            config = json.loads(file.read_text())
            tiling = config if file.name == "preprocessor_config.json" else config.get("image_processor", {})
            tiling["do_image_splitting"] = False
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return str(folder)


def _transformers(model: str, dtype: str, mode: str, *flags: str) -> Contender:
    command = (str(_SCRIPTS / "transformers"), "serve", model, "--host", "127.0.0.1", "--dtype", dtype)
    # It refuses ignore_eos, but takes an end token that no model ever writes.
    fields = {"generation_config": json.dumps({"eos_token_id": 2**30})}
    return Contender(TRANSFORMERS, f"{mode}, {dtype}", Launch(model, (*command, *flags), fields=fields))


def _llama_cpp(options: Options, gguf: Path, num_users: int, num_tokens: int) -> Contender:
    command = (
        *(str(options.llama_server), "--model", str(gguf), "--threads", str(options.threads)),
        *("--parallel", str(num_users), "--ctx-size", str(num_users * num_tokens)),
        # Copying finished prompts to a second cache would cost it time and memory, and none comes back.
        *("--cache-ram", "0", *options.llama_flags),
    )
    return Contender(LLAMA_CPP, gguf.name, Launch(options.model, command, fields=_IGNORE_EOS))


def _chosen(options: Options, contenders: list[Contender], model: str) -> list[Contender]:
    if options.url:
        launch = Launch(options.url_model or model, url=options.url, fields=options.url_fields)
        contenders = [*contenders, Contender(URL, "", launch)]
    return [contender for contender in contenders if contender.group in options.servers]
