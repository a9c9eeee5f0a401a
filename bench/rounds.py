"""Runs a scenario's trials in turn, round after round, so that a noisy minute falls on all of them."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterator

import aiohttp
import psutil

from .client import chat, stream
from .figures import BenchError, Outcome, Row
from .options import Options
from .prompts import Prompts
from .scenarios.base import LocalTrial, Scenario, Trial
from .servers import Launch, Server, running

_FAILURES = (BenchError, aiohttp.ClientError, OSError, psutil.Error)


async def run_scenario(scenario: Scenario, options: Options) -> Outcome:
    trials = scenario.trials(options)
    rows = [Row(trial.group, trial.variant) for trial in trials]
    served: list[tuple[Trial, Row]] = []
    for trial, row in zip(trials, rows, strict=True):
        if isinstance(trial, LocalTrial):
            row.rounds = [trial.measure() for _ in range(options.rounds)]
        else:
            served.append((trial, row))
    launches = list(dict.fromkeys(trial.launch for trial, _ in served))
    for together in [[launch] for launch in launches] if options.apart else [launches]:
        await _interleave(scenario.name, [pair for pair in served if pair[0].launch in together], options)
    return Outcome(scenario.name, scenario.about, scenario.headline, scenario.ratios, rows)


async def _interleave(name: str, trials: list[tuple[Trial, Row]], options: Options) -> None:
    async with contextlib.AsyncExitStack() as stack:
        servers: dict[Launch, tuple[Server, Prompts]] = {}
        for trial, row in trials:
            if trial.launch not in servers:
                _say(f"{name}: starting {row.label}")
                log = options.out / (re.sub(r"\W+", "-", f"{name} {row.label}").strip("-") + ".log")
                with _failing_alone(row):
                    server = await stack.enter_async_context(running(trial.launch, log, options.timeout_s))
                    prompts = Prompts(f"{options.seed} {name}")
                    await stream(server, chat(prompts.story_request(100), 8))  # pays for lazy loading
                    await server.settle()
                    servers[trial.launch] = server, prompts

        for number in range(options.rounds):
            # Every other round runs backwards, so that no server always follows the same one.
            for trial, row in reversed(trials) if number % 2 else trials:
                if row.error:
                    continue
                with _failing_alone(row):
                    async with asyncio.timeout(options.timeout_s):
                        row.rounds.append(await trial.measure(*servers[trial.launch]))
                    figures = ", ".join(f"{key} {value:.4g}" for key, value in row.rounds[-1].items())
                    _say(f"{name}: round {number + 1}, {row.label}: {figures}")
                    if len(servers) > 1:  # vLLM's threads spin for seconds, which would slow the next server
                        await servers[trial.launch][0].settle()


@contextlib.contextmanager
def _failing_alone(row: Row) -> Iterator[None]:
    """A server that fails loses its own row and no other."""
    try:
        yield
    except* _FAILURES as failures:
        first = failures.exceptions[0]
        row.error = "it took longer than --timeout-s" if isinstance(first, TimeoutError) else str(first)
        row.error = row.error or type(first).__name__
        _say(f"{row.label} failed: {row.error}")


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
