"""Opens the store, and ties it to one model."""

import hashlib
from pathlib import Path
from sqlite3 import Connection

import msgspec

from ...contract.errors import Refusal, StartupError
from ...contract.model import ModelCard
from ...contract.settings import Settings
from ..requests.admission import Admission
from .database import Database
from .evidence import EvidenceStore
from .folder import StateFolder
from .responses import ResponseStore

_DEFAULT_BYTES_IN_MEMORY = 2**28
_DEFAULT_BYTES_ON_DISK = 2**31


class Store:
    def __init__(self, settings: Settings, admission: Admission, shared_address: str | None = None) -> None:
        """Raises StartupError if --state-dir cannot be used."""
        self._model_name = settings.model
        if settings.state_dir:
            self._folder: StateFolder | None = StateFolder(Path(settings.state_dir), shared_address)
            self._database = Database(self._folder.database_path, lambda num_bytes: None)
            max_bytes = settings.store_max_bytes or _DEFAULT_BYTES_ON_DISK
        else:
            self._folder, self._database = None, Database(None, admission.hold_for_store)
            max_bytes = settings.store_max_bytes or _DEFAULT_BYTES_IN_MEMORY
            if max_bytes > admission.max_bytes // 2:
                raise StartupError(
                    f"--store-max-bytes is {max_bytes}, but a store in memory may take "
                    f"{admission.max_bytes // 2}. Lower it, or give --state-dir."
                )
        self.is_durable = self._folder is not None
        self.server = self._folder.server if self._folder else 0
        self.responses = ResponseStore(self._database, self.server, max_bytes, settings.store_max_age)
        self.evidence = EvidenceStore(self._database)

    def is_alive(self, server: int) -> bool:
        return self._folder is None or self._folder.is_alive(server)

    async def check_model(self, card: ModelCard) -> None:
        """Raises StartupError if the store has another model's responses, whose tokens would be nonsense."""
        if self._folder is None:
            return
        weights = sorted(
            file.digest for file in card.files if file.is_weights and file.name.startswith("model/")
        )
        identity = msgspec.msgpack.encode((weights or self._model_name, card.vocabulary.token_bytes))
        digest = hashlib.sha256(identity).hexdigest()

        def stored_model(db: Connection) -> tuple[str, str]:
            if row := db.execute("SELECT digest, name FROM model").fetchone():
                return row[0], row[1]
            db.execute("INSERT INTO model VALUES (?, ?)", (digest, self._model_name))
            return digest, self._model_name

        try:
            stored_digest, name = await self._database.write(stored_model)
        except Refusal as refusal:
            raise StartupError(
                f"--state-dir {self._folder.path} cannot be written; free space on its disk."
            ) from refusal
        if stored_digest != digest:
            raise StartupError(
                f"--state-dir {self._folder.path} belongs to another model, {name}, with other weights "
                "or tokens. It has not been changed. Serve that model, or give another --state-dir."
            )

    async def close(self) -> None:
        await self._database.close()
        if self._folder:
            self._folder.close()
