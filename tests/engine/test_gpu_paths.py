"""How a CUDA engine chooses its kernels, captures graphs and sizes its cache, all run on the CPU."""

import sys
from unittest.mock import patch

import msgspec
import pytest
import torch

pytest.importorskip("triton")

from selfright.cli.launcher.conflicts import find_conflicts
from selfright.cli.launcher.loading import facts_for
from selfright.contract.faults import FaultKind
from selfright.contract.messages import Baseline
from selfright.contract.model import Capacity
from selfright.engine import main
from selfright.engine.checks.parity import check_parity
from selfright.engine.device.probe import Gpus
from selfright.engine.kernels import choice
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import check_backend, relative_error
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.choice import fast_backends
from selfright.engine.kernels.cpu.attention import CompiledAttention
from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.cuda.flash import FlashAttention
from selfright.engine.kernels.linear import LinearKernel
from selfright.engine.kernels.pointwise import Pointwise
from selfright.engine.models import graphs
from selfright.engine.models.graphs import DecodeGraphs, capture_graphs
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning.config import EngineConfig
from selfright.engine.planning.sizing import empty_capacity
from selfright.engine.profiling import cuda_cache_bytes
from support import decoders, pretend_gpu
from support.decoders import BATCHES, CPU, PAGE, config_of, decode_steps, error_against_sdpa, load, spec_of
from support.engine_start import first_message
from support.pretend_gpu import Quick

GIB = 2**30


class Spare(Quick):
    name = "spare"
    metadata = FlashAttention.metadata  # so that it still works when a test breaks Quick's


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", pretend_gpu.flash_attn_module())
    with torch.inference_mode(), pretend_gpu.cuda_paths([Quick, Spare]):
        yield


def on_cuda(config, card_bytes=40 * GIB):
    return EngineConfig(config.settings, config.target, None, "cuda", Gpus([card_bytes]))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("window", [None, 1, 24])
def test_calls_to_flash_attn_equal_sdpa(batch, window):
    assert error_against_sdpa(FlashAttention, BATCHES[batch], window, (6, 2, 16), torch.float16, CPU) < 2e-3


def test_pages_are_large_only_for_flash_attn(monkeypatch):
    config = on_cuda(config_of("llama"))
    spec = spec_of(8, 2, 8)._replace(soft_cap=1.5)
    check_backend(Quick, spec, config.page_size, config.dtype, CPU)
    with pytest.raises(AssertionError, match="multiple of 256"):
        check_backend(Quick, spec, 32, config.dtype, CPU)
    assert config.changed(batch_invariant=True).page_size == 32
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert config.changed().page_size == 32


def test_back_ends_are_offered_only_where_they_can_work(monkeypatch):
    assert fast_backends("cuda", torch.bfloat16) == [FlashAttention, TritonAttention]
    assert fast_backends("cuda", torch.float32) == []
    assert fast_backends("cpu", torch.float32) == [CompiledAttention]
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert fast_backends("cuda", torch.float16) == [TritonAttention]


def test_a_model_on_flash_attn_equals_transformers():
    check_parity(*load("mistral", FlashAttention, dtype="float16"))


class IgnoresWindows(Quick):
    def attend(self, layer, metadata, queries):
        return super().attend(0, metadata, queries)


class ForgetsLongContexts(Quick):
    long_context = 16 * PAGE

    def metadata(self, segments, max_keys=None):
        metadata = super().metadata(segments, max_keys)
        metadata.page_table[:, 8:] = 0
        return metadata


class MixesUpSequences(Quick):
    def attend(self, layer, metadata, queries):
        attended = super().attend(layer, metadata, queries)
        return attended.roll(1, 0) if metadata.max_queries > 1 and len(metadata.page_table) > 1 else attended


class DropsTheResidual(Quick):
    class Wrong(Pointwise):
        def add_norm(self, rows, update, weight, epsilon):
            return self.norm(rows + update, weight, epsilon)

    pointwise = Wrong()


@pytest.mark.parametrize(
    ("offered", "chosen", "fault"),
    [
        ([IgnoresWindows, Spare], Spare, "attention"),
        ([ForgetsLongContexts], AttentionBackend, "attention"),
        ([MixesUpSequences], AttentionBackend, "attention"),
        ([DropsTheResidual], AttentionBackend, "the residual"),
    ],
)
def test_a_wrong_kernel_is_passed_over_with_a_warning(capsys, offered, chosen, fault):
    with pretend_gpu.cuda_paths(offered):
        specs = [spec_of(4, 2, 16)]
        assert choice.choose_backend(specs, PAGE, torch.float16, KernelChecks(CPU), None) is chosen
    (warning,) = capsys.readouterr().err.splitlines()
    assert "quick attention failed" in warning
    assert f"{fault} differs" in warning


def test_a_restart_spends_no_time_on_the_longest_contexts():
    baseline = Baseline(Capacity(PAGE, 8), [], attention_backend="quick")
    with pretend_gpu.cuda_paths([ForgetsLongContexts]):
        chosen = choice.choose_backend([spec_of(4, 2, 16)], PAGE, torch.float16, KernelChecks(CPU), baseline)
    assert chosen is ForgetsLongContexts


