"""A new engine takes over the last one's KV cache, and computes again whatever it cannot trust."""

import contextlib
import os
import resource
import signal
import stat
from pathlib import Path

import psutil
import pytest

from support.checkpoints import checkpoint
from support.pictures import image_part, picture
from support.replies import chat, outcome_of, outcome_of_events, text_part
from support.server import Server, is_gone, wait_for
from support.streams import sampled

pytestmark = pytest.mark.native

PAGE = 32
PREFACE = "The lifeboat left the harbour at dawn, with seven hands aboard. " * 30
COUNTERS = ("recomputed_tokens", "adopted_pages", "damaged_pages")


def story(title, **fields):
    content = [image_part(picture(80, 60)), text_part(f"{title}. {PREFACE}")]
    return sampled(1, **fields) | chat(content)


@contextlib.contextmanager
def counting(server):
    counts = {name: -server.metric(f"selfright_{name}_total") for name in COUNTERS}
    yield counts
    counts.update({name: counts[name] + server.metric(f"selfright_{name}_total") for name in COUNTERS})


def undisturbed(server, body):
    """It has its own salt, so that it leaves no pages to use."""
    return outcome_of(server.answer(body | {"cache_salt": "undisturbed"}))


def counts_across(server, body, disturb, expected=None):
    expected, restarts = expected or undisturbed(server, body), server.restarts
    assert expected.prompt_tokens > 10 * PAGE
    with counting(server) as counts:
        stream = server.stream(body)
        events = [next(stream) for _ in range(12)]
        disturb()
        assert outcome_of_events([*events, *stream]) == expected
    assert server.restarts == restarts + 1
    return counts


def cached_tokens(server, question):
    return server.answer(chat(PREFACE + question, max_tokens=1))["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def kill_launcher_and_engine(server):
    (pid,) = server.engine_pids()
    os.kill(server.status["launcher_pid"], signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)


DISTURBANCES = {
    "kill": Server.kill_engine,
    "CUDA error": lambda server: server.inject("illegal_address"),
    "SIGHUP": lambda server: server.process.send_signal(signal.SIGHUP),
    "launcher": kill_launcher_and_engine,
}


@pytest.mark.parametrize("name", DISTURBANCES)
def test_a_replay_computes_less_than_a_page(server, name):
    counts = counts_across(server, story(name), lambda: DISTURBANCES[name](server))
    assert counts["recomputed_tokens"] < PAGE
    assert counts["adopted_pages"] > 10
    assert counts["damaged_pages"] == 0


def test_a_damaged_page_is_counted_and_computed_again(server):
    counts = counts_across(server, story("Scribbled"), lambda: server.inject("scribble"))
    assert counts["damaged_pages"] == 1
    assert counts["recomputed_tokens"] > 4 * PAGE
    assert server.status["incidents"][-1]["kind"] == "segfault"


def test_the_prefix_cache_survives_a_crash_but_not_a_failed_canary(server):
    cached_tokens(server, "Who?")
    server.kill_engine()
    assert cached_tokens(server, "When?") > 10 * PAGE

    server.inject("canary")
    server.inject("nan", seed=77)  # the canary runs before this request is blamed
    server.refusal(sampled(77), 422)
    assert cached_tokens(server, "Why?") == 0


def test_a_suspect_is_tried_on_clean_pages(server):
    cached_tokens(server, "Who?")
    server.inject("scribble", seed=78)
    server.refusal(sampled(78) | chat(PREFACE), 422)
    assert cached_tokens(server, "How?") == 0


def kept_files(pid):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [link for link in links if link.is_file() and "kept pages" in os.readlink(link)]


def test_a_copy_serves_ranks_a_draft_and_cross_attention_and_ends_with_the_gateway():
    model, size = checkpoint("mllama"), 2**21
    flags = "--dtype float32 --tensor-parallel-size 2 --no-enable-prefix-caching --enable-fault-injection"
    with Server(
        model, *flags.split(), "--speculative-model", model, "--kept-pages-memory-bytes", size
    ) as server:
        body = story("Ranks", max_tokens=120, allowed_token_ids=[300, 301, 302])
        expected = undisturbed(server, body)
        counts = counts_across(server, body, lambda: server.kill_engine(rank=1), expected)
        assert counts["recomputed_tokens"] < 3 * PAGE  # the newest page may not have been copied yet
        assert counts["damaged_pages"] == 0
        assert counts_across(server, body, lambda: server.inject("scribble"), expected)["damaged_pages"] == 1
        assert cached_tokens(server, "Who?") == cached_tokens(server, "Who?") == 0

        gateway = psutil.Process(server.process.pid)
        files, children = [file.stat() for file in kept_files(gateway.pid)], gateway.children(recursive=True)
        assert [(stat.S_IMODE(each.st_mode), each.st_nlink) for each in files] == [(0o600, 0)] * 2
        assert all(0 < each.st_blocks * 512 < 1.05 * size for each in files)
        # The files have no name, so they are gone once no process has them.
        server.process.kill()
        wait_for(lambda: all(is_gone(child.pid) for child in children), "the gateway's children to end")


def test_with_the_flag_off_a_replay_computes_everything():
    with Server(checkpoint("idefics3"), "--dtype", "float32", "--no-keep-pages") as server:
        counts = counts_across(server, story("Off"), server.kill_engine)
        assert counts["recomputed_tokens"] > 10 * PAGE
        assert kept_files(server.process.pid) == []


def test_a_limit_on_file_sizes_turns_it_off():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**28, before[1]))
    try:
        server = Server(checkpoint("llama"), "--kv-cache-memory-bytes", "512MiB", is_cold=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    with server:
        server.answer(sampled(1, 20))
        assert "ulimit -f" in server.wait_for_log("pages are not kept")["cause"]
        assert server.restarts == 0
