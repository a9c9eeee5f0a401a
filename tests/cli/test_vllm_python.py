"""How `--engine vllm` finds vLLM's environment, and what it says if there is none that it can use."""

import re
import sys
import venv

import pytest

from selfright.cli.launcher.vllm_python import find_vllm_python
from selfright.contract.errors import StartupError
from selfright.contract.settings import Settings


def environment_with(folder, version):
    """Its Python. Of vLLM it has only the file that gives the version."""
    venv.create(folder, symlinks=True)
    if version:
        package = folder / f"lib/python3.{sys.version_info.minor}/site-packages/vllm"
        package.mkdir()
        (package / "__init__.py").touch()
        (package / "_version.py").write_text(f"__version__ = {version!r}")
    return str(folder / "bin/python")


@pytest.mark.parametrize("first_line", ["#!{python}", "#!/bin/sh"])
def test_the_python_of_vllm_on_the_path_is_found(tmp_path, monkeypatch, first_line):
    python = environment_with(tmp_path, "0.32.1+cu130")
    (tmp_path / "bin/vllm").write_text(first_line.format(python=python) + "\n")
    (tmp_path / "bin/vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert find_vllm_python(Settings()) == python


@pytest.mark.parametrize(("version", "words"), [(None, "has no vLLM"), ("0.320.0", "has vLLM 0.320.0, and")])
def test_a_missing_or_untested_version_is_refused_with_the_way_out(tmp_path, version, words):
    with pytest.raises(StartupError, match=re.escape(words) + ".*pip install"):
        find_vllm_python(Settings(engine_python=environment_with(tmp_path, version)))


@pytest.mark.parametrize(("python", "words"), [(None, "no `vllm` on the path"), ("nothing", "is no program")])
def test_without_any_python_the_flag_is_named(tmp_path, monkeypatch, python, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match=words) as raised:
        find_vllm_python(Settings(engine_python=python))
    assert "--engine-python" in str(raised.value)