def test_a_kernel_without_sinks_is_not_used_for_a_model_with_them():
    specs = [spec_of(4, 2, 16)._replace(sinks=(-9.0,) * 4)]
    assert choice.choose_backend(specs, PAGE, torch.float16, KernelChecks(CPU), None) is AttentionBackend


def test_a_path_that_failed_on_another_rank_is_not_taken():
    assert KernelChecks(CPU).passes("a path", lambda: None)
    assert not KernelChecks(CPU, min_over_ranks=lambda own: min(own, 0)).passes("a path", lambda: None)


def test_a_check_that_loses_the_device_ends_the_engine():
    def lose_device():
        error = torch.AcceleratorError("an illegal memory access was encountered")
        error.error_code = 700
        raise error

    with pytest.raises(torch.AcceleratorError):
        KernelChecks(CPU).passes("a path", lose_device)


@pytest.mark.parametrize(("name", "num_axes"), [("qwen2", 1), ("qwen3_vl", 3), ("mllama", 1)])
def test_padded_replays_equal_eager_passes(name, num_axes, monkeypatch):
    model = load(name, Quick, dtype="float16")[0]
    eager = decode_steps(model.run, model, num_axes)
    model.cache.attention.pool.storage[2:] = torch.nan
    replays = DecodeGraphs(model, max_rows=8, max_keys=3 * PAGE, max_image_keys=2 * PAGE)
    assert replays.capture(KernelChecks(CPU))

    eager_sizes, run = [], model.run
    monkeypatch.setattr(
        model, "run", lambda *arguments: eager_sizes.append(len(arguments[1])) or run(*arguments)
    )
    assert relative_error(decode_steps(replays.run, model, num_axes), eager) < 0.01
    assert eager_sizes == [311], "only the prompts should run eagerly"


def test_a_later_engine_captures_each_graph_at_its_first_use(monkeypatch):
    config = on_cuda(config_of("mllama")).changed(max_num_seqs=32)
    model = load("mllama", Quick, dtype="float16")[0]
    eager = decode_steps(model.run, model)
    sizes, capture = [], pretend_gpu.GraphCapturer.capture
    monkeypatch.setattr(
        pretend_gpu.GraphCapturer,
        "capture",
        lambda self, compute: sizes.append(len(compute.__self__._inputs)) or capture(self, compute),
    )
    baseline = Baseline(Capacity(PAGE, 8, 4, config.cross_slots_per_image), [], Quick.name, True)
    later = capture_graphs(config, Models(model, None), baseline.capacity, KernelChecks(CPU), baseline)
    assert sizes == []
    assert relative_error(decode_steps(later.target.run, model), eager) < 0.01
    assert sizes == [8, 4, 1]


class Refuses:
    def capture(self, compute):
        raise RuntimeError("operation not permitted when stream is capturing")


class ReplaysNothing:
    def capture(self, compute):
        output = compute()
        return lambda: output


@pytest.mark.parametrize("capturer", [Refuses, ReplaysNothing])
def test_graphs_that_fail_give_way_to_eager_passes(capturer, monkeypatch, capsys):
    monkeypatch.setattr(graphs, "GraphCapturer", capturer)
    model = load("llama", Quick, dtype="float16")[0]
    replays = DecodeGraphs(model, max_rows=8, max_keys=3 * PAGE, max_image_keys=0)
    assert not replays.capture(KernelChecks(CPU))
    assert capsys.readouterr().err.count("CUDA graphs failed") == 1
    assert torch.equal(decode_steps(replays.run, model), decode_steps(model.run, model))


@pytest.mark.parametrize("is_eager", [False, True])
def test_enforce_eager_turns_graphs_off(is_eager):
    config = on_cuda(config_of("llama")).changed(max_num_seqs=2, enforce_eager=is_eager)
    models = Models(load("llama", Quick, dtype="float16")[0], None)
    captured = capture_graphs(config, models, empty_capacity(config), KernelChecks(CPU), None)
    assert (captured is None) == is_eager


def out_of_memory(*_):
    raise torch.OutOfMemoryError("another program holds the memory")


@pytest.fixture
def served_as_on_cuda(monkeypatch):
    """A config whose engines start in this process and take the paths of a CUDA one."""
    monkeypatch.setattr(main, "claim", lambda *_: CPU)
    monkeypatch.setattr(EngineConfig, "page_size", PAGE)
    return config_of("llama", dtype="float16", max_num_seqs=2, kv_cache_memory_bytes=2**22)


CHECKS = [(Quick, "metadata"), (pretend_gpu.GraphCapturer, "capture")]


@pytest.mark.parametrize("check", CHECKS, ids=["attention", "graphs"])
def test_a_passing_lack_of_memory_fails_a_restart_and_does_not_slow_it(served_as_on_cuda, check):
    first = first_message(served_as_on_cuda)
    assert first.description == "cpu, float16, quick, CUDA graphs"
    with patch.object(*check, out_of_memory):
        assert first_message(served_as_on_cuda, first.baseline).kind == FaultKind.OOM
    assert first_message(served_as_on_cuda, first.baseline) == first


