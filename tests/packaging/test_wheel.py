"""The other tests import from the source tree, so only this one sees what `pip install .` would lack."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
NOT_SHIPPED = {"bench", "gpu_kit", "tests"}


def test_the_wheel_holds_every_file_of_every_package(tmp_path):
    packages = {init.parent.name for init in ROOT.glob("*/__init__.py")} - NOT_SHIPPED
    for package in packages:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    sources = {f"selfright/{path.relative_to(tmp_path)}" for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)

    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("selfright/")} == sources
    assert "selfright/gateway/status/static/index.html" in sources
