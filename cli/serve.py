"""`selfright serve`: the gateway process, which wires the parts together. It never imports torch."""

import argparse
import asyncio
import contextlib
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import structlog
import uvloop
from aiohttp import web

from ..contract.errors import StartupError
from ..contract.settings import Settings
from ..gateway.app import build_app
from ..gateway.http.connections import Connections
from ..gateway.monitoring.recovery_times import RecoveryTimes
from ..gateway.responses.keeper import Keeper
from ..gateway.service import Service
from ..gateway.store.store import Store
from ..supervisor.incidents.writer import IncidentWriter
from ..supervisor.supervisor import Supervisor
from .server import network
from .server.hand_over import SharedPort
from .server.hosts import place
from .server.log_writer import LogWriter
from .server.logs import configure_logs
from .server.network import Port
from .settings.sources import read_settings

_LAST_WORDS_S = 2.0  # for handlers to tell their callers that the server has gone

log = structlog.get_logger()


def run(namespace: argparse.Namespace) -> int:
    settings, notices = read_settings(vars(namespace), os.environ)
    log_writer = configure_logs()
    for notice in notices:
        log.warning(notice)
    network.allow_many_connections()
    try:
        uvloop.run(_serve(settings, log_writer))
    except StartupError as error:
        if sys.stderr.isatty():
            log_writer.flush()
            raise
        log.error("cannot serve", reason=str(error))
        return 1
    return 0


async def _serve(settings: Settings, log_writer: LogWriter) -> None:
    tls = network.tls_context(settings)
    port = SharedPort(settings) if settings.hand_over_port else Port(network.listen(settings))
    launcher, hosts = await place(settings)
    writer = IncidentWriter(Path(settings.incident_dir), launcher) if settings.incident_dir else None
    recovery_times = RecoveryTimes()
    service = Service(
        settings, launcher, Supervisor(hosts, recovery_times, writer, settings.max_engine_growth_bytes)
    )
    service.metrics.registry.register(recovery_times)
    service.metrics.registry.register(log_writer.dropped_lines)
    url = network.url_of(port.listener, has_tls=tls is not None)
    shared_address = str(port.listener.getsockname()) if settings.hand_over_port else None
    keeper = Keeper(service, Store(settings, service.admission, shared_address))
    connections = Connections(service.metrics)
    runner = web.AppRunner(
        build_app(service, connections, keeper), handler_cancellation=True, shutdown_timeout=0.1
    )
    await runner.setup()
    assert runner.server is not None
    connections.serve_with(runner.server, tls)
    is_loopback = network.is_loopback(port.listener)
    port.attach(connections)

    def on_ready() -> None:
        port.accept()
        log.info("ready", url=url)
        if sys.stderr.isatty():
            log_writer.info(_welcome(settings, url))

    stopping = asyncio.create_task(_stop_when_asked(service, port))
    working = asyncio.create_task(_work(service, keeper, on_ready))
    await asyncio.sleep(0)  # the signal handlers are in place before the address is known
    log.info("listening", url=url, model=settings.model, pid=os.getpid())
    if not settings.api_key and not is_loopback:
        log.warning("anyone who can reach this address can use the model; set --api-key", host=settings.host)
    try:
        await asyncio.wait([stopping, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        stopping.cancel()
        working.cancel()
        port.leave_to_others()
        await asyncio.gather(service.drain(_LAST_WORDS_S), asyncio.wait([working]))
        port.close()
        await runner.cleanup()
        await keeper.close()
        await service.close()
        await launcher.close()
    log.info("stopped")


async def _work(service: Service, keeper: Keeper, on_ready: Callable[[], None]) -> None:
    """Ends only by raising StartupError, or by being cancelled."""
    card = await service.launcher.start()
    for warning in card.warnings:
        log.warning(warning)
    await keeper.prepare(card)
    duties = (service.supervisor.run(), service.guards.run(), _open(service, keeper, on_ready))
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    raise next(error for task in tasks if not task.cancelled() and (error := task.exception()))


async def _open(service: Service, keeper: Keeper, on_ready: Callable[[], None]) -> None:
    await service.guards.has_started.wait()
    await service.supervisor.has_started.wait()
    service.open(service.launcher.card)
    gc.freeze()  # what exists now stays for good, and would only lengthen each collection
    on_ready()
    await keeper.run()


async def _stop_when_asked(service: Service, port: Port) -> None:
    """The first SIGTERM or Ctrl-C drains. A second one does not wait."""
    loop, signals = asyncio.get_running_loop(), asyncio.Semaphore(0)

    def on_signal(number: signal.Signals, act: Callable[[], None]) -> None:
        log.info("signal received", signal=number.name)
        act()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal, number, signals.release)
    loop.add_signal_handler(signal.SIGHUP, on_signal, signal.SIGHUP, service.supervisor.reload)
    await signals.acquire()
    waits = [asyncio.create_task(_drain(service, port)), asyncio.create_task(signals.acquire())]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()


async def _drain(service: Service, port: Port) -> None:
    timeout_s = service.settings.shutdown_timeout
    log.info("draining", requests=len(service.admission.holders), timeout_s=timeout_s)
    deadline = time.monotonic() + timeout_s
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await port.hand_over()
    await service.drain(max(0, deadline - time.monotonic()))


def _welcome(settings: Settings, url: str) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Why do boats float?"}], "max_tokens": 60})
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    curl = f"curl {url}/v1/chat/completions{key} -d '{body}'"
    return f"\nThe status page is at {url}/ and the API at {url}/v1. Try:\n\n  {curl}\n"
