"""The kit's own logic: what it packs, and that its report tells the truth about real pytest runs."""

import ast
import json
import os
import sys
import threading
import time
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from support.server import is_gone, wait_for

# The kit is not installed, and leaving the repository's root on sys.path would expose every folder.
with pytest.MonkeyPatch.context() as patches:
    patches.syspath_prepend(Path(__file__).parents[2])
    from gpu_kit import pack
    from gpu_kit.parts import PARTS, Part, Result, Runner
    from gpu_kit.report import Report
    from gpu_kit.run import run_all

PROJECT = tomllib.loads((pack.ROOT / "pyproject.toml").read_text())["project"]
PASSES = "def test_passes(record_property): record_property('Step', '5 ms')\n"
SKIPS = "def test_skips(): pytest.skip('needs two cards')\n"


def run(folder, source, limit_s=200, stop=None):
    (folder / "test_it.py").write_text(f"import os, pytest, subprocess, time\n{source}")
    env = os.environ | {"PYTHONPATH": str(pack.ROOT)}
    runner = Runner(Path(sys.executable), folder, folder, env, stop or threading.Event())
    return runner.run_part(Part("it", "test_it.py", limit_s), time.monotonic() + 200)


def statuses(result):
    return [check.status for check in result.checks]


@pytest.mark.parametrize(
    ("source", "status", "checks", "verdict"),
    [
        (PASSES, "passed", ["passed"], "pass"),
        (PASSES + SKIPS, "partly run", ["passed", "skipped"], "pass"),
        (SKIPS, "not run", ["skipped"], "incomplete"),
        ("def test_fails(): assert 1 == 2\n" + PASSES, "failed", ["failed", "passed"], "fail"),
        ("def test_leaves(): os._exit(0)\n" + PASSES, "failed", ["failed", "not run"], "fail"),
        ("import a_missing_wheel\n" + PASSES, "failed", [], "fail"),
    ],
    ids=["passes", "skips some", "skips all", "fails", "dies", "cannot import"],
)
def test_only_what_ran_and_passed_is_reported_as_passed(tmp_path, source, status, checks, verdict):
    result = run(tmp_path, source)
    assert (result.status, statuses(result)) == (status, checks)
    Report("abc", False, {"it": result}).save(tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == verdict
    text = (tmp_path / "report.md").read_text()
    assert ("Step: 5 ms" in text, "needs two cards" in text) == ("passed" in checks, "skipped" in checks)


def test_a_part_that_hangs_is_ended_with_its_children_and_keeps_its_earlier_results(tmp_path, monkeypatch):
    pid_file, stop = tmp_path / "pid", threading.Event()

    def stop_once_it_hangs():
        wait_for(lambda: pid_file.exists() and pid_file.read_text())
        stop.set()

    threading.Thread(target=stop_once_it_hangs).start()
    monkeypatch.setattr("gpu_kit.parts._GRACE_S", 0.2)
    hangs = (
        "def test_hangs():\n"
        "    subprocess.run(['sh', '-c', 'trap \"\" TERM; echo $$ > pid; exec sleep 999'])\n"
    )
    result = run(tmp_path, PASSES + hangs + SKIPS, stop=stop)
    assert (result.status, statuses(result)) == ("timed out", ["passed", "failed", "not run"])
    wait_for(lambda: is_gone(int(pid_file.read_text())))


def test_a_part_keeps_to_its_time(tmp_path):
    assert run(tmp_path, "time.sleep(999)", limit_s=0.1).status == "timed out"
    assert run(tmp_path, PASSES, limit_s=0).status == "not run"


def test_failures_stop_no_other_part_and_the_timed_part_keeps_its_time():
    deadlines = {}

    def fail(part, deadline):
        deadlines[part.name] = deadline
        return Result(part.name, "failed")

    names = [result.name for result in run_all(list(PARTS), fail, 600, 4)]
    assert (sorted(names), names[-1]) == (sorted(part.name for part in PARTS), "speed")
    assert (deadlines.pop("speed"), set(deadlines.values())) == (600, {600 - PARTS[-1].limit_s})


def test_a_rehearsal_says_so():
    assert "says nothing about any GPU" in Report("abc", True, {}).markdown()
    assert "ehearsal" not in Report("abc", False, {}).markdown()


def test_every_gpu_test_is_in_a_part():
    selected = {part.tests for part in PARTS}
    for file in (pack.ROOT / "tests/gpu").glob("test_*.py"):
        path = file.relative_to(pack.ROOT).as_posix()
        names = [getattr(node, "name", "") for node in ast.parse(file.read_text()).body]
        assert (
            path in selected or {f"{path}::{each}" for each in names if each.startswith("test_")} <= selected
        )


def imported_by(file, seen):
    """The top-level modules that a file imports, itself or through `support`."""
    for node in ast.walk(ast.parse(file.read_text())):
        modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            modules = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
        for module in modules:
            yield module.partition(".")[0]
            path = pack.ROOT / "tests" / f"{module.replace('.', '/')}.py"
            if path.exists() and path not in seen:
                seen.add(path)
                yield from imported_by(path, seen)


def test_the_kit_has_all_that_the_gpu_tests_import():
    seen, distributions = set(), packages_distributions()
    files = [*(pack.ROOT / "tests/gpu").glob("*.py"), pack.ROOT / "tests/support/preloaded.py"]
    modules = {module for file in files for module in imported_by(file, seen)}
    needed = {pack.name_of(each) for module in modules for each in distributions.get(module, ())}
    carried = {pack.name_of(each) for each in pack.requirements(PROJECT)}
    assert {"openai", "transformers"} <= needed
    # pytest brings `packaging`.
    assert needed - carried <= {"selfright", "packaging", "numpy", "torch", "triton"}


def test_the_wheels_follow_the_projects_dependencies():
    project = PROJECT | {"dependencies": ["torch>=2.11", "New_Thing[fast]>=1", "numba<1"]}
    assert pack.requirements(project)[0] == "New_Thing[fast]>=1"
    assert {pack.name_of(each) for each in pack.requirements(project)} == {"new-thing", *pack.TEST_TOOLS}
    assert pack.name_of("hf_xet-1.8.2-cp38-abi3-manylinux2014_x86_64.whl") in pack.LEFT_OUT


def test_a_kit_that_is_too_large_names_its_largest_files(tmp_path):
    (tmp_path / "large.whl").write_bytes(bytes(11))
    assert pack.check_size(tmp_path, 11) == 11
    with pytest.raises(SystemExit, match=r"large\.whl"):
        pack.check_size(tmp_path, 10)
