"""The files of the model, its draft, its adapters and its chat template: found, downloaded and hashed."""

import os
from pathlib import Path

import msgspec

from ...contract.errors import StartupError
from ...contract.files import ServedFile, adapter_part
from ...contract.launching import Prepare
from ...engine.planning.files import (
    commit_of,
    fetch_adapter,
    fetch_weights,
    find_config_files,
    list_config_files,
)


class ModelFiles:
    """On a server's first load each file is hashed before it is read, so that a change is noticed later."""

    def __init__(self, order: Prepare) -> None:
        self.served: list[ServedFile] = []
        self._order = order
        self._models: dict[str, tuple[str, Path]] = {}
        settings = order.settings
        self.folder = self._find("model", settings.model, settings.revision)
        draft = settings.draft_model and str(self._find("draft", settings.draft_model, order.draft_revision))
        if settings.chat_template and os.path.isfile(template := os.path.expanduser(settings.chat_template)):
            self._hash("template", Path(template))
        # Children inherit these settings, which are pinned to the downloaded files and hold no hub token.
        self.settings = msgspec.structs.replace(
            settings,
            revision=self.commit("model"),
            speculative_model=draft or settings.speculative_model,
            lora_modules={
                name: self._find_adapter(name, path) for name, path in settings.lora_modules.items()
            },
            hf_token=None,
        )

    def commit(self, part: str) -> str | None:
        return commit_of(*self._models[part]) if part in self._models else None

    def fetch_weights(self) -> None:
        settings = self._order.settings
        for part, (model, folder) in self._models.items():
            for path in fetch_weights(model, folder, settings.download_dir, settings.hf_token):
                self._hash(f"{part}/{path.relative_to(folder)}", path)

    def _find(self, part: str, model: str, revision: str | None) -> Path:
        settings = self._order.settings
        folder = find_config_files(model, revision, settings.download_dir, settings.hf_token)
        self._models[part] = model, folder
        for path in list_config_files(folder):
            self._hash(f"{part}/{path.relative_to(folder)}", path)
        return folder

    def _find_adapter(self, name: str, adapter: str) -> str:
        settings = self._order.settings
        paths = fetch_adapter(adapter, settings.download_dir, settings.hf_token)
        for path in paths:
            self._hash(f"{adapter_part(name)}/{path.name}", path)
        return str(paths[0].parent)

    def _hash(self, name: str, path: Path) -> None:
        if self._order.links is None:
            try:
                self.served.append(ServedFile.read(name, path))
            except OSError as error:
                raise StartupError(
                    f"{path} cannot be read ({error.strerror}); check its permissions."
                ) from error
