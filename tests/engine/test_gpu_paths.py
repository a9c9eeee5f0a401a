"""The CUDA back ends and graphs, run on the CPU against stand-ins that keep the real ones' rules."""

import sys
from unittest.mock import patch

import msgspec
import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from selfright.contract.faults import FaultKind
from selfright.engine import main
from selfright.engine.checks.parity import check_parity
from selfright.engine.device.probe import Gpus
from selfright.engine.kernels import choice
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import KernelError, check_backend, relative_error
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.choice import fast_backends
from selfright.engine.kernels.cpu.attention import CompiledAttention
from selfright.engine.kernels.cuda import attention as varlen
from selfright.engine.kernels.cuda.attention import FlashAttention, TorchVarlenAttention
from selfright.engine.models import graphs
from selfright.engine.models.graphs import DecodeGraphs, capture_graphs
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning.config import EngineConfig
from selfright.engine.planning.sizing import empty_capacity
from selfright.engine.profiling import cuda_cache_bytes
from support import pretend_gpu
from support.decoders import BATCHES, CPU, PAGE, config_of, decode_steps, error_against_sdpa, load, spec_of
from support.engine_start import first_message

KERNELS = [FlashAttention, TorchVarlenAttention]
GIB = 2**30


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    pretend_gpu.install_torch_kernel()
    monkeypatch.setitem(sys.modules, "flash_attn", pretend_gpu.flash_attn_module())
    monkeypatch.setattr(graphs, "GraphCapturer", pretend_gpu.GraphCapturer)
    with torch.inference_mode():
        yield


def on_cuda(config, card_bytes=40 * GIB):
    return EngineConfig(config.settings, config.target, None, "cuda", Gpus([card_bytes]))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("window", [None, 1, 24])
@pytest.mark.parametrize("heads", [(6, 2, 16), (2, 2, 16)], ids=["grouped", "ungrouped"])
def test_kernel_calls_equal_sdpa(backend, batch, window, heads):
    assert error_against_sdpa(backend, BATCHES[batch], window, heads, torch.float16, CPU) < 2e-3


def test_keys_are_still_split_where_that_is_safe(monkeypatch):
    asked = []

    def spy(*arguments, **options):
        asked.append(options["num_splits"])
        return varlen_attn(*arguments, **options)

    monkeypatch.setattr(varlen, "varlen_attn", spy)
    error_against_sdpa(TorchVarlenAttention, BATCHES["decode"], None, (6, 2, 16), torch.float16, CPU)
    assert asked == [None]


# With the first heads, those of Llama 3.2 1B, the kernel splits only long contexts.
@pytest.mark.parametrize("heads", [(32, 8, 64), (28, 4, 128), (9, 3, 64), (4, 4, 128)])
def test_the_check_finds_a_kernel_that_splits_keys_wrongly(heads, monkeypatch):
    def left_to_choose(*arguments, **options):
        return varlen_attn(*arguments, **options | {"num_splits": None})

    spec = spec_of(*heads)
    check_backend(TorchVarlenAttention, spec, PAGE, torch.float16, CPU)
    monkeypatch.setattr(varlen, "varlen_attn", left_to_choose)
    with pytest.raises(KernelError, match="differ from plain attention"):
        check_backend(TorchVarlenAttention, spec, PAGE, torch.float16, CPU)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_cuda_servers_pages_and_dtype_suit_the_kernel(backend):
    config = on_cuda(config_of("llama"))
    spec = spec_of(8, 2, 8)
    check_backend(backend, spec, config.page_size, config.dtype, CPU)
    with pytest.raises(AssertionError, match="multiple of 256"):
        check_backend(backend, spec, 32, config.dtype, CPU)
    with pytest.raises(AssertionError, match="half precision"):
        check_backend(backend, spec, config.page_size, torch.float32, CPU)


def test_back_ends_are_offered_only_where_they_can_work(monkeypatch):
    assert fast_backends("cuda", torch.bfloat16) == KERNELS
    assert fast_backends("cuda", torch.float32) == []
    assert fast_backends("cpu", torch.float32) == [CompiledAttention]
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert fast_backends("cuda", torch.float16) == [TorchVarlenAttention]


@pytest.mark.parametrize("name", ["mistral", "mllama"])
@pytest.mark.parametrize("backend", KERNELS)
def test_a_model_on_the_kernel_equals_transformers(name, backend):
    check_parity(*load(name, backend, dtype="float16"))


