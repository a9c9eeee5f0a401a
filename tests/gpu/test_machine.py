"""The machine has what the kit does not carry. What it has goes into the report."""

import platform
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("cuda")
def test_the_libraries_are_of_supported_versions(record_property):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"])
    record_property("Python", platform.python_version())
    for each in wanted:
        if each.name in ("numpy", "torch", "transformers", "triton"):
            assert each.specifier.contains(version(each.name), prereleases=True), f"Selfright needs {each}"
            record_property(each.name, version(each.name))


@pytest.mark.usefixtures("real_card")
def test_the_card_computes(cuda, record_property):
    assert torch.ones(4, device=cuda).sum().item() == 4
    properties = torch.cuda.get_device_properties(cuda)
    size = f"{properties.total_memory / 2**30:.0f} GiB"
    record_property("Card", f"{properties.name}, sm_{properties.major}{properties.minor}, {size}")
    driver = subprocess.getoutput("nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader")
    record_property("Driver", f"{driver}, with torch for CUDA {torch.version.cuda}")
