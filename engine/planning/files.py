"""Finds a model's files: in a folder, in the download cache, or on the hub."""

import json
import sys
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from ...contract.embedding import module_files, module_weights
from ...contract.errors import StartupError
from ..device.diagnosis import first_line

_CONFIG_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
# The ones that transformers reads. A local folder may also hold logs and data, which are free to change.
_READ_CONFIG_FILES = (
    "*config*.json",
    "*token*.json",
    "*tekken*.json",
    "*vocab*",
    "merges.txt",
    "*.model",
    "tokenizer.model.*",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*.py",
)
_WHOLE_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


def find_config_files(
    model: str, revision: str | None, download_dir: str | None, token: str | None = None
) -> Path:
    """The folder with the model's configuration, tokenizer and processor. Downloads no weights."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{model} is a file; give the folder with config.json and .safetensors weights.")
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise StartupError(f"There is no folder {model}; check the path.")
        folder = _download_or_use_cache(model, revision, download_dir, token, _CONFIG_FILES)
    if not (folder / "config.json").is_file():
        raise StartupError(_why_no_config(model, folder))
    return folder


def fetch_adapter(adapter: str, download_dir: str | None, token: str | None = None) -> list[Path]:
    """The files of a LoRA adapter, which is a folder or a hub name."""
    folder = Path(adapter).expanduser()
    if not folder.is_dir():
        if adapter.startswith(("/", ".", "~")):
            raise StartupError(f"There is no folder {adapter}; check the path in --lora-modules.")
        folder = _download(adapter, None, download_dir, token, _ADAPTER_FILES)
    if missing := [name for name in _ADAPTER_FILES if not (folder / name).is_file()]:
        raise StartupError(f"{adapter} has no {missing[0]}; give an adapter as peft saves it.")
    return [folder.absolute() / name for name in _ADAPTER_FILES]


def list_config_files(folder: Path) -> list[Path]:
    found = {path for pattern in _READ_CONFIG_FILES for path in folder.glob(pattern)}
    return sorted(path for path in found.union(module_files(folder)) if path.is_file())


def fetch_weights(model: str, folder: Path, download_dir: str | None, token: str | None = None) -> list[Path]:
    """The files from which transformers will load the weights."""

    def needed() -> list[str]:
        return _weight_names(folder) + module_weights(folder)

    def missing() -> list[str]:
        return [name for name in needed() if not (folder / name).is_file()]

    if commit := commit_of(model, folder):
        # A repository may have a whole file beside a stale index, so that file is asked for first.
        if not (folder / _WHOLE_WEIGHTS).is_file() and not _configured_weights(folder):
            _download_or_use_cache(model, commit, download_dir, token, [_WHOLE_WEIGHTS, "config.json"])
        if names := missing():
            _download(model, commit, download_dir, token, names)
    if names := missing():
        raise StartupError(f"{model} has no {names[0]}; Selfright needs all its weights as safetensors.")
    return [folder / name for name in needed()]


def _weight_names(folder: Path) -> list[str]:
    """In transformers' order: the file that the configuration names, a whole file, or an index of shards."""
    is_sharded = (folder / _SHARD_INDEX).is_file() and not (folder / _WHOLE_WEIGHTS).is_file()
    name = _configured_weights(folder) or (_SHARD_INDEX if is_sharded else _WHOLE_WEIGHTS)
    if not (name.endswith(".index.json") and (folder / name).is_file()):
        return [name]
    try:
        names = [name, *sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))]
        if any(Path(each).is_absolute() or ".." in Path(each).parts for each in names):
            raise ValueError("it names a file outside the folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(
            f"{folder / name} is no index of shards ({error}); download or copy it again."
        ) from error
    return names


def _configured_weights(folder: Path) -> str | None:
    name: str | None = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    return name


def commit_of(model: str, folder: Path) -> str | None:
    """The hub names a snapshot's folder after its commit."""
    return None if Path(model).expanduser().is_dir() else folder.name


def _download_or_use_cache(
    model: str, revision: str | None, download_dir: str | None, token: str | None, patterns: list[str]
) -> Path:
    """If the hub is out of reach, use whatever is cached. A loader that misses a file will name it."""
    try:
        return _download(model, revision, download_dir, token, patterns)
    except StartupError as error:
        if not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise
        config = try_to_load_from_cache(model, "config.json", download_dir, revision)
        if not isinstance(config, str):
            raise
        print(f"The hub is out of reach, so only the cached files of {model} are used.", file=sys.stderr)
        return Path(config).parent


def _download(
    model: str, revision: str | None, download_dir: str | None, token: str | None, patterns: list[str]
) -> Path:
    try:
        return Path(
            snapshot_download(
                model, revision=revision, cache_dir=download_dir, token=token, allow_patterns=patterns
            )
        )
    except GatedRepoError as error:
        raise StartupError(
            f"{model} is gated: accept its licence at https://huggingface.co/{model}, "
            "then run `hf auth login`, set HF_TOKEN or pass --hf-token."
        ) from error
    except RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision}; correct or drop --revision.") from error
    except HFValidationError as error:
        raise StartupError(
            f"{model} is neither a folder nor a hub name like owner/model; check it."
        ) from error
    except Exception as error:  # the hub's client raises its transport's errors too
        raise StartupError(
            f"{model} is no folder here and could not be fetched from the hub ({first_line(error)}); "
            "check the name and the network, and set HF_TOKEN if the model is private or gated."
        ) from error


def _why_no_config(model: str, folder: Path) -> str:
    if not (folder / "params.json").is_file():
        if commit_of(model, folder) and is_offline_mode():
            return f"The cached copy of {model} has no config.json; unset HF_HUB_OFFLINE to fetch it."
        return f"{model} has no config.json; give a model in transformers' format."
    has_vision = "vision_" in (folder / "params.json").read_text(errors="replace")
    name = "mllama" if has_vision else "llama"
    return (
        f"{model} is in Meta's original format; use the hub's transformers version, or convert it in a "
        "checkout of transformers with "
        f"`python src/transformers/models/{name}/convert_{name}_weights_to_hf.py "
        f"--input_dir {folder} --output_dir {folder}-hf`."
    )
