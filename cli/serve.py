"""`selfright serve`: the gateway process, which wires the parts together. It never imports torch."""

import argparse
import asyncio
import gc
import json
import os
import signal
import socket
import sys
from pathlib import Path

import structlog
import uvloop
from aiohttp import web

from ..contract.errors import StartupError
from ..contract.settings import Settings
from ..gateway.app import build_app
from ..gateway.service import Service
from ..supervisor.recorder import Recorder
from ..supervisor.supervisor import Supervisor
from . import network
from .hosts import place
from .logs import configure_logs
from .sources import read_settings

_LAST_WORDS_S = 2.0  # for handlers to tell their callers that the server has gone
_IDLE_CONNECTION_S = 630  # longer than load balancers keep theirs

log = structlog.get_logger()


def run(namespace: argparse.Namespace) -> int:
    settings, notices = read_settings(vars(namespace), os.environ)
    configure_logs()
    for notice in notices:
        log.warning(notice)
    try:
        with network.listen(settings) as listener:
            uvloop.run(_serve(settings, listener))
    except StartupError as error:
        if sys.stderr.isatty():
            raise
        log.error("cannot serve", reason=str(error))
        return 1
    return 0


async def _serve(settings: Settings, listener: socket.socket) -> None:
    tls = network.tls_context(settings)
    launcher, hosts = await place(settings)
    supervisor = Supervisor(hosts)
    if settings.incident_dir:
        supervisor.on_incident = Recorder(Path(settings.incident_dir), launcher, supervisor.injections).record
    service = Service(settings, launcher, supervisor)
    runner = web.AppRunner(
        build_app(service),
        handler_cancellation=True,
        access_log=None,
        keepalive_timeout=_IDLE_CONNECTION_S,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    assert runner.server is not None
    door = await network.accept(listener, runner.server, tls)
    url = network.url_of(listener, has_tls=tls is not None)

    stopping = asyncio.create_task(_stop_when_asked(service))
    working = asyncio.create_task(_work(service, url))
    await asyncio.sleep(0)  # the signal handlers are in place before the address is known
    log.info("listening", url=url, model=settings.model, pid=os.getpid())
    if not settings.api_key and not network.is_loopback(listener):
        log.warning("anyone who can reach this address can use the model; set --api-key", host=settings.host)
    try:
        await asyncio.wait([stopping, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        stopping.cancel()
        working.cancel()
        await asyncio.gather(service.drain(_LAST_WORDS_S), asyncio.wait([working]))
        door.close()
        await runner.cleanup()
        await service.close()
        await launcher.close()
    log.info("stopped")


async def _work(service: Service, url: str) -> None:
    """Ends only by raising StartupError, or by being cancelled."""
    card = await service.launcher.start()
    for warning in card.warnings:
        log.warning(warning)
    duties = (service.supervisor.run(), service.guards.run(), _open(service, url))
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    raise next(error for task in tasks if not task.cancelled() and (error := task.exception()))


async def _open(service: Service, url: str) -> None:
    await service.guards.has_started.wait()
    await service.supervisor.has_started.wait()
    service.open(service.launcher.card)
    gc.freeze()  # what exists now stays for good, and would only lengthen each collection
    log.info("ready", url=url)
    if sys.stderr.isatty():
        print(_welcome(service.settings, url), file=sys.stderr)


async def _stop_when_asked(service: Service) -> None:
    """The first SIGTERM or Ctrl-C drains. A second one does not wait."""
    loop, signals = asyncio.get_running_loop(), asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.release)
    loop.add_signal_handler(signal.SIGHUP, service.supervisor.reload)
    await signals.acquire()
    timeout_s = service.settings.shutdown_timeout
    log.info("draining", requests=len(service.admission.holders), timeout_s=timeout_s)
    waits = [asyncio.create_task(service.drain(timeout_s)), asyncio.create_task(signals.acquire())]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)


def _welcome(settings: Settings, url: str) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Why do boats float?"}], "max_tokens": 60})
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    curl = f"curl {url}/v1/chat/completions{key} -d '{body}'"
    return f"\nThe status page is at {url}/ and the API at {url}/v1. Try:\n\n  {curl}\n"
