"""Small random-weight embedding models, saved by sentence-transformers, which is also their oracle."""

import numpy as np
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import processors

from support.builders import vocabularies

WIDTH = 32
NUM_POSITIONS = 130
ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
TEXTS = [
    "A wave rolled the boat over.",
    "Hi",
    "It came back up with everyone still aboard.",
    "Café, naïve, 日本語 and 🚤 take several bytes each.",
    "The crew watched the weather.",
    "The lifeboat left the harbour before dawn, and the crew watched the weather turn. " * 4,
]
_DECODER = {"num_key_value_heads": 2, "head_dim": 32}  # the narrowest heads that vLLM takes
_OWN_SETTINGS = {
    "albert": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 64},
    "electra": {"embedding_size": 16},
    "gemma3_text": _DECODER | {"use_bidirectional_attention": True, "sliding_window": 16},
    "modernbert": {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 1},
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _DECODER),
}


def build_embedder(folder, model_type, modes="mean", after=None, options=None, **settings):
    """Returns the oracle. `after` are the modules after the pooling, and `options` are the oracle's own."""
    tokenizer = vocabularies.byte_level(["<pad>", "<s>", "</s>"], bos="<s>", eos="</s>")
    marks = [(mark, tokenizer.convert_tokens_to_ids(mark)) for mark in ("<s>", "</s>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=marks
    )
    # RoBERTa and its kin need the padding token to be 1.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": NUM_POSITIONS,
        "initializer_range": 0.3,  # so that attention is far from uniform, and a wrong mask shows
        "pad_token_id": 1,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    shape |= {} if model_type == "distilbert" else {"intermediate_size": 64}
    config = hf.AutoConfig.for_model(model_type, **shape | _OWN_SETTINGS.get(model_type, {}) | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf.AutoModel.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        modules = [Transformer(str(folder)), Pooling(WIDTH, modes), *(after() if after else [Normalize()])]
    oracle = SentenceTransformer(modules=modules, device="cpu", **options or {})
    oracle.save(str(folder), create_model_card=False)
    return oracle


def projections():
    """For after all the modes of pooling."""
    return [Dense(6 * WIDTH, 48, use_residual=True), Dense(48, 24, False, None), Normalize()]


def assert_same_vectors(got, expected, tolerance=1e-4):
    """Relative to each vector's length, so that a wrong scale fails too."""
    got, expected = np.array(got), np.array(expected)
    assert got.shape == expected.shape
    assert (np.linalg.norm(got - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()
