"""The alerts and the dashboard, against made-up series and against a real Prometheus."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from support.commands import PATIENCE_S
from support.replies import chat
from support.server import wait_for

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "dashboard.json").read_text())

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool on PATH (Debian: prometheus)",
)


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, route, **parameters):
        return requests.get(f"http://{self._address}{route}", parameters, timeout=PATIENCE_S)

    def data(self, route, **parameters):
        response = self.get(f"/api/v1/{route}", **parameters)
        assert response.status_code == 200, (parameters, response.text)
        return response.json()["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.data("query", query=query)["result"]]

    @property
    def alerts(self):
        return {alert["labels"]["alertname"]: alert["state"] for alert in self.data("alerts")["alerts"]}


@pytest.fixture
def prometheus(server, tmp_path):
    """With the shipped configuration, but for its target and its pace."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(FOLDER / "alerts.yml", tmp_path)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=file) as process,
    ):

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r'Listening on".* address=(\S+)', log.read_text())

        try:
            prometheus = Prometheus(wait_for(address, "Prometheus to listen")[1])
            wait_for(lambda: prometheus.get("/-/ready").ok and prometheus.values("up") == [1], "a scrape")
            yield prometheus
        finally:
            process.kill()


@needs_prometheus
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_passes(command):
    result = subprocess.run(["promtool", *command.split()], cwd=FOLDER, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_has_a_case_and_a_runbook_entry():
    cases = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check["exp_alerts"]}
    entries = re.findall(r"^### (Selfright\w+)$", (ROOT / "docs" / "monitoring.md").read_text(), re.MULTILINE)
    assert {rule["alert"] for rule in RULES} == fired == set(entries)
    for rule in RULES:
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{rule['alert'].lower()}"


def test_each_histogram_is_on_the_dashboard(server):
    histograms = re.findall(r"^# TYPE (\S+) histogram$", server.get("/metrics").text, re.MULTILINE)
    assert len(histograms) > 10
    assert [name for name in histograms if name not in json.dumps(DASHBOARD)] == []


@needs_prometheus
def test_prometheus_follows_a_server_through_faults(server, prometheus, no_restarts):
    server.answer(chat("Hello", max_tokens=8, ignore_eos=True))
    server.inject("illegal_address", seed=13)
    assert server.refusal(chat("Poison", seed=13), 422)["code"] == "request_quarantined"
    server.disarm()
    with no_restarts():
        server.process.send_signal(signal.SIGHUP)  # retires the engine, and empties the quarantine
        wait_for(lambda: "SelfrightEngineDown" in prometheus.alerts, "the engine to be missed")
    expected = {"SelfrightRequestQuarantined": "firing"}
    wait_for(lambda: prometheus.alerts == expected, "only the quarantine's alert to be left")

    loaded = prometheus.data("rules")["groups"][0]["rules"]
    assert {rule["name"]: rule["health"] for rule in loaded} == {rule["alert"]: "ok" for rule in RULES}
    for rule in RULES:
        # Each side of each condition has data, or the alert could never fire.
        for side in re.split(r" (?:and|or) ", rule["expr"]):
            assert prometheus.values(re.sub(r" (==|>) [\d.]+$", "", side)), side

    shown = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            query = re.sub(r"\$__\w+", "5m", target["expr"]).replace("$instance", ".*")
            values = shown[panel["title"], target["legendFormat"]] = prometheus.values(query)
            assert values, query
    assert shown["Engines ready", "Engines ready"] == [1]
    assert shown["Quarantined", "Quarantined"][0] >= 1
    assert shown["Restarts", "Restarts"][0] >= 2
    assert shown["Mean recovery", "Mean recovery"][0] > 0
    assert shown["First token", "median"][0] > 0
    metric, label = re.findall(r"\w+", DASHBOARD["templating"]["list"][1]["query"])[1:]
    assert prometheus.data(f"label/{label}/values", **{"match[]": metric}) == [
        server.url.removeprefix("http://")
    ]
