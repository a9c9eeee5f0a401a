"""What only the vLLM engine has. The API, recovery, scaling and chaos tests run against it as well."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support import oracle
from support.checkpoints import checkpoint
from support.commands import run
from support.engines import engine_flags
from support.model_files import copy_of, other_weights, replace_by_renaming
from support.replies import chat, disturbed, outcome_of, together
from support.server import Server, is_gone, wait_for
from support.streams import sampled

ESSAY = {"type": "object", "properties": {"text": {"type": "string", "minLength": 500, "maxLength": 500}}}
ESSAY |= {"required": ["text"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": ESSAY}}]
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2, "top_p": 0.9}
ADAPTERS = ("first", "second")
FEW_TOKENS = list(range(300, 303))
GREEDY = chat("Why do boats float?", temperature=0, max_tokens=64, ignore_eos=True, return_token_ids=True)


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_of("llama", tmp_path_factory.mktemp("model") / "llama")


@pytest.fixture(scope="module")
def adapters(folder):
    """Two random ones, in the folders `first` and `second`."""
    for seed, name in enumerate(ADAPTERS):
        torch.manual_seed(seed)
        config = LoraConfig(r=8, lora_alpha=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
        model.save_pretrained(folder.parent / "adapters" / name)
    return folder.parent / "adapters"


@pytest.fixture(scope="module")
def server(folder, adapters):
    """The cache holds just one request of full length, and the context is what vLLM fits into it."""
    flags = ["--dtype", "float32", "--max-model-len", "auto", "--num-gpu-blocks-override", 1 + 2048 // 32]
    flags += ["--lora-modules", *(f"{name}={adapters / name}" for name in ADAPTERS)]
    with Server(folder, *flags, "--max-num-batched-tokens", 256, "--enable-fault-injection") as server:
        yield server


def test_eight_sampled_streams_a_schema_and_a_tool_call_are_unchanged_by_three_kills(server):
    bodies = [sampled(seed, max_tokens=150, **PENALTIES) for seed in range(8)]
    for constraint in ({"guided_json": ESSAY}, {"tools": TOOLS, "tool_choice": "required"}):
        fields = {"parallel_tool_calls": False} if "tools" in constraint else {}
        bodies.append(chat("Hi", seed=4, max_tokens=600, return_token_ids=True, **constraint, **fields))
    undisturbed, restarts = [outcome_of(server.answer(body)) for body in bodies], server.restarts
    assert disturbed(server, bodies, server.kill_engine, times=3) == undisturbed
    assert server.restarts >= restarts + 3
    ((_, arguments),) = undisturbed[-1].choices[0].calls
    assert (
        len(json.loads(arguments)["text"]) == len(json.loads(undisturbed[-2].choices[0].text)["text"]) == 500
    )


def test_the_limits_are_those_of_the_running_engine_and_can_be_reached(server):
    model, *_ = server.get("/v1/models").json()["data"]
    assert model["max_model_len"] == 2048
    assert server.refusal({"prompt": [300] * 2048, "max_tokens": 1})["code"] == "context_length_exceeded"
    reply = server.answer({"prompt": [300] * 2040, "max_tokens": 8, "ignore_eos": True})
    assert reply["usage"]["completion_tokens"] == 8
    scored = server.answer({"prompt": [301] * 2048, "max_tokens": 0, "echo": True, "logprobs": 0})
    assert None not in scored["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert scored["usage"]["prompt_tokens"] == 2048


def test_prompts_that_share_a_step_are_scored_as_alone_though_the_output_layer_takes_adapters(server):
    def scores(prompts):
        reply = server.answer({"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0})
        return [score for choice in reply["choices"] for score in choice["logprobs"]["token_logprobs"][1:]]

    prompts = [[300, 301, 302, 303, 304], [305, 306, 307, 308]]
    assert scores(prompts) == pytest.approx(scores(prompts[:1]) + scores(prompts[1:]), abs=1e-3)


def test_preemption_changes_no_text_in_a_full_cache(server):
    fields = {"max_tokens": 150, "ignore_eos": True, "return_token_ids": True}
    bodies = [{"prompt": [300 + seed] * 400, "seed": seed} | fields for seed in range(6)]
    alone = [outcome_of(server.answer(body)) for body in bodies]
    assert together(server, bodies) == alone
    assert server.metric("vllm:num_preemptions_total") > 0
    server.wait_until_idle()


def test_two_adapters_serve_while_requests_take_turns_for_lack_of_memory(server):
    """On a GPU they also share one slot, so one request waits."""
    bodies = [sampled(1, 300, model=name) for name in ADAPTERS]
    alone, restarts = [outcome_of(server.answer(body)) for body in bodies], server.restarts
    server.wait_until_idle()
    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(together, server, bodies)
        wait_for(lambda: (load := server.status["load"])["running"] + load["waiting"] == 2)
        server.inject("oom")
        assert outcomes.result() == alone
    assert (server.status["incidents"][-1]["kind"], server.restarts) == ("oom", restarts)


def test_adapters_are_not_read_again_when_they_change_places(server, adapters):
    bodies = [GREEDY | {"model": name} for name in ADAPTERS]
    expected, restarts = [outcome_of(server.answer(body)) for body in bodies], server.restarts
    assert expected[0] != expected[1]
    moved = adapters.rename(adapters.with_name("moved"))
    try:
        assert [outcome_of(server.answer(body)) for body in bodies] == expected
    finally:
        moved.rename(adapters)
    assert server.restarts == restarts


def test_engines_load_the_first_weights_after_the_files_were_replaced(server, folder):
    expected, (pid,) = outcome_of(server.answer(GREEDY)), server.engine_pids()
    launcher = psutil.Process(pid).parent()
    assert launcher.pid != server.status["launcher_pid"]
    assert launcher.num_threads() == 1, "a fork would lose the others"
    weights = folder / "model.safetensors"
    replace_by_renaming(weights, other_weights(weights))
    server.kill_engine()
    assert outcome_of(server.answer(GREEDY)) == expected
    assert server.status["incidents"][-1]["kind"] == "killed"


def test_pipeline_stages_serve_through_a_kill_and_nothing_outlives_the_gateway(tmp_path):
    flags = ["--dtype", "float32", "--pipeline-parallel-size", 2]
    with Server(checkpoint("llama"), *flags, env={"TMPDIR": str(tmp_path)}) as server:
        scored = {
            "prompt": "The crew watched the weather turn.",
            "max_tokens": 0,
            "echo": True,
            "logprobs": 0,
        }
        assert server.answer(scored)["choices"][0]["logprobs"]["token_logprobs"][-1] < 0
        (outcome,) = disturbed(server, [GREEDY], lambda: server.kill_engine(rank=1))
        expected = oracle.greedy(checkpoint("llama"), GREEDY["messages"], 64).output_ids
        assert outcome.choices[0].token_ids == expected

        pids, children = server.engine_pids(), descendants(server)
        mapped = {each.path for pid in pids for each in psutil.Process(pid).memory_maps()}
        shared = [path for path in mapped if path.startswith("/dev/shm/")]
        os.kill(pids[1], signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: all(is_gone(child.pid) for child in children))
    assert not any(map(os.path.exists, shared))
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_a_standby_takes_over_and_one_that_has_no_weights_yet_never_reads_replaced_files(tmp_path):
    weights = copy_of("llama", tmp_path / "llama") / "model.safetensors"
    flags = ["--dtype", "float32", "--num-gpu-blocks-override", 256, "--max-model-len", 2048, "--standby"]
    with Server(weights.parent, *flags) as server:
        expected, first = outcome_of(server.answer(GREEDY)), server.standby_pids()
        server.kill_engine()
        assert server.engine_pids() == first
        second = wait_for(lambda: server.status["engines"][0]["standby"]["pids"])
        os.kill(*second, signal.SIGSTOP)  # before it has loaded them, as on a GPU
        replace_by_renaming(weights, other_weights(weights))
        server.kill_engine()
        assert outcome_of(server.answer(GREEDY)) == expected
        assert server.engine_pids() != second
        assert [incident["kind"] for incident in server.status["incidents"]] == ["killed", "killed"]


def test_a_draft_model_changes_no_text(server):
    bodies = [sampled(1, 60, temperature=0), sampled(2, 60, allowed_token_ids=FEW_TOKENS, **PENALTIES)]
    flags = ["--dtype", "float32", "--speculative-model", checkpoint("llama"), "--num-speculative-tokens", 3]
    with Server(checkpoint("llama"), *flags) as drafting:
        assert together(drafting, bodies) == together(server, bodies)
        assert drafting.metric("vllm:spec_decode_num_accepted_tokens_total") > 20


def test_an_error_at_start_is_told_once_in_vllms_own_words():
    result = run(
        "serve", checkpoint("llama"), *engine_flags(), "--kv-cache-memory-bytes", "1MiB", "--port", 0
    )
    assert result.returncode == 1
    last = json.loads(result.stderr.splitlines()[-1])
    assert last["reason"].startswith("vLLM cannot start: To serve at least one request")
    assert "Traceback" not in result.stderr
    assert result.stderr.count('"engine fault"') <= 1
