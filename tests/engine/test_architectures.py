"""A sample of the sweep over transformers' decoders. `make sweep` tries them all."""

import pytest
from transformers.models.gpt2 import modeling_gpt2

from support.sweep.manual import listed_verdicts
from support.sweep.trial import Verdict, try_architecture

# Between them: learned positions, soft caps, shared keys, sinks, experts, and values narrower than keys.
SERVED = ["gpt2", "gemma2", "gemma4", "gpt_oss", "granitemoe", "deepseek_v3", "smollm3"]
SERVED += ["qwen3_5_moe", "lfm2", "granitemoehybrid"]  # a delta rule, a convolution alone, and Mamba-2


@pytest.mark.parametrize("model_type", SERVED)
def test_it_equals_generate_and_the_manual_says_so(model_type, tmp_path):
    assert try_architecture(model_type, tmp_path) == Verdict("served")
    assert listed_verdicts()[model_type] == "served"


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
