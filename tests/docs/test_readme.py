"""The README's examples run against the default model, and the manual's links and paths lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.pictures import image_part, red_circle
from support.replies import chat, text_part
from support.server import SMOL_VLM, Server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADDRESS = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def server():
    # Most servers in the tests have one thread. A user's has several, also after a fork.
    with Server("--enable-fault-injection", env={"OMP_NUM_THREADS": "2"}, is_cold=True) as default:
        yield default


def run_example(server, telltale):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    ((language, code),) = [block for block in blocks if telltale in block[1]]
    program = sys.executable if language == "python" else "sh"
    command = [program, "-c", code.replace(ADDRESS, server.url)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_curl_line(server):
    assert '"object":"chat.completion"' in run_example(server, "curl ")


def test_the_python_example(server):
    finished = server.status["totals"]["finished"]
    assert run_example(server, "import OpenAI").strip()
    assert server.status["totals"]["finished"] == finished + 1


def test_the_crash_demonstration(server):
    assert "Same text: True" in run_example(server, "/admin/faults")
    assert server.status["totals"]["resumed"] == 1


def test_the_default_model_sees_that_a_circle_is_red(server):
    question = chat([image_part(red_circle(), "low"), text_part("What colour is the circle?")])
    reply = server.client.chat.completions.create(model=SMOL_VLM, **question, temperature=0)
    assert "red" in reply.choices[0].message.content.lower()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    folders = "bench|chaos|cli|contract|deploy|engine|gateway|guards|supervisor|tests"
    paths = [ROOT / path for path in re.findall(rf"`((?:{folders})/[\w./-]*)`", text)]
    assert [each for each in links + paths if not each.exists()] == []
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()
