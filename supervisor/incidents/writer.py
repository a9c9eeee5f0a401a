"""Writes each fault's suspect jobs to --incident-dir, away from the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog

from ...contract.checks import Checked
from ...contract.faults import Fault, Injection
from .. import incident_files
from ..incident_files import IncidentFile
from ..journal import RequestState
from ..processes.launcher import Launcher
from .incident import Incident

_MAX_PENDING = 8

log = structlog.get_logger()


class IncidentWriter:
    def __init__(self, folder: Path, launcher: Launcher) -> None:
        self._folder = folder.expanduser()
        self._launcher = launcher
        self._thread = ThreadPoolExecutor(1, "incidents")
        self._pending: set[asyncio.Task[None]] = set()
        incident_files.prepare_folder(self._folder)

    def write(
        self, incident: Incident, fault: Fault, suspects: list[RequestState], injections: list[Injection]
    ) -> None:
        if len(self._pending) >= _MAX_PENDING:
            log.warning("incident file not written", incident=incident.id, cause="the disk is too slow")
            return
        content = IncidentFile(
            settings=incident_files.replayed_settings(self._launcher.settings),
            fault=fault,
            injections=injections,
            requests=[(request.request_id, _as_checked(request)) for request in suspects],
        )
        task = asyncio.create_task(self._write_in_thread(incident, content))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def _write_in_thread(self, incident: Incident, content: IncidentFile) -> None:
        loop = asyncio.get_running_loop()
        try:
            path = await loop.run_in_executor(
                self._thread, incident_files.write, self._folder, incident.id, content
            )
        except OSError as error:
            log.warning("incident file not written", incident=incident.id, cause=str(error))
        else:
            incident.file = str(path)


def _as_checked(request: RequestState) -> Checked:
    jobs = [job_state.copy_job() for job_state in request.live_jobs]
    return Checked(jobs, request.units, request.fingerprint)
