"""Tokenizers of the two kinds in use, learnt from a few lines of text."""

import collections
import itertools
import re
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaTokenizer, Qwen2Tokenizer, TokenizersBackend

_NUM_MERGES = 400
_CORPUS = """The lifeboat left the harbour before dawn, and the crew watched the weather turn.
A wave rolled the boat over; it came back up with everyone still aboard. What is in this picture?
Describe the image, please. There is a red circle, a green square and a blue line on white paper.
You are a helpful assistant. The user asks a question and the system gives an answer.

Tell me a story about the sea. Once upon a time there was a keeper who counted ships every night.
Hello world! How many people live in Paris, London or Tokyo? One, two, three, four, five: 10 25 2024.
Call the function with these tools, then write the result. Thank you, that would be very good.
{"name": "get_weather", "arguments": {"city": "Paris", "days": 3}, "parameters": {"type": "object"}}
{"items": [{"age": 42, "ok": true}, {"value": null, "done": false}], "date": "2024-01-31"}
    def main():
        return [1, 2]
Café, naïve, über, 日本語, 你好, 🙂 and 🚤 take several bytes each.
"""
_WORD = re.compile(r" ?[^\W\d]+| ?[^\s\w]+|\d|\s+(?!\S)|\s+")


def byte_level(special: list[str], *, bos: str | None, eos: str, adds_bos: bool = False, **named: str) -> Any:
    """As in Llama 3 and SmolLM2. The special tokens come last, in the order given."""
    tokenizer = Tokenizer(models.BPE(*_learn_byte_level()))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*special, *named.values()])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return TokenizersBackend(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, pad_token=special[0], **named
    )


def qwen(special: list[str], plain: list[str]) -> Any:
    """It has no BOS, and its tool-call and thinking markers are added tokens that are not special."""
    tokenizer = Qwen2Tokenizer(*_learn_byte_level(), unk_token=None)
    _add(tokenizer, ["<|im_start|>", "<|im_end|>", *special], special=True)
    _add(tokenizer, plain, special=False)
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def sentencepiece(special: list[str]) -> Any:
    """As in Llama 2 and Mistral: a leading space is added, and rare characters fall back to bytes."""
    words = [word.replace(" ", "▁") for word in _WORD.findall(_CORPUS) if word.isascii() and "\n" not in word]
    alphabet = ["▁", "é", *map(chr, range(33, 127))]
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary, merges = _learn(["<unk>", "<s>", "</s>", *fallbacks, *alphabet], words)
    tokenizer = LlamaTokenizer(vocabulary, merges, add_bos_token=True)
    _add(tokenizer, special, special=True)
    return tokenizer


def _add(tokenizer: Any, tokens: list[str], *, special: bool) -> None:
    added = [AddedToken(token, special=special, normalized=False) for token in tokens]
    tokenizer.add_tokens(added, special_tokens=special)


def _learn_byte_level() -> tuple[dict[str, int], list[tuple[str, str]]]:
    speller = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [word for word, _ in speller.pre_tokenize_str(_CORPUS)]
    return _learn(sorted(speller.alphabet()), words)


def _learn(alphabet: list[str], words: list[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Byte-pair encoding. The library's trainer does not promise to break ties the same way every time."""
    spellings = [" ".join(word) for word in words]
    merges: list[tuple[str, str]] = []
    for _ in range(_NUM_MERGES):
        pairs = collections.Counter(p for word in spellings for p in itertools.pairwise(word.split(" ")))
        if not pairs:
            break
        left, right = pairs.most_common(1)[0][0]
        merges.append((left, right))
        pair = re.compile(rf"(?<![^ ])({re.escape(left)}) ({re.escape(right)})(?![^ ])")
        spellings = [pair.sub(r"\1\2", word) for word in spellings]
    tokens = dict.fromkeys(alphabet + [left + right for left, right in merges])
    return {token: index for index, token in enumerate(tokens)}, merges
