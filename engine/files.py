"""Finds a model's files: in a folder, in the download cache, or on the hub."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

from ..contract.errors import StartupError
from .device import first_line

_DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
_SHARD_INDEX = "model.safetensors.index.json"


def find_descriptions(model: str, revision: str | None, download_dir: str | None) -> Path:
    """The folder with the model's configuration, tokenizer and processor. Downloads no weights."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{model} is a file; give the folder with config.json and .safetensors weights.")
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")):
            raise StartupError(f"There is no folder {model}; check the path.")
        folder = _download(model, revision, download_dir, _DESCRIPTIONS)
    if not (folder / "config.json").is_file():
        raise StartupError(_why_no_config(model, folder))
    return folder


def fetch_weights(model: str, folder: Path, download_dir: str | None) -> None:
    names = {"model.safetensors"}
    if (folder / _SHARD_INDEX).is_file():
        names = set(json.loads((folder / _SHARD_INDEX).read_text())["weight_map"].values())
    if (commit := commit_of(model, folder)) and not all((folder / name).is_file() for name in names):
        _download(model, commit, download_dir, sorted(names))
    if missing := sorted(name for name in names if not (folder / name).is_file()):
        raise StartupError(f"{model} has no {missing[0]}; Selfright needs all its weights as safetensors.")


def commit_of(model: str, folder: Path) -> str | None:
    """The hub names a snapshot's folder after its commit."""
    return None if Path(model).expanduser().is_dir() else folder.name


def _download(model: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(model, revision=revision, cache_dir=download_dir, allow_patterns=patterns)
        )
    except GatedRepoError as error:
        raise StartupError(
            f"{model} is gated: accept its licence at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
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
        return f"{model} has no config.json; give a model in transformers' format."
    has_vision = "vision_" in (folder / "params.json").read_text(errors="replace")
    name = "mllama" if has_vision else "llama"
    return (
        f"{model} is in Meta's original format; use the hub's transformers version, or convert it in a "
        "checkout of transformers with "
        f"`python src/transformers/models/{name}/convert_{name}_weights_to_hf.py "
        f"--input_dir {folder} --output_dir {folder}-hf`."
    )
