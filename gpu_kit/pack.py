"""`make gpu-kit`: packs the project, its GPU tests and the wheels that they need into one folder."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
MAX_BYTES = 60 * 2**20
# The first three are too large to carry, so the machine must have them. A GPU needs none of the others.
LEFT_OUT = ("torch", "triton", "numpy", "numba", "llvmlite", "hf-xet")
TEST_TOOLS = ("openai", "pytest", "pytest-timeout", "requests")  # their versions come from the dev extra

_COPIED = ("gpu_kit", "tests/conftest.py", "tests/gpu", "tests/support", "pyproject.toml")
_NEWEST_GLIBC = 35  # Ubuntu 22.04's
_ENTRY_POINT = "from gpu_kit.run import main\n\nraise SystemExit(main())\n"


def name_of(requirement_or_wheel: str) -> str:
    separator = "-" if requirement_or_wheel.endswith(".whl") else r"[^\w.-]"
    return re.sub(r"[_.]", "-", re.split(separator, requirement_or_wheel)[0]).lower()


def requirements(project: dict[str, Any]) -> list[str]:
    tools = [each for each in project["optional-dependencies"]["dev"] if name_of(each) in TEST_TOOLS]
    return [each for each in project["dependencies"] + tools if name_of(each) not in LEFT_OUT]


def check_size(folder: Path, max_bytes: int = MAX_BYTES) -> int:
    sizes = {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    if (total := sum(sizes.values())) > max_bytes:
        largest = ", ".join(path.name for path in sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise SystemExit(
            f"The kit takes {total / 2**20:.1f} MiB, over its limit of {max_bytes / 2**20:.0f} MiB. Its "
            f"largest files are {largest}. Add a package that a GPU does not need to LEFT_OUT."
        )
    return total


def pack(kit: Path, python: str, machine: str) -> None:
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(5, _NEWEST_GLIBC + 1)]
    _pip(
        "download",
        f"--dest={kit / 'wheels'}",
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={each}" for each in [*platforms, f"manylinux2014_{machine}"]),
        *requirements(pyproject["project"]),
    )
    for wheel in (kit / "wheels").iterdir():
        if name_of(wheel.name) in LEFT_OUT:
            wheel.unlink()
    # From a copy, since setuptools would also pack whatever an earlier build left in build/.
    with tempfile.TemporaryDirectory() as source:
        packages = pyproject["tool"]["setuptools"]["package-dir"].values()
        _copy([*packages, "pyproject.toml", "README.md", "LICENSE"], Path(source))
        _pip("wheel", "--no-deps", f"--wheel-dir={kit / 'wheels'}", source)
    _copy(list(_COPIED), kit)
    (kit / "__main__.py").write_text(_ENTRY_POINT)
    (kit / "manifest.json").write_text(
        json.dumps({"python": python, "machine": machine, "source": _commit()})
    )


def _pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
        raise SystemExit(f"The kit was not made, because `pip {arguments[0]}` failed.")


def _copy(names: list[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)


def _commit() -> str:
    return (
        subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty 2>/dev/null") or "not a git checkout"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python (default: 3.12)")
    parser.add_argument("--machine", default="x86_64", help="its `uname -m` (default: x86_64)")
    options = parser.parse_args()
    kit = ROOT / "dist" / "gpu-kit"
    with tempfile.TemporaryDirectory() as scratch:
        pack(new := Path(scratch, "kit"), options.python, options.machine)
        num_bytes = check_size(new)
        shutil.rmtree(kit, ignore_errors=True)
        kit.parent.mkdir(exist_ok=True)
        shutil.move(new, kit)
    print(f"{kit} takes {num_bytes / 2**20:.1f} MiB. Copy it to the GPU machine, and run: python3 {kit.name}")


if __name__ == "__main__":
    main()
