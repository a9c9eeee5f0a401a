"""/metrics and /status say what happened, and the manual says what they hold."""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.engines import IS_VLLM
from support.replies import chat, disturbed
from support.server import wait_for

MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"


def families(server):
    return list(text_string_to_metric_families(server.get("/metrics").text))


def series(server):
    samples = [sample for family in families(server) for sample in family.samples]
    return {(sample.name, frozenset(sample.labels.items())): sample.value for sample in samples}


@contextlib.contextmanager
def growth(server):
    """Gives a function that says, after the block, by how much a metric grew in it."""
    server.wait_until_idle()
    before, after = series(server), {}

    def grown(name, **labels):
        keys = [key for key in after if key[0] == name and labels.items() <= key[1]]
        assert keys, f"there is no {name} with {labels}"
        return sum(after[key] - before[key] for key in keys)

    yield grown
    server.wait_until_idle()
    after.update(series(server))


def first_column(heading):
    section = MANUAL.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(.*?)`", cell)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool (Debian: prometheus)")
def test_promtool_objects_only_to_the_colon_in_vllm_names(server):
    text = server.get("/metrics").text
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    complaints = (result.stdout + result.stderr).splitlines()
    assert complaints
    assert [
        line for line in complaints if not re.fullmatch(r"vllm:\w+ .* should not contain ':'", line)
    ] == []


def test_the_manual_lists_each_metric_with_its_labels(server):
    served = set()
    for family in families(server):
        if not family.name.startswith("process_"):
            labels = sorted({name for sample in family.samples for name in sample.labels} - {"le"})
            assert ("model_name" in labels) == bool(re.match(r"vllm:(?!cache_config)", family.name))
            labels = ",".join(label for label in labels if label != "model_name")
            served.add(family.name + "_total" * (family.type == "counter") + (labels and f"{{{labels}}}"))
    assert first_column("Metrics") == served


def test_the_manual_lists_each_field_of_status(server):
    assert first_column("/status") == server.status.keys()


def test_tokens_and_latencies_match_the_replies(server):
    body = chat("Tell me about the tide and the moon. " * 12, max_tokens=7, n=2, ignore_eos=True)
    totals = server.status["totals"]
    with growth(server) as grown:
        usages = [server.answer(body)["usage"] for _ in range(2)]
    num_prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    assert grown("vllm:prompt_tokens_total") == num_prompt_tokens
    assert grown("vllm:generation_tokens_total") == sum(usage["completion_tokens"] for usage in usages) == 28
    assert grown("vllm:request_success_total", finished_reason="length") == 4
    assert grown("vllm:request_success_total", finished_reason="stop") == 0
    assert grown("vllm:time_to_first_token_seconds_count") == 2
    assert grown("vllm:e2e_request_latency_seconds_count") == 2
    assert 0 < grown("vllm:time_to_first_token_seconds_sum") < grown("vllm:e2e_request_latency_seconds_sum")
    assert 0 < grown("vllm:inter_token_latency_seconds_count") <= 4 * 6
    phases_s = [grown(f"vllm:request_{name}_time_seconds_sum") for name in ("queue", "prefill", "decode")]
    assert min(phases_s) > 0
    assert sum(phases_s) < grown("vllm:e2e_request_latency_seconds_sum")
    assert grown("vllm:request_time_per_output_token_seconds_sum") == pytest.approx(phases_s[-1] / 6)
    assert grown("vllm:request_prompt_tokens_sum") == num_prompt_tokens
    assert grown("vllm:request_generation_tokens_sum") == 28
    assert grown("selfright_stream_pause_seconds_count") == grown("selfright_recomputed_tokens_total") == 0
    num_cached = usages[1]["prompt_tokens_details"]["cached_tokens"]
    assert 0 < num_cached <= grown("vllm:prefix_cache_hits_total") < grown("vllm:prefix_cache_queries_total")
    grown_totals = {name: value - totals[name] for name, value in server.status["totals"].items()}
    expected = {"prompt_tokens": num_prompt_tokens, "generation_tokens": 28, "finished": 4}
    assert grown_totals == expected | {"resumed": 0, "recomputed_tokens": 0, "faults": 0}


def test_a_fault_is_counted_once_and_so_are_the_replayed_tokens(server):
    body = chat("Count the waves.", max_tokens=600, ignore_eos=True)
    with growth(server) as grown:
        [outcome] = disturbed(server, [body], lambda: server.inject("device_assert"))
    assert grown("selfright_engine_faults_total", kind="device_assert") == 1
    assert grown("selfright_engine_faults_total") == 1
    assert grown("selfright_engine_restarts_total") == 1
    assert grown("selfright_requests_resumed_total") == 1
    assert grown("selfright_requests_quarantined_total") == 0
    assert grown("selfright_recovery_seconds_count") == 1
    incident = server.status["incidents"][-1]
    assert grown("selfright_recovery_seconds_sum") == pytest.approx(incident["recovery_seconds"])
    assert grown("selfright_stream_pause_seconds_count") == 1
    assert grown("selfright_stream_pause_seconds_sum") > incident["recovery_seconds"]
    # The native engine keeps its pages, and vLLM computes everything again.
    recomputed = range(outcome.prompt_tokens, outcome.prompt_tokens + 600) if IS_VLLM else range(32)
    assert grown("selfright_recomputed_tokens_total") in recomputed
    assert grown("vllm:generation_tokens_total") == 600
    assert grown("vllm:prompt_tokens_total") == outcome.prompt_tokens


def test_gauges_follow_a_full_queue_through_an_outage(server, no_restarts):
    def gauges():
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting", "selfright_queue_usage_ratio")
        return [server.metric(name) for name in (*names, "selfright_engine_up")]

    body = json.dumps(chat("Go on and on.", max_tokens=4000, ignore_eos=True))
    with growth(server) as grown, contextlib.ExitStack() as callers:
        for _ in range(8):
            caller = http.client.HTTPConnection(server.url.removeprefix("http://"))
            callers.callback(caller.close)
            caller.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {server.key}"})
        wait_for(lambda: gauges() == [4, 4, 1, 1], "four to run and four to wait")
        assert 0 < server.metric("vllm:kv_cache_usage_perc") < 1
        with no_restarts():
            server.inject("illegal_address")
            wait_for(lambda: gauges() == [0, 8, 1, 0], "all to wait for an engine")
            assert server.refusal(chat("One more."), 429)["code"] == "overloaded"
        server.engine_pids()
    assert gauges() == [0, 0, 0, 1]
    assert grown("selfright_guard_rejections_total", code="overloaded") == 1
    assert grown("vllm:request_success_total") == 0


def test_callers_cannot_add_series(server):
    before, refusals = series(server).keys(), server.status["refusals"]
    server.refusal(chat("Hello", model="another"), 404)
    server.refusal(chat("Hello", temperature=-1))
    server.get("/no/such/route")
    server.answer(chat("Hello", max_tokens=1, user="someone", unheard_of=1))
    assert series(server).keys() == before
    grown = {code for code, count in server.status["refusals"].items() if count == refusals.get(code, 0) + 1}
    assert grown == {"model_not_found", "invalid_value", "route_not_found"}


def test_keys_and_prompts_show_nowhere(server):
    wrong_key, prompt = "wrong-41d0c2", "private-8be513"
    refused = server.get("/status", headers={"Authorization": f"Bearer {wrong_key}"})
    assert refused.status_code == 401
    server.inject("illegal_address")
    server.generate(chat(prompt, max_tokens=2), headers={"X-Request-Id": "last"}).raise_for_status()
    wait_for(lambda: any(line["request_id"] == "last" for line in server.logged("request finished")))
    assert server.status["incidents"][-1]["requests"] == ["last"]
    pages = [server.get(route).text for route in ("/status", "/metrics", "/", "/v1/models")]
    everything = "".join([refused.text, *pages, *server.lines])
    assert [secret for secret in (server.key, wrong_key, prompt) if secret in everything] == []
