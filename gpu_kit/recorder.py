"""A pytest plugin that writes each event as it happens, so that a part which is killed keeps its results."""

import json
import os
from typing import Any

RECORD_VARIABLE = "GPU_KIT_RECORD"  # names the file


def pytest_collection_finish(session: Any) -> None:
    for item in session.items:
        _write(name=item.name, status="not run", detail="The part ended before this check began.")


def pytest_runtest_setup(item: Any) -> None:
    _write(name=item.name, status="failed", detail="The part ended during this check.")


def pytest_runtest_logreport(report: Any) -> None:
    name = report.nodeid.partition("::")[2]
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        _write(name=name, status="failed", detail=crash.message if crash else report.longreprtext)
    elif report.skipped:
        _write(name=name, status="skipped", detail=report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        _write(name=name, status="passed", figures=dict(report.user_properties))


def _write(**event: object) -> None:
    with open(os.environ[RECORD_VARIABLE], "a", encoding="utf-8") as file:
        print(json.dumps(event), file=file)
