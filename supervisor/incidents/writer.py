"""Writes each fault's suspect jobs to --incident-dir, away from the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import structlog

from ...contract.checks import Checked
from ...contract.faults import Fault
from .. import incident_files
from ..incident_files import IncidentFile
from ..journal import RequestState
from ..processes.launcher import Launcher
from .injections import Injections
from .log import Incident

_MAX_PENDING = 8

log = structlog.get_logger()


class Recorder:
    def __init__(self, folder: Path, launcher: Launcher, injections: Injections) -> None:
        self._folder = folder.expanduser()
        self._launcher = launcher
        self._injections = injections
        self._writer = ThreadPoolExecutor(1, "incidents")
        self._pending: set[asyncio.Task[None]] = set()
        incident_files.prepare_folder(self._folder)

    def record(self, incident: Incident, fault: Fault, suspects: list[RequestState]) -> None:
        if len(self._pending) >= _MAX_PENDING:
            log.warning("incident file not written", incident=incident.id, cause="the disk is too slow")
            return
        seeds = {track.job.seed for flight in suspects for track in flight.jobs}
        content = IncidentFile(
            settings=incident_files.replayed_settings(self._launcher.settings),
            fault=fault,
            injections=self._injections.of_seeds(seeds),
            requests=[(flight.request_id, _snapshot(flight)) for flight in suspects],
        )
        task = asyncio.create_task(self._write(incident, content))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def _write(self, incident: Incident, content: IncidentFile) -> None:
        loop = asyncio.get_running_loop()
        try:
            path = await loop.run_in_executor(
                self._writer, incident_files.write, self._folder, incident.id, content
            )
        except OSError as error:
            log.warning("incident file not written", incident=incident.id, cause=str(error))
        else:
            incident.file = str(path)


def _snapshot(flight: RequestState) -> Checked:
    jobs = [
        msgspec.structs.replace(track.job, output_ids=list(track.job.output_ids))
        for track in flight.live_jobs
    ]
    return Checked(jobs, flight.units, flight.fingerprint)
