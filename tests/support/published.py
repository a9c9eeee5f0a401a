"""Published chat templates, read from the installed `trl` package, which is never imported."""

import functools
from importlib import metadata
from pathlib import Path


@functools.cache
def published_templates() -> dict[str, str]:
    """By name. trl's own variants for training are left out."""
    folder = Path(metadata.distribution("trl").locate_file("trl/chat_templates"))
    paths = sorted(path for path in folder.glob("*.jinja") if not path.stem.endswith("_training"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}
