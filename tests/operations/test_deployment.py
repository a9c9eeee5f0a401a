"""The deployment files agree with the server and with each other."""

import configparser
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import requests
import yaml

from selfright.cli.main import parser_for
from selfright.cli.settings.sources import read_settings

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"(SELFRIGHT_\w+)=(\S+)", DOCKERFILE))
DEPLOYMENT = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]
POD = DEPLOYMENT["template"]["spec"]
[CONTAINER] = POD["containers"]
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
TIME_TO_END_S = 20  # after the drain, for last words to callers and for the engines to go


def settings_of(arguments, variables):
    """Variables whose values come from elsewhere are given one that any setting takes."""
    environment = {name: value or "1" for name, value in variables.items()}
    settings, notices = read_settings(vars(parser_for("serve").read(arguments)), environment)
    assert notices == []
    return settings


def test_the_image_is_built_from_every_package_and_does_not_run_as_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    kept = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert kept == {
        *project["tool"]["setuptools"]["package-dir"].values(),
        "pyproject.toml",
        "README.md",
        "LICENSE",
    }
    assert (
        int(re.search(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[1]) == POD["securityContext"]["runAsUser"] > 0
    )
    assert (
        re.search(r"ARG TORCH=(\S+)", DOCKERFILE)[1]
        == re.search(r"TORCH \?= (\S+)", (ROOT / "Makefile").read_text())[1]
    )


def test_the_vllm_image_selects_vllm_and_the_version_that_the_tests_run():
    text = (DEPLOY / "Dockerfile.vllm").read_text()
    settings = settings_of([], dict(re.findall(r"(SELFRIGHT_\w+)=(\S+)", text)))
    assert (settings.engine, settings.host) == ("vllm", "0.0.0.0")
    tested = re.search(r"^version=(\S+)", (ROOT / "tests/vllm/install.sh").read_text(), re.MULTILINE)[1]
    assert f"vllm-openai:v{tested}\n" in text


def test_the_health_checks_pass_without_a_key(server):
    paths = {
        name: CONTAINER[f"{name}Probe"]["httpGet"]["path"] for name in ("startup", "liveness", "readiness")
    }
    assert paths == {"startup": "/health/ready", "liveness": "/health/live", "readiness": "/health/ready"}
    server.engine_pids()
    assert [requests.get(server.url + path, timeout=60).status_code for path in paths.values()] == [200] * 3
    script = re.search(r'HEALTHCHECK.*\n\s*"(.*)"\]', DOCKERFILE)[1]
    environment = os.environ | {"SELFRIGHT_PORT": server.url.rpartition(":")[2]}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_kubernetes_waits_for_the_drain():
    settings = settings_of(
        CONTAINER["args"], IMAGE_VARIABLES | {each["name"]: None for each in CONTAINER["env"]}
    )
    pre_stop_s = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert POD["terminationGracePeriodSeconds"] >= pre_stop_s + settings.shutdown_timeout + TIME_TO_END_S
    assert (settings.host, settings.port) == ("0.0.0.0", CONTAINER["ports"][0]["containerPort"])
    assert settings.api_key


def test_kubernetes_starts_the_new_pod_before_it_stops_the_old():
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    assert DEPLOYMENT["strategy"] == rolling
    assert not [volume for volume in POD["volumes"] if "persistentVolumeClaim" in volume]
    assert settings_of(CONTAINER["args"], IMAGE_VARIABLES).hand_over_port


def test_compose_waits_for_the_drain_and_joins_its_services():
    service, cuda = SERVICES["selfright"], yaml.safe_load((DEPLOY / "compose.cuda.yaml").read_text())
    settings = settings_of(
        [], IMAGE_VARIABLES | service["environment"] | cuda["services"]["selfright"]["environment"]
    )
    assert int(service["stop_grace_period"].removesuffix("s")) >= settings.shutdown_timeout + TIME_TO_END_S
    [job] = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"selfright:{settings.port}"]}]
    for each in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in each["ports"])
        assert all(
            (DEPLOY / mount.split(":")[0]).exists() for mount in each["volumes"] if mount.startswith(".")
        )


def test_systemd_signals_only_the_gateway_and_waits_for_the_drain():
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / "selfright.service")
    service = unit["Service"]
    _, command, *arguments = service["ExecStart"].split()
    settings = settings_of(arguments, dict(pair.split("=") for pair in service["Environment"].split()))
    assert int(service["TimeoutStopSec"]) >= settings.shutdown_timeout + TIME_TO_END_S
    assert (command, service["KillMode"], service["OOMPolicy"]) == ("serve", "mixed", "continue")


@pytest.mark.parametrize("goal", ["serve", "test"])
def test_make_says_when_python_is_too_old(goal, tmp_path):
    old = tmp_path / "python"
    old.write_text(
        f"#!{sys.executable}\nimport sys\nsys.version_info = (3, 10, 0)\n"
        "print('Python 3.10.0') if sys.argv[1] == '-V' else exec(sys.argv[2])\n"
    )
    old.chmod(0o755)
    command = ["make", goal, f"PYTHON={old}", f"VENV={tmp_path / 'venv'}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(r"needs Python 3\.11 or newer, and .* is Python 3\.10\.0", result.stderr)
