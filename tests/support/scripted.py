"""A real Llama checkpoint that recites a script, for tests that need to know what the model will say."""

import itertools
from pathlib import Path

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import checkpoint

DELIMITER = "<|turn|>"  # an added token that is not flagged special, like DeepSeek's
THOUGHT = ["<think>", "\nTwo things", " to look up.", "</think>"]
ANSWER = [
    "One moment.<tool_",
    'call>\n{"name": "wea',
    'ther", "arguments": {"city": "Oslo"}}\n</tool_call>\n',
    "<tool_call>",
    '\n{"name": "tide", "arguments": {"city": "Cork"}}\n',
    "</tool_call>",
]


def build_scripted(folder: Path) -> Path:
    """Each line of the script becomes one token, which only the line before it leads to."""
    script = THOUGHT + ANSWER
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    tokenizer.add_tokens([AddedToken(line, normalized=False) for line in [*script, DELIMITER]])
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_start|>", DELIMITER)
    token_ids = [*tokenizer.convert_tokens_to_ids(script), tokenizer.eos_token_id]
    assert len(set(token_ids)) == len(token_ids)
    config = AutoConfig.from_pretrained(
        checkpoint("llama"), vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=token_ids[-1]
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)  # norms pass a row on, and layers add nothing to it
        embeddings[:, 0], head[token_ids[0], 0] = 1, 10  # any other token leads to the first line
        for axis, (token_id, next_id) in enumerate(itertools.pairwise(token_ids), start=1):
            embeddings[token_id, 0], embeddings[token_id, axis], head[next_id, axis] = 0, 1, 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