@pytest.mark.parametrize(("check", "paths"), list(zip(CHECKS, ["spare, CUDA graphs", "quick"], strict=True)))
def test_a_restart_takes_no_path_that_the_first_engine_passed_over(served_as_on_cuda, check, paths):
    with patch.object(*check, out_of_memory):
        first = first_message(served_as_on_cuda)
    assert first.description == f"cpu, float16, {paths}"
    assert first_message(served_as_on_cuda, first.baseline) == first


def test_a_draft_whose_graphs_fail_leaves_every_engine_eager(served_as_on_cuda, monkeypatch):
    settings = msgspec.structs.replace(
        served_as_on_cuda.settings, speculative_model=served_as_on_cuda.settings.model
    )
    config, outcomes = EngineConfig.read(settings), [True, False]
    monkeypatch.setattr(DecodeGraphs, "capture", lambda *_: outcomes.pop(0))
    first = first_message(config)
    assert (outcomes, first.baseline.has_cuda_graphs) == ([], False)
    assert first_message(config, first.baseline) == first


def test_a_machine_without_the_first_engines_back_end_says_so(served_as_on_cuda):
    baseline = first_message(served_as_on_cuda).baseline
    with pretend_gpu.cuda_paths([Spare]):
        assert "quick attention, which is not available" in first_message(served_as_on_cuda, baseline).message


@pytest.mark.parametrize(
    ("device", "settings", "cure"),
    [
        ("cpu", {"tensor_parallel_size": 4}, None),
        ("cuda", {"dtype": "float32"}, "--dtype auto"),
        ("cuda", {"tensor_parallel_size": 4}, "--tensor-parallel-size 2"),
        ("cuda", {"tensor_parallel_size": 2}, None),
    ],
)
def test_batch_invariance_is_refused_where_it_would_not_hold(device, settings, cure):
    base = config_of("llama")
    config = EngineConfig(base.settings, base.target, None, device, Gpus([40 * GIB] * 4))
    config = config.changed(batch_invariant=True, **settings)
    errors = [each.message for each in find_conflicts(facts_for(config), config) if each.is_fatal]
    assert [cure in error for error in errors] == ([True] if cure else [])


def test_a_product_that_depends_on_its_batch_stops_a_batch_invariant_start(served_as_on_cuda, monkeypatch):
    def prepare(weight, bias):
        return lambda rows: rows @ weight.T * (1.002 if len(rows) == 1 else 1)

    monkeypatch.setattr(EngineConfig, "page_size", 32)
    monkeypatch.setattr(decoders, "choose_linear", lambda *_, **__: LinearKernel("varying", prepare, True))
    monkeypatch.setattr(choice, "check_backend", lambda *_, **__: None)  # tested elsewhere, and slow
    with pretend_gpu.cuda_paths([Quick, TritonAttention]):
        refusal = first_message(served_as_on_cuda.changed(batch_invariant=True))
    assert "--batch-invariant" in refusal.message
    assert "depends on its batch" in refusal.message


def pretend_card(monkeypatch, others_bytes):
    """The allocator's counters on a 40 GiB card, where weights take 10 GiB and a step 3 GiB more."""
    counters = {
        "memory_reserved": 10 * GIB,
        "max_memory_reserved": 13 * GIB,
        "mem_get_info": (29 * GIB - others_bytes, 40 * GIB),
    }
    for name in ("empty_cache", "reset_peak_memory_stats", "synchronize", *counters):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: counters.get(name))


@pytest.mark.parametrize(
    ("name", "utilization", "others_gib", "cache_gib"),
    [("mllama", 0.9, 0, 22.25), ("qwen3_vl", 0.5, 18, 6.25), ("llava_next", 0.9, 18, 8)],
)
def test_the_cache_gets_what_the_costliest_step_leaves(name, utilization, others_gib, cache_gib, monkeypatch):
    pretend_card(monkeypatch, others_gib * GIB)
    config = on_cuda(config_of(name)).changed(
        max_model_len=300, max_num_batched_tokens=400, gpu_memory_utilization=utilization, enforce_eager=True
    )
    on_cpu = config_of(name, dtype="float16")
    weights = Weights.load(on_cpu, map_checkpoint(on_cpu.target.family, on_cpu.target.folder), None, 0, CPU)
    rows = {}
    for part, method in ((weights.tower, "encode"), (weights.target, "run"), (weights.target, "logits")):
        monkeypatch.setattr(part, method, counting(getattr(part, method), rows))
    models = Models.allocate(weights, Quick, empty_capacity(config))
    assert cuda_cache_bytes(config, models, weights.tower, is_leader=True) == cache_gib * GIB
    image_rows = config.cross_slots_per_image or config.target.costliest_image.num_tokens
    assert rows == {"encode": image_rows, "run": 400, "logits": 256}


def counting(method, rows):
    def counted(*arguments):
        result = method(*arguments)
        rows[method.__name__] = len(result[0] if isinstance(result, list) else result)
        return result

    return counted
