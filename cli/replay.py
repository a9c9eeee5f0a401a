"""`selfright replay`: run an incident's suspect jobs on a new engine, to see if the fault comes again."""

import argparse
import asyncio
import shlex
from pathlib import Path

import msgspec
import uvloop

from ..contract.errors import StartupError
from ..contract.faults import Fault
from ..contract.messages import Arm, Ready, Report, Submit
from ..contract.settings import Settings
from ..supervisor import incident_files
from ..supervisor.hosts.base import Death, EngineHandle
from ..supervisor.hosts.local import LocalHost
from ..supervisor.incident_files import IncidentFile
from ..supervisor.processes.launcher import Launcher, LauncherError
from .server.hosts import LAUNCHER_PROGRAM
from .server.logs import configure_logs

REPRODUCED, NOT_REPRODUCED = 0, 3


def run(namespace: argparse.Namespace) -> int:
    incident = incident_files.read(Path(namespace.file))
    overrides = {
        name: value
        for name in ("model", "device", "trust_remote_code", "engine", "engine_python")
        if (value := getattr(namespace, name))
    }
    try:
        given = incident.settings | overrides | {"enable_fault_injection": bool(incident.injections)}
        settings = msgspec.convert(given, Settings)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"{namespace.file} has a bad setting ({error}); give a file from --incident-dir."
        ) from None
    settings = _with_engine_args(settings, namespace.engine_args)
    print(f"Recorded: {incident.fault.kind} ({incident.fault.cause})")
    print(f"Suspects: {', '.join(request_id for request_id, _ in incident.requests) or 'none'}", flush=True)
    configure_logs()
    death = uvloop.run(_replay(settings, incident))
    if death is None:
        print("Not reproduced: the engine started, and every job finished.")
        return NOT_REPRODUCED
    is_same = death.fault.kind == incident.fault.kind
    verdict = "Reproduced" if is_same else "Not reproduced, but there was another fault"
    print(*death.last_output, f"{verdict}: {death.fault.kind} ({death.fault.cause})", sep="\n")
    return REPRODUCED if is_same else NOT_REPRODUCED


def _with_engine_args(settings: Settings, given: list[str] | None) -> Settings:
    """vLLM's flags can load code, so those in a file count only when the operator repeats them."""
    if settings.engine != "vllm":
        if settings.lora_modules or given:
            raise StartupError("The native engine takes no adapters and no --engine-args; use --engine vllm.")
    elif settings.engine_args and given is None:
        flag = shlex.quote(f"--engine-args={shlex.join(settings.engine_args)}")
        raise StartupError(
            "The server gave vLLM flags of its own, and such flags can load code. "
            f"Read them, and if you trust them, add: {flag}"
        )
    return msgspec.structs.replace(settings, engine_args=tuple(given or ()))


async def _replay(settings: Settings, incident: IncidentFile) -> Death | None:
    launcher = Launcher(LAUNCHER_PROGRAM, settings, ("engine",))
    try:
        await launcher.start()
        engine = await LocalHost(launcher, settings, first_slot=0).start_engine(None)
        try:
            return await _run_jobs(engine, incident)
        finally:
            await asyncio.shield(engine.stop())
    except LauncherError as error:
        raise StartupError(f"No engine could be started: {error}.") from error
    finally:
        await launcher.close()


async def _run_jobs(engine: EngineHandle, incident: IncidentFile) -> Death | None:
    """The watchdog bounds this: an engine that makes no progress is reported dead."""
    first = await engine.receive()
    if isinstance(first, Death) and first.is_hopeless:
        raise StartupError(first.fault.cause)
    if isinstance(first, Death):
        return first
    assert isinstance(first, Ready)
    jobs = dict(enumerate(job for _, checked in incident.requests for job in checked.jobs))
    if (
        longest := max((job.max_length for job in jobs.values()), default=0)
    ) > first.baseline.capacity.num_tokens:
        raise StartupError(
            f"A job needs a cache of {longest} tokens; replay it on a machine with more memory."
        )
    for injection in incident.injections:
        engine.send(Arm(injection))
    # In one message, so that they share their steps as they did.
    engine.send(
        Submit(jobs, {key: unit for _, checked in incident.requests for key, unit in checked.units.items()})
    )
    unfinished = set(jobs)
    while unfinished:
        match await engine.receive():
            case Death() as death:
                return death
            case Report() as report:
                faults: list[Fault] = report.survived + report.culprits
                if faults:
                    return Death(faults[0])
                unfinished -= {output.job_id for output in report.outputs if output.finish_reason}
                unfinished -= report.failures.keys()
    return None
