"""Incident files: a fault's suspect jobs, with all that replay needs. They hold users' prompts."""

import os
import tempfile
import time
from pathlib import Path

import msgspec

from ..contract.checks import Checked
from ..contract.errors import StartupError
from ..contract.faults import Fault, Injection
from ..contract.settings import Settings

VERSION = 1
_MAX_TOTAL_BYTES = 2**30
_MAX_FILES = 1000
_PATTERN = "incident-*.msgpack"
# What shapes an engine's work. Keys, addresses and paths to write to stay out of the file.
_REPLAYED_SETTINGS = (
    "model",
    "revision",
    "runner",
    "model_impl",
    "dtype",
    "device",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "enforce_eager",
    "language_model_only",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "speculative_model",
    "num_speculative_tokens",
    "ngram_prompt_lookup_max",
    "ngram_prompt_lookup_min",
    "tensor_parallel_size",
    "hang_timeout",
    "engine",
    "engine_args",  # these can load code, so replay only shows them
    "lora_modules",
)


class _Header(msgspec.Struct):
    version: int


class IncidentFile(msgspec.Struct, kw_only=True):
    version: int = VERSION
    settings: dict[str, object]
    fault: Fault
    injections: list[Injection]
    requests: list[tuple[str, Checked]]  # each with its request id


def replayed_settings(settings: Settings) -> dict[str, object]:
    return {name: getattr(settings, name) for name in _REPLAYED_SETTINGS}


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--incident-dir cannot be made ({error}); choose another folder.") from error
    if not os.access(folder, os.W_OK):
        raise StartupError(f"--incident-dir {folder} is not writable; choose another folder.")


def write(folder: Path, number: int, incident: IncidentFile, max_total_bytes: int = _MAX_TOTAL_BYTES) -> Path:
    """Makes room by removing the oldest files. Raises OSError if this one cannot be kept."""
    data = msgspec.msgpack.encode(incident)
    if len(data) > max_total_bytes:
        raise OSError(f"its {len(data)} bytes are more than the folder's limit of {max_total_bytes}")
    total = len(data)
    for count, old in enumerate(sorted(folder.glob(_PATTERN), reverse=True), start=2):
        total += old.stat().st_size
        if total > max_total_bytes or count > _MAX_FILES:
            old.unlink()
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    path = folder / f"incident-{stamp}-{number:06d}-{incident.fault.kind}.msgpack"
    descriptor, partial = tempfile.mkstemp(dir=folder, prefix=".")  # readable by its owner alone
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    return path


def read(path: Path) -> IncidentFile:
    try:
        data = path.read_bytes()
        version = msgspec.msgpack.decode(data, type=_Header).version
        if version > VERSION:
            raise StartupError(f"{path} has format version {version}; upgrade Selfright to read it.")
        incident = msgspec.msgpack.decode(data, type=IncidentFile)
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"{path} cannot be read ({error}); give a file from --incident-dir.") from error
    # A file from elsewhere must not be able to set, say, trust_remote_code.
    incident.settings = {
        name: value for name, value in incident.settings.items() if name in _REPLAYED_SETTINGS
    }
    return incident
