"""What an engine proves before it serves: parity with transformers, and the first engine's canary."""

import sys
from unittest.mock import patch

import msgspec
import psutil
import pytest
import torch

from selfright.cli.launcher.loading import facts_for
from selfright.contract.faults import Fault, FaultKind
from selfright.contract.messages import CannotStart, Ready
from selfright.contract.model import Capacity
from selfright.engine import main
from selfright.engine.assembly import canary_scheduler
from selfright.engine.checks import parity
from selfright.engine.checks.canary import Canary
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import relative_error
from selfright.engine.kernels.cpu.attention import CompiledAttention
from selfright.engine.models import fused_decoder
from selfright.engine.models.general import decoder
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning import sizing
from selfright.engine.planning.files import fetch_weights
from selfright.engine.planning.footprint import Footprint
from selfright.engine.planning.tracing import trace_model
from selfright.engine.runner import Runner
from selfright.guards.loading import load_guard
from support.checkpoints import VISION_MODELS, copy_in_bfloat16
from support.decoders import CPU, config_of
from support.engine_start import first_message
from support.model_files import copy_of, edit_json, other_weights, overwrite_in_place
from support.pictures import picture
from support.server import SMOL_LM, SMOL_VLM


@pytest.fixture(autouse=True)
def keep_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr(main, "claim", lambda *_: CPU)


