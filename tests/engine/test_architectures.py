"""A sample of the sweep over transformers' decoders. `make sweep` tries them all."""

import pytest
from transformers.models.gpt2 import modeling_gpt2

from selfright.engine.models.loader import WeightLoader
from support.sweep import small_models
from support.sweep.manual import listed_verdicts
from support.sweep.trial import Verdict, try_architecture

# Between them: learned positions, soft caps, shared keys, sinks, experts, and values narrower than keys.
EXACT = ["gpt2", "gemma2", "gemma4", "gpt_oss", "granitemoe", "deepseek_v3", "smollm3", "qwen3_5_moe", "lfm2"]
# A delta rule, a convolution alone, Mamba-2, and experts that multiply by themselves.
INEXACT = ["granitemoehybrid", "jetmoe"]


@pytest.mark.parametrize("model_type", EXACT)
def test_it_equals_generate_with_the_same_bits_in_any_batch_and_the_manual_says_so(model_type, tmp_path):
    assert try_architecture(model_type, tmp_path) == Verdict("exact")
    assert listed_verdicts()[model_type] == "exact"


@pytest.mark.parametrize("model_type", INEXACT)
def test_it_equals_generate_but_claims_no_exactness(model_type, tmp_path):
    assert try_architecture(model_type, tmp_path).kind == listed_verdicts()[model_type] == "served"


def test_longrope_is_exact(monkeypatch, tmp_path):
    """Phi-3.5 and Phi-4-mini have it."""
    rope = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [3.0] * 8}
    changes = {"original_max_position_embeddings": 64, "rope_parameters": rope}
    monkeypatch.setitem(small_models._CHANGES, "phi3", changes)
    assert try_architecture("phi3", tmp_path) == Verdict("exact")


def test_transformers_grouped_experts_serve_where_the_kernels_do_not(monkeypatch, tmp_path):
    """That is the path of a GPU."""
    monkeypatch.setattr(WeightLoader, "packs", lambda *_: False)
    assert try_architecture("gpt_oss", tmp_path).kind == "served"


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("llama4_text", "has layers of type chunked_attention"),
        ("jamba", "has Mamba-1 layers"),
        ("moshi", "has a sliding_window that its attention masks leave out"),
        ("mbart", "logits differ from transformers'"),  # it counts positions by itself
    ],
)
def test_it_is_refused_and_the_manual_says_so(model_type, reason, tmp_path):
    verdict = try_architecture(model_type, tmp_path)
    assert verdict.kind == listed_verdicts()[model_type] == "refused"
    assert reason in verdict.reason


def test_an_unknown_argument_of_attention_stops_the_start(monkeypatch, tmp_path):
    forward = modeling_gpt2.GPT2Attention.forward
    monkeypatch.setattr(
        modeling_gpt2.GPT2Attention, "forward", lambda *args, **kwargs: forward(*args, **kwargs, tilt=0.5)
    )
    assert "passes attention the unknown argument tilt" in try_architecture("gpt2", tmp_path).reason