class IgnoresWindows(TorchVarlenAttention):
    name = "careless"

    def _call(self, layer, queries, metadata, window_size):
        return super()._call(layer, queries, metadata, (-1, 0))


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [([IgnoresWindows, *KERNELS], FlashAttention), ([IgnoresWindows], AttentionBackend)],
)
def test_a_wrong_kernel_is_passed_over_with_a_warning(monkeypatch, capsys, offered, chosen):
    monkeypatch.setattr(choice, "fast_backends", lambda *_: offered)
    assert choice.choose_backend([spec_of(4, 2, 16)], PAGE, torch.float16, KernelChecks(CPU), None) is chosen
    (warning,) = capsys.readouterr().err.splitlines()
    assert "careless attention failed" in warning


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
    model = load(name, TorchVarlenAttention, dtype="float16")[0]
    eager = decode_steps(model.run, model, num_axes)
    model.cache.attention.pool.storage[:, :, 2:] = torch.nan
    replays = DecodeGraphs(model, max_rows=8, max_keys=3 * PAGE, max_image_keys=2 * PAGE)
    assert replays.capture(KernelChecks(CPU))

    eager_sizes, run = [], model.run
    monkeypatch.setattr(
        model, "run", lambda *arguments: eager_sizes.append(len(arguments[1])) or run(*arguments)
    )
    assert relative_error(decode_steps(replays.run, model, num_axes), eager) < 0.01
    assert eager_sizes == [311], "only the prompts should run eagerly"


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
    model = load("llama", TorchVarlenAttention, dtype="float16")[0]
    replays = DecodeGraphs(model, max_rows=8, max_keys=3 * PAGE, max_image_keys=0)
    assert not replays.capture(KernelChecks(CPU))
    assert capsys.readouterr().err.count("CUDA graphs failed") == 1
    assert torch.equal(decode_steps(replays.run, model), decode_steps(model.run, model))


@pytest.mark.parametrize("is_eager", [False, True])
def test_enforce_eager_turns_graphs_off(is_eager):
    config = on_cuda(config_of("llama")).changed(max_num_seqs=2, enforce_eager=is_eager)
    models = Models(load("llama", TorchVarlenAttention, dtype="float16")[0], None)
    captured = capture_graphs(config, models, empty_capacity(config), KernelChecks(CPU), None)
    assert (captured is None) == is_eager


def out_of_memory(*_):
    raise torch.OutOfMemoryError("another program holds the memory")


@pytest.fixture
def served_as_on_cuda(monkeypatch):
    """A config whose engines start in this process and take the paths of a CUDA one."""
    monkeypatch.setattr(main, "claim", lambda *_: CPU)
    monkeypatch.setattr(choice, "fast_backends", lambda *_: KERNELS)
    monkeypatch.setattr(EngineConfig, "page_size", PAGE)
    return config_of("llama", dtype="float16", max_num_seqs=2, kv_cache_memory_bytes=2**22)


CHECKS = [(FlashAttention, "_call"), (pretend_gpu.GraphCapturer, "capture")]


@pytest.mark.parametrize("check", CHECKS, ids=["attention", "graphs"])
def test_a_passing_lack_of_memory_fails_a_restart_and_does_not_slow_it(served_as_on_cuda, check):
    first = first_message(served_as_on_cuda)
    assert first.description == "cpu, float16, flash-attn, CUDA graphs"
    with patch.object(*check, out_of_memory):
        assert first_message(served_as_on_cuda, first.baseline).kind == FaultKind.OOM
    assert first_message(served_as_on_cuda, first.baseline) == first


@pytest.mark.parametrize(
    ("check", "paths"), list(zip(CHECKS, ["torch varlen, CUDA graphs", "flash-attn"], strict=True))
)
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


def test_a_machine_without_the_first_engines_back_end_says_so(served_as_on_cuda, monkeypatch):
    baseline = first_message(served_as_on_cuda).baseline
    monkeypatch.setattr(choice, "fast_backends", lambda *_: [TorchVarlenAttention])
    assert (
        "flash-attn attention, which is not available" in first_message(served_as_on_cuda, baseline).message
    )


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
    models = Models.allocate(weights, TorchVarlenAttention, empty_capacity(config))
    assert cuda_cache_bytes(config, models, weights.tower, is_leader=True) == cache_gib * GIB
    image_rows = config.cross_slots_per_image or config.target.costliest_image.num_tokens
    assert rows == {"encode": image_rows, "run": 400, "logits": 256}


def counting(method, rows):
    def counted(*arguments):
        result = method(*arguments)
        rows[method.__name__] = len(result[0] if isinstance(result, list) else result)
        return result

    return counted
