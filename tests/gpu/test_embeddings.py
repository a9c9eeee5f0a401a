"""An encoder and a decoder, served on the card in half precision, embed as transformers does in float32."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, BertConfig, BertModel

from support import oracle
from support.card import DEVICE_FLAGS, SHARING_FLAGS, has_fast_path, serving
from support.checkpoints import checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

INPUTS = [[5, 6, 7], list(range(10, 110)), list(range(20, 115))]


def assert_embeds(folder, pool, *flags):
    with serving(folder, "--dtype", "float16", *flags) as server:
        reply = server.client.embeddings.create(model="", input=INPUTS)
        device = server.status["engines"][0]["device"]
        assert not (has_fast_path() and "sdpa" in device), device
        assert server.restarts == 0
    model = AutoModel.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for token_ids, item in zip(INPUTS, reply.data, strict=True):
        expected = F.normalize(pool(model(torch.tensor([token_ids])).last_hidden_state[0]), dim=0)
        assert (torch.tensor(item.embedding) - expected).norm() < 0.03


def test_an_encoder(tmp_path):
    tokenizer = oracle.load_tokenizer(checkpoint("llama"))
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **shape)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_embeds(tmp_path, lambda rows: rows.mean(0), *DEVICE_FLAGS)


def test_a_decoder():
    assert_embeds(checkpoint("qwen3"), lambda rows: rows[-1], *SHARING_FLAGS, "--runner", "pooling")
