"""Lines that people run vLLM with start unchanged, with more ranks than the model has KV heads."""

import json
import shlex

import pytest

from support import oracle
from support.checkpoints import checkpoint
from support.commands import run
from support.pictures import image_part, picture
from support.replies import chat, text_part
from support.server import Server

MAX_TOKENS = 8
LINES = {
    "plain": (8, "MODEL --enforce-eager --max-num-seqs 32 --tensor-parallel-size 8"),
    "named": (
        4,
        "--port=5020 --model=MODEL --seed 1234 --tensor-parallel-size=4 --max-model-len=8192 "
        "--max-num-batched-tokens=8192 --max-log-len=100 --limit_mm_per_prompt 'image=1' --enforce-eager "
        "--max-num-seqs 8 --gpu-memory-utilization 0.99 --served-model-name one two",
    ),
    "ngram": (
        8,
        "MODEL --dtype auto --tensor_parallel_size 8 --max-num-seqs 32 --enforce-eager "
        "--gpu_memory_utilization 0.95 --max_model_len 8192 --max_seq_len_to_capture 8192 "
        '--speculative_model "[ngram]" --num_speculative_tokens 5 --ngram_prompt_lookup_max 4 '
        "--use_v2_block_manager",
    ),
    "draft": (
        8,
        "MODEL --tensor_parallel_size 8 --enforce-eager --max_model_len 8192 --speculative_model SMALLER "
        "--num_speculative_tokens 5 --use_v2_block_manager --speculative_draft_tensor_parallel_size 1",
    ),
}


@pytest.mark.parametrize(("num_ranks", "line"), LINES.values(), ids=LINES)
def test_it_starts_and_answers_as_transformers_does(num_ranks, line):
    model, smaller = checkpoint("mllama"), checkpoint("mllama-draft")
    assert json.loads((model / "config.json").read_text())["text_config"]["num_key_value_heads"] < num_ranks
    words = [word.replace("MODEL", str(model)).replace("SMALLER", str(smaller)) for word in shlex.split(line)]
    with Server(*words) as server:
        assert len(server.engine_pids()) == num_ranks
        content = [image_part(picture(120, 90)), text_part("Row, row, row, row your boat.")]
        body = chat(content, temperature=0, max_tokens=MAX_TOKENS, return_token_ids=True)
        (choice,) = server.answer(body)["choices"]
        assert choice["token_ids"] == oracle.greedy(model, body["messages"], MAX_TOKENS).output_ids
        assert server.restarts == 0


def test_a_size_that_does_not_divide_the_heads_is_refused_before_weights_load():
    result = run("serve", checkpoint("llama"), "--port", 0, "-tp", 3)
    assert result.returncode == 1
    assert "1, 2, 4" in result.stderr.splitlines()[-1]
    assert "loading the weights" not in result.stderr
