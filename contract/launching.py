"""The messages between the supervisor and the launcher."""

from typing import Literal

import msgspec

from .messages import CannotStart
from .model import ModelCard
from .settings import Settings

Role = Literal["engine", "guard"]


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """The first frame to a launcher, and to a child that is spawned instead of forked."""

    settings: Settings  # with no API key, and with a hub token only for the first launcher, which downloads
    roles: tuple[Role, ...]
    draft_revision: str | None = None
    # For every load but the first: the folder of links that `settings` points into. It lasts as long as the
    # loader, which may remove it sooner.
    links: str | None = None
    card: ModelCard | None = None  # for a delegate: what the first launcher found


class Fork(msgspec.Struct, frozen=True, tag=True):
    """Asks for a child process. Its file descriptors are sent on a separate socket."""

    role: Role


class Reap(msgspec.Struct, frozen=True, tag=True):
    pid: int


class Progress(msgspec.Struct, frozen=True, tag=True):
    stage: str


class Prepared(msgspec.Struct, frozen=True, tag=True):
    card: ModelCard


class Forked(msgspec.Struct, frozen=True, tag=True):
    pid: int


class Reaped(msgspec.Struct, frozen=True, tag=True):
    exit_code: int | None  # negative for a signal; None while the child lives


ToLauncher = Prepare | Fork | Reap
FromLauncher = Progress | Prepared | CannotStart | Forked | Reaped
