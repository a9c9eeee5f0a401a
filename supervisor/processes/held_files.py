"""Keeps the model's files within reach for the server's life, whatever happens to their paths.

The small files are copied into memory, and the weights are held open. A process that loads the model later
reads them through a folder of links into this process's /proc entry. So renaming and deleting change nothing.
Only writing into the weights loses them, and `find_change` then says so. Without /proc the links lead to the
original paths, and any change is such a loss.

Everything here waits for the disk, so call it from a thread.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ...contract.files import ServedFile, Stamp, adapter_part, digest_of, memory_file
from ...contract.settings import Settings


class HeldFiles:
    def __init__(self, files: Iterable[ServedFile]) -> None:
        """Raises OSError if a file cannot be opened."""
        self._descriptors = contextlib.ExitStack()
        self._sources = {file: self._hold(file) for file in files}
        self._last_checks = {file: (file.stamp, True) for file in self._sources}
        self._reading = threading.Lock()

    def close(self) -> None:
        self._descriptors.close()

    def find_change(self, *, in_weights: bool = True) -> str | None:
        """The path of a file whose original content can no longer be read."""
        files = [file for file in self._sources if in_weights or not file.is_weights]
        with self._reading:
            return next((file.path for file in files if not self._is_intact(file)), None)

    def replaced_on_disk(self) -> list[str]:
        """The paths at which a new server would find something else."""
        return [file.path for file in self._sources if not _looks_untouched(file)]

    def link(self, settings: Settings) -> tuple[Settings, "tempfile.TemporaryDirectory[str]"]:
        """A folder of links to the held files, and settings that load the model from there."""
        folder = tempfile.TemporaryDirectory(prefix="selfright-")
        for file, source in self._sources.items():
            link = Path(folder.name, file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source)
        places = {place.name: str(place) for place in Path(folder.name).iterdir()}
        linked = msgspec.structs.replace(
            settings,
            model=places["model"],
            served_model_name=settings.model_names,
            speculative_model=places.get("draft", settings.speculative_model),
            lora_modules={name: places[adapter_part(name)] for name in settings.lora_modules},
            chat_template=places.get("template", settings.chat_template),
        )
        return linked, folder

    def _hold(self, file: ServedFile) -> str:
        """A path at which children can read it."""
        if not can_share_descriptors():
            return file.path
        descriptor = os.open(file.path, os.O_RDONLY) if file.is_weights else memory_file("model file")
        self._descriptors.callback(os.close, descriptor)
        source = f"/proc/{os.getpid()}/fd/{descriptor}"
        if not file.is_weights:
            shutil.copyfile(file.path, source)
        return source

    def _is_intact(self, file: ServedFile) -> bool:
        try:
            with open(self._sources[file], "rb") as source:
                stamp = Stamp.of(source.fileno())
                if stamp != self._last_checks[file][0]:
                    is_same = stamp.size == file.stamp.size and digest_of(source.fileno()) == file.digest
                    self._last_checks[file] = stamp, is_same
        except OSError:
            return False
        return self._last_checks[file][1]


def can_share_descriptors() -> bool:
    # A program with file capabilities has a /proc entry that only root may read.
    try:
        return os.stat(f"/proc/{os.getpid()}/fd").st_uid == os.geteuid()
    except OSError:
        return False


def _looks_untouched(file: ServedFile) -> bool:
    try:
        return Stamp.of(file.path)._replace(changed_ns=file.stamp.changed_ns) == file.stamp
    except OSError:
        return False
