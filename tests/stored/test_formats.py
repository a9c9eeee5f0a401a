"""What users have stored still opens. The files beside this one were written by the version in their name."""

from pathlib import Path

import msgspec
import pytest

from selfright.chaos.history import History
from selfright.contract.errors import StartupError
from selfright.supervisor import incident_files
from support import commands

INCIDENT = Path(__file__).with_name("incident-v1.msgpack")


def holds(now, stored):
    """Whether all that was stored is still there. Later versions may add to it."""
    if isinstance(stored, dict):
        return all(name in now and holds(now[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def test_an_incident_file_of_version_1_opens_whole():
    incident = incident_files.read(INCIDENT)
    assert holds(
        msgspec.msgpack.decode(msgspec.msgpack.encode(incident)),
        msgspec.msgpack.decode(INCIDENT.read_bytes()),
    )
    ((_, request),) = incident.requests
    assert request.jobs[0].grammar
    assert request.units[request.jobs[0].image_spans[0].key].pixels


@pytest.mark.parametrize("version", [1, 2])
def test_a_history_opens_whole_and_is_judged_again(version):
    file = Path(__file__).with_name(f"history-v{version}.json")
    assert holds(
        msgspec.json.decode(msgspec.json.encode(History.load(file))),
        msgspec.json.decode(file.read_bytes()),
    )
    result = commands.run("chaos", "--history", file)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("read", "codec"), [(incident_files.read, msgspec.msgpack), (History.load, msgspec.json)]
)
def test_a_newer_a_damaged_and_a_missing_file_each_get_the_way_out(tmp_path, read, codec):
    file = tmp_path / "file"
    with pytest.raises(StartupError, match="cannot be read"):
        read(file)
    file.write_bytes(codec.encode({"version": 99}))
    with pytest.raises(StartupError, match="version 99; upgrade"):
        read(file)
    file.write_bytes(file.read_bytes()[:5])
    with pytest.raises(StartupError, match="cannot be read"):
        read(file)


def test_an_incident_file_cannot_turn_on_remote_code(tmp_path):
    incident = incident_files.read(INCIDENT)
    incident.settings["trust_remote_code"] = True
    assert (
        "trust_remote_code" not in incident_files.read(incident_files.write(tmp_path, 1, incident)).settings
    )


def test_the_oldest_incident_files_make_room(tmp_path):
    incident, limit = incident_files.read(INCIDENT), int(3.5 * INCIDENT.stat().st_size)
    written = [incident_files.write(tmp_path, number, incident, limit) for number in range(6)]
    assert sorted(tmp_path.iterdir()) == written[-3:]
