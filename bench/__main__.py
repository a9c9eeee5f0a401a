import asyncio
import contextlib
import resource
import signal
import sys

from .figures import Outcome
from .options import Options, parse
from .report import write_report
from .rounds import run_scenario
from .scenarios import SCENARIOS


async def run(options: Options) -> bool:
    """Whether something was measured and nothing failed."""
    # The servers have process groups of their own, so they end only if we get to stop them.
    task = asyncio.current_task()
    assert task
    for ending in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(ending, task.cancel)

    outcomes: list[Outcome] = []
    for name in options.scenarios:
        outcomes.append(await run_scenario(SCENARIOS[name], options))
        report = write_report(outcomes, options)  # each time, so that an interrupted run keeps its results
    print(report)
    rows = [row for outcome in outcomes for row in outcome.rows]
    return bool(rows) and not any(row.error for row in rows)


def main() -> int:
    options = parse({name: scenario.about for name, scenario in SCENARIOS.items()})
    options.out.mkdir(parents=True, exist_ok=True)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # a low hard limit fails only the scenario with many streams
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    try:
        return 0 if asyncio.run(run(options)) else 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130


if __name__ == "__main__":
    sys.exit(main())
