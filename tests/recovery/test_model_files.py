"""A server whose files change goes on with those that it loaded, or says that they changed."""

import os
import signal
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from support.model_files import copy_of, other_weights, overwrite_in_place, replace_by_renaming
from support.replies import disturbed, outcome_of
from support.server import Server, is_gone, wait_for
from support.streams import sampled

KEY, HUB_TOKEN = "sk-only-for-the-gateway", "hf_only_for_downloads"
QUESTION = {
    "messages": [{"role": "user", "content": "Why do boats float?"}],
    "temperature": 0,
    "max_tokens": 12,
    "ignore_eos": True,
    "return_token_ids": True,
}


def reply_of(server):
    answer = server.answer(QUESTION)
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["token_ids"]


def children_of(server):
    """Live ones, by role."""
    roles = {"guard": [], "engine": [], "standby": [], "launcher": []}
    for child in psutil.Process(server.process.pid).children(recursive=True):
        title = " ".join(child.cmdline())
        roles.get(title.removeprefix("selfright ").strip(), []).append(child.pid)
    return roles


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, pids)))


def assert_says_that_it_changed(server, name):
    def faults():
        return [fault for fault in server.logged("engine fault") if fault["kind"] != "killed"]

    fault = wait_for(faults, "a fault")[0]
    assert fault["kind"] == "start"
    assert "files changed" in fault["cause"]
    assert name in fault["cause"]
    assert not server.logged("request quarantined")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def forking(home):
    """It serves through a link, with a draft and a template file, and has been given secrets in every way."""
    (home / "current").symlink_to(copy_of("llama", home / "v1"))
    copy_of("llama-draft", home / "draft")
    (home / "template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    (home / "served-weights").hardlink_to(home / "v1/model.safetensors")
    (home / "tmp").mkdir()
    flags = [
        "--dtype",
        "float32",
        "--speculative-model",
        home / "draft",
        "--incident-dir",
        home / "incidents",
    ]
    flags += ["--chat-template", home / "template.jinja", "--api-key", KEY, "--hf-token", HUB_TOKEN]
    environment = dict.fromkeys(["SELFRIGHT_API_KEY", "VLLM_API_KEY", "KEY"], KEY)
    # Otherwise a child's title is written over the environment that /proc shows.
    environment |= {"HF_TOKEN": HUB_TOKEN, "SPT_NOENV": "1", "TMPDIR": str(home / "tmp")}
    with Server(home / "current", *flags, env=environment, is_cold=True, key=KEY) as server:
        server.first_reply = reply_of(server)
        yield server


def test_the_out_of_memory_killer_takes_guards_then_engines_and_the_gateway_last(forking):
    forking.standby_pids()
    children = children_of(forking)
    engines = children["engine"] + children["standby"]
    order = [children["guard"], engines, children["launcher"], [forking.process.pid]]
    scores = [[int(Path(f"/proc/{pid}/oom_score").read_text()) for pid in pids] for pids in order]
    for earlier, later in pairwise(scores):
        assert min(earlier) > max(later), scores


def memory_of(pid):
    """Its heap and stack, which hold its arguments, its environment and every frame that it has read."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, permissions, _, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if permissions.startswith("rw") and inode == "0" and end - start < 2**28:
                yield os.pread(memory.fileno(), end - start, start)


def test_no_child_holds_a_key(forking, home):
    children = children_of(forking)
    for pid in (children["guard"][0], *children["engine"], *children["launcher"]):
        public = Path(f"/proc/{pid}/environ").read_bytes() + Path(f"/proc/{pid}/cmdline").read_bytes()
        assert b"SPT_NOENV" in public
        assert KEY.encode() not in public
        assert HUB_TOKEN.encode() not in public
    assert any(KEY.encode() in part for part in memory_of(forking.process.pid))
    assert not any(KEY.encode() in part for part in memory_of(children["guard"][0]))

    forking.kill_engine()
    incident = wait_for(lambda: next((home / "incidents").glob("incident-*"), None))
    told = incident.read_bytes() + forking.get("/status").content + "".join(forking.lines).encode()
    assert KEY.encode() not in told
    assert HUB_TOKEN.encode() not in told


def test_a_new_launcher_loads_the_old_files_after_all_were_replaced(forking, home):
    for weights in (home / "v1/model.safetensors", home / "draft/model.safetensors"):
        replace_by_renaming(weights, other_weights(weights))
    (home / "v1/tokenizer.json").unlink()
    (home / "draft/config.json").write_text("{}")
    (home / "template.jinja").write_text("Another template, of another length.")
    (home / "current").unlink()
    (home / "current").symlink_to(copy_of("qwen2", home / "v2"))
    assert any(str(home) in path for path in forking.wait_for_log("model files changed")["files"])

    forking.standby_pids()
    children = children_of(forking)
    kill(*children["launcher"], *children["standby"], *children["engine"], *children["guard"])
    assert reply_of(forking) == forking.first_reply
    assert forking.get("/v1/models").json()["data"][0]["id"] == str(home / "current")
    assert not list((home / "tmp").glob("selfright-*"))


def test_weights_overwritten_in_place_are_not_served(forking, home):
    weights = home / "served-weights"
    overwrite_in_place(weights, other_weights(weights))
    assert reply_of(forking) == forking.first_reply
    os.truncate(weights, 0)
    forking.kill_engine()
    assert reply_of(forking) == forking.first_reply

    forking.standby_pids()
    children = children_of(forking)
    kill(*children["launcher"], *children["standby"], *children["engine"])
    assert_says_that_it_changed(forking, "current/model.safetensors")


def test_spawned_engines_resume_streams_and_load_the_old_files_until_those_are_overwritten(tmp_path):
    weights = copy_of("llama", tmp_path / "model") / "model.safetensors"
    (served := tmp_path / "served-weights").hardlink_to(weights)
    other = other_weights(weights)
    with Server(weights.parent, "--dtype", "float32", "--start-method", "spawn") as server:
        first_reply, expected = reply_of(server), outcome_of(server.answer(sampled(1)))
        replace_by_renaming(weights, other)
        (old_pid,) = server.engine_pids()
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: is_gone(old_pid))
        assert reply_of(server) == first_reply
        assert not server.logged("engine fault")
        assert disturbed(server, [sampled(1)], server.kill_engine) == [expected]

        # After the check that comes before a start, and before the new engine reads the weights.
        server.kill_engine()
        wait_for(lambda: children_of(server)["engine"])
        overwrite_in_place(served, other)
        assert_says_that_it_changed(server, "model/model.safetensors")
