"""Models that people run vLLM for: each gives the right answer, and the same one through a kill."""

import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from selfright.supervisor import incident_files
from support import oracle
from support.commands import PATIENCE_S, run
from support.engines import VLLM_PYTHON
from support.pictures import image_part, red_circle
from support.replies import chat, disturbed, outcome_of, text_part
from support.server import SMOL_LM, SMOL_VLM, Server, wait_for
from support.streams import sampled

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL = ("--dtype", "float32", "--max-model-len", "512", "--max-num-seqs", "2")
CAPITAL = chat("What is the capital of France?", temperature=0, max_tokens=10, return_token_ids=True)
STORY = CAPITAL | chat("Tell me a story.", max_tokens=16)


def serving(model, *flags):
    return Server(model, *SMALL, *flags)


def answer(server, body):
    return outcome_of(server.answer(body))


def assert_unchanged_by_kills(server, bodies, times=1):
    undisturbed, restarts = [answer(server, body) for body in bodies], server.restarts
    assert disturbed(server, bodies, server.kill_engine, times) == undisturbed
    assert server.restarts >= restarts + times
    return undisturbed


def test_an_image_request_is_unchanged_by_three_kills():
    options = {"size": {"longest_edge": 512}}  # one tile, where the default has 17
    flags = ("--mm-processor-kwargs.size.longest_edge", "512", "--limit-mm-per-prompt", "image=1")
    question = chat([image_part(red_circle()), text_part("What colour is the circle?")])
    with serving(SMOL_VLM, *flags) as server:
        greedy = answer(server, question | {"temperature": 0, "max_tokens": 12})
        assert "red" in greedy.choices[0].text.lower()
        inputs = oracle.chat_inputs(SMOL_VLM, question["messages"], **options)
        assert greedy.prompt_tokens == inputs["input_ids"].shape[1]
        assert server.refusal(question | {"max_tokens": 500})["code"] == "context_length_exceeded"
        assert_unchanged_by_kills(server, [sampled(1, 40) | question], times=3)


def test_a_mixture_of_experts_serves_through_a_kill():
    with serving(GRANITE_MOE) as server:
        assert "Paris" in answer(server, CAPITAL).choices[0].text
        assert_unchanged_by_kills(server, [sampled(2, 20)])


def test_a_quantised_checkpoint_serves_through_a_kill(tmp_path):
    script = Path(__file__).with_name("quantise.py")
    subprocess.run([VLLM_PYTHON, "-P", script, SMOL_LM, tmp_path], check=True, timeout=PATIENCE_S)
    assert "--engine vllm" in run("check", tmp_path, "--engine", "native").stderr
    with serving(tmp_path, "--quantization", "compressed-tensors") as server:
        assert "Paris" in answer(server, CAPITAL).choices[0].text
        # Activations are rounded to 8 bits, so a replay may take another turn after the kill.
        (outcome,) = disturbed(server, [sampled(3, 40)], server.kill_engine)
        assert outcome.completion_tokens == len(outcome.choices[0].token_ids) == 40


@pytest.fixture
def adapter(tmp_path):
    """A random adapter's folder, and the tokens that peft answers with."""
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL_LM, dtype=torch.float32), config)
    model.save_pretrained(tmp_path / "adapter")
    inputs = oracle.chat_inputs(SMOL_LM, STORY["messages"])
    token_ids = model.generate(**inputs, do_sample=False, max_new_tokens=STORY["max_tokens"])
    return tmp_path / "adapter", token_ids[0, inputs["input_ids"].shape[1] :].tolist()


def test_an_adapter_is_a_model_name_and_serves_through_a_kill(adapter, tmp_path):
    folder, expected_ids = adapter
    flags = ("--max-lora-rank", "8", "--incident-dir", tmp_path / "incidents")
    with serving(SMOL_LM, "--lora-modules", f"tuned={folder}", *flags) as server:
        listed = {model["id"]: model.get("parent") for model in server.get("/v1/models").json()["data"]}
        assert listed == {SMOL_LM: None, "tuned": SMOL_LM}
        base, tuned = server.answer(STORY), server.answer(STORY | {"model": "tuned"})
        assert (base["model"], tuned["model"]) == (SMOL_LM, "tuned")
        assert tuned["choices"][0]["token_ids"] == expected_ids != base["choices"][0]["token_ids"]

        long = chat("The lifeboat left before dawn. " * 40, max_tokens=1)
        usages = [server.answer(long | {"model": name})["usage"] for name in (SMOL_LM, "tuned", "tuned")]
        assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [
            False,
            False,
            True,
        ]

        moved = folder.rename(tmp_path / "moved")  # a new engine must not need the path
        assert_unchanged_by_kills(server, [sampled(4, 30), sampled(4, 30, model="tuned")])
        (file, *_) = wait_for(lambda: sorted((tmp_path / "incidents").glob("incident-*")))
    assert {checked.jobs[0].adapter for _, checked in incident_files.read(file).requests} == {"", "tuned"}

    moved.rename(folder)
    command = ("replay", file, "--engine-python", VLLM_PYTHON)
    (suggested,) = shlex.split(run(*command).stderr.partition("add: ")[2])
    assert "--max-lora-rank=8" in suggested
    replayed = run(*command, suggested)
    assert (replayed.returncode, "every job finished" in replayed.stdout) == (3, True), replayed.stderr