def no_rotation(self, positions):
    return torch.ones(len(positions[0]), 1, self.shape.head_dim // 2, dtype=torch.complex64)


def shifted_embeddings(self, token_ids):
    return self._model.embed(torch.tensor(token_ids) // 2)


def trace_with(**changes):
    def trace(checkpoint):
        true = trace_model(checkpoint)
        return true._replace(cache_specs=[spec._replace(**changes) for spec in true.cache_specs])

    return trace


@pytest.mark.parametrize(
    ("name", "module", "part", "mistake"),
    [
        ("llama", fused_decoder.FusedDecoder, "rotation", no_rotation),
        ("mistral", fused_decoder, "_window", lambda attention, config: 8),
        ("llama", fused_decoder.FusedDecoder, "logits", lambda self, hidden: 2 * self._head(hidden).float()),
        ("gpt_oss", decoder, "trace_model", trace_with(scale=0.05)),
        ("gpt_oss", decoder.GeneralDecoder, "embed", shifted_embeddings),
        ("mllama", fused_decoder, "cross_context", lambda attention, segments: None),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_forward_pass_that_is_wrong_is_refused(monkeypatch, name, module, part, mistake, dtype):
    config = config_of(name, dtype=dtype)
    assert isinstance(first_message(config), Ready)
    monkeypatch.setattr(module, part, mistake)
    refusal = first_message(config)
    assert isinstance(refusal, CannotStart)
    assert f"cannot run this {config.target.family.config.architectures[0]} correctly" in refusal.message


def test_a_checkpoint_that_asks_for_tuples_starts(tmp_path):
    folder = copy_of("gpt_oss", tmp_path / "model")
    edit_json(folder / "config.json", return_dict=False)
    assert isinstance(first_message(config_of(str(folder))), Ready)


def test_rounding_that_transformers_suffers_too_is_no_mistake():
    config = config_of("qwen2", dtype="bfloat16")
    model = map_checkpoint(config.target.family, config.target.folder)
    model.get_decoder().layers[0].self_attn.k_proj.bias.mul_(1000)
    with torch.inference_mode():
        weights = Weights.load(config, model, None, 0, CPU)
        ours = Models.allocate(weights, AttentionBackend, Capacity(256, 2)).target
        errors = []
        with patch.object(
            parity, "relative_error", lambda *pair: errors.append(relative_error(*pair)) or errors[-1]
        ):
            parity.check_parity(ours, model)
    assert min(errors) > 0.1, "the bias is too small to prove anything"


@pytest.mark.parametrize("name", ["qwen2", "gpt_oss", *VISION_MODELS])
@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16"])
def test_loaded_weights_do_not_change_with_the_file(tmp_path, name, dtype):
    config, folder = config_of(name, dtype=dtype), copy_of(name, tmp_path / "model")
    family, model = config.target.vision, map_checkpoint(config.target.family, folder)
    with torch.inference_mode():
        weights = Weights.load(config, model, None, 0, CPU)
        ours = Models.allocate(
            weights, AttentionBackend, Capacity(256, 4, 4, config.cross_slots_per_image)
        ).target
        runner = Runner(ours, ours.num_logits, weights.tower, config.cross_slots_per_image)

        def answers():
            canary = Canary(runner, lambda: canary_scheduler(Capacity(256, 0)), None)
            canary.check()
            units = family.lay_out(picture(64, 48), cheapest=True).units if family else []
            return canary.expected, [each.tolist() for unit in units for each in weights.tower.encode([unit])]

        before = answers()
        for file in folder.glob("*.safetensors"):
            overwrite_in_place(file, other_weights(file))
        assert answers() == before


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_processor_uses_the_fastest_kernels_that_it_has(dtype):
    config = config_of(SMOL_LM, dtype=dtype, kv_cache_memory_bytes=2**23)
    fetch_weights(SMOL_LM, config.target.folder, None)
    ready = first_message(config)
    used = "bfloat16" if dtype == "auto" and torch.cpu._is_avx512_bf16_supported() else "float32"
    assert (ready.matrix_kernel, ready.description) == (f"compiled-{used}", f"cpu, {used}, compiled kernels")
    assert ready.is_exact
    assert ready.weight_bytes < 1.01 * (config.target.folder / "model.safetensors").stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_launcher_does_not_hold_the_checkpoint_beside_its_own_copy(tmp_path):
    config = config_of(str(copy_in_bfloat16("llama", tmp_path)), dtype="float32")
    codec = load_guard(facts_for(config), config.limits).codec
    template = main.EngineTemplate(config, codec.vocabulary, codec.tokenizer)
    mapped = [each for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path))]
    assert [each.rss for each in mapped] == [0]
    del template


def test_the_default_cache_holds_a_full_request_if_half_the_spare_memory_does(monkeypatch):
    config = config_of(SMOL_LM)
    request_bytes = sizing.bytes_for_one_request(config)
    for spare, wanted in [(400, 100), (3, 1), (1, 0.5)]:
        monkeypatch.setattr(sizing, "usable_memory_bytes", lambda spare=spare: 1000 + spare * request_bytes)
        assert sizing.cpu_cache_bytes(config, 1000) == wanted * request_bytes


@pytest.mark.parametrize(
    ("owner", "name", "backend"),
    [(torch.Tensor, "exp", "compiled kernels"), (CompiledAttention, "attend", "sdpa")],
)
def test_a_kernel_that_depends_on_its_batch_leaves_an_engine_that_is_not_exact(
    owner, name, backend, monkeypatch
):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: right(*given) * (1 + 2**-20 * (len(given[-1]) == 1)))
    ready = first_message(config_of("llama"))
    assert (ready.is_exact, ready.description) == (False, f"cpu, float32, {backend}")
    assert "--batch-invariant" in first_message(config_of("llama", batch_invariant=True)).message


def test_the_canary_compares_bits_but_on_another_processor():
    config = config_of("llama")
    baseline = first_message(config).baseline
    first, *rest = baseline.canary_logprobs
    nearly = msgspec.structs.replace(baseline, canary_logprobs=[first * (1 + 2**-23), *rest])
    assert first_message(config, nearly).kind == FaultKind.CANARY
    elsewhere = msgspec.structs.replace(nearly, exact_on="another processor")
    assert first_message(config, elsewhere).is_exact is False
    assert (
        "first engine's processor" in first_message(config.changed(batch_invariant=True), elsewhere).message
    )


def test_a_later_engine_is_held_to_the_first():
    config = config_of("llama")
    baseline = first_message(config).baseline
    assert first_message(config.changed(kv_cache_memory_bytes=2**20), baseline).baseline == baseline

    other = msgspec.structs.replace(baseline, canary_logprobs=[x + 0.1 for x in baseline.canary_logprobs])
    fault = first_message(config, other)
    assert isinstance(fault, Fault)
    assert fault.kind == FaultKind.CANARY


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {}),
        ("gpt_oss", {"kv_cache_memory_bytes": 2**22}),
        ("qwen3_vl", {"model_impl": "transformers", "dtype": "bfloat16"}),
        ("qwen2", {"kv_cache_memory_bytes": 2**20}),
        ("llava_next", {"dtype": "bfloat16"}),
        ("qwen3_vl", {"dtype": "float16"}),
        ("gemma4", {"dtype": "bfloat16"}),
        (SMOL_VLM, {}),
    ],
)
def test_the_footprint_is_what_an_engine_allocates(name, settings):
    config = config_of(name, **settings)
    fetch_weights(config.settings.model, config.target.folder, None)
    ready, (planned,) = first_message(config), Footprint.of(config).ranks
    assert planned.weights == pytest.approx(ready.weight_bytes, rel=0.05)
    assert planned.cache + planned.image_cache == pytest.approx(ready.cache_bytes, rel=0.05)
