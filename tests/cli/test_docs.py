"""The manual's lists of flags are the code's, and its examples are read without complaint."""

import re
import shlex
from pathlib import Path

import pytest

from selfright.cli.main import parser_for
from selfright.cli.settings.flags import FIELDS, choices_of, flag_of
from selfright.cli.settings.sources import read_settings
from selfright.cli.settings.vllm_flags import (
    SERVER_FLAGS,
    VLLM_SWITCHES,
    VLLM_VALUES,
    notice_for,
    our_settings_for,
)
from selfright.contract.errors import StartupError

DOCS = Path(__file__).parents[2] / "docs"
CONFIGURATION = (DOCS / "configuration.md").read_text()
FROM_VLLM = (DOCS / "from-vllm.md").read_text()


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


def test_every_flag_is_listed_with_its_default_and_its_choices():
    rows = {
        flag: rest
        for flag, *rest in re.findall(
            r"^\| `(--[\w-]+)`.*? \| (.*?) \| (.*) \|$", CONFIGURATION, re.MULTILINE
        )
    }
    assert rows.keys() == {*map(flag_of, FIELDS), "--speculative-config"}
    for field in FIELDS.values():
        default, meaning = rows[flag_of(field.name)]
        if field.kind is bool:
            assert default == ("on" if field.default else "off"), field.name
        elif field.default not in (None, (), {}):
            assert default == f"`{field.default}`", field.name
        elif derived := re.search(r"Default: (.*)\.$", field.description):
            assert default == derived[1], field.name
        assert all(f"`{choice}`" in meaning for choice in choices_of(field)), field.name


def test_vllm_flags_are_listed_by_what_happens_to_them():
    def listed(heading):
        section = FROM_VLLM.split(f"### {heading}\n")[1].split("\n#")[0]
        return flags_in(section) - set(map(flag_of, FIELDS))

    renamed, ignored, refused = set(), set(), set()
    for name in (*VLLM_SWITCHES, *VLLM_VALUES):
        is_converted = name == "num_gpu_blocks_override"
        if is_converted or any(our_settings_for(name, value) for value in (True, False, "error", "embed")):
            renamed.add(flag_of(name))
            continue
        try:
            notice_for(name, "anything")
            ignored.add(flag_of(name))
        except StartupError:
            refused.add(flag_of(name))
    assert (listed("Renamed"), listed("Ignored"), listed("Refused")) == (renamed, ignored, refused)


def test_the_flags_that_never_go_to_vllm_are_marked():
    ours = SERVER_FLAGS & {*VLLM_SWITCHES, *VLLM_VALUES}
    assert set(re.findall(r"`(--[\w-]+)`†", FROM_VLLM)) == set(map(flag_of, ours))


@pytest.mark.parametrize("page", ["configuration", "from-vllm", "monitoring"])
def test_the_flags_that_a_page_names_exist(page):
    known = flags_in(parser_for("serve").format_help()) | set(map(flag_of, (*VLLM_SWITCHES, *VLLM_VALUES)))
    assert flags_in((DOCS / f"{page}.md").read_text()) <= known


def test_the_examples_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.yaml").write_text(re.search(r"```yaml\n(.*?)```", CONFIGURATION, re.DOTALL)[1])
    lines = re.findall(
        r"^selfright serve (.*)", (CONFIGURATION + FROM_VLLM).replace("\\\n", ""), re.MULTILINE
    )
    models = [read_settings(vars(parser_for("serve").read(shlex.split(line))), {})[0].model for line in lines]
    assert models == ["Qwen/Qwen2.5-VL-7B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct-AWQ"]
