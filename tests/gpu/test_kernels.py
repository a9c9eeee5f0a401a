"""The real kernels against plain torch, and real graphs against eager passes.

If the `cuda` fixture gives the CPU, as in a rehearsal, Triton's interpreter runs the smaller cases.
"""

import contextlib

import pytest
import torch

pytest.importorskip("triton")

from selfright.engine.device.forward_batch import ForwardBatch, Segment
from selfright.engine.device.probe import claim
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import check_backend, check_invariance, relative_error
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.cuda.flash import FlashAttention
from selfright.engine.kernels.cuda.graphs import GraphCapturer
from selfright.engine.kernels.cuda.linear import INVARIANT
from selfright.engine.models.graphs import DecodeGraphs
from support.decoders import BATCHES, PAGE, decode_steps, error_against_sdpa, load, spec_of
from support.kernel_checks import (
    TOLERANCES,
    UNLIKE_LAYERS,
    PagedSequence,
    check_attention,
    check_linear,
    check_replay_is_exact,
    check_unlike_layers,
)
from support.pretend_gpu import cuda_paths

pytestmark = pytest.mark.gpu

LLAMA_8B, SMALL = (32, 8, 128), (3, 1, 64)
# Each pair is a kernel to compile, which takes some seconds.
LAYERS = [
    (SMALL, torch.float16),
    (LLAMA_8B, torch.bfloat16),
    (LLAMA_8B, torch.float16),
    ((28, 4, 128), torch.bfloat16),
    ((4, 4, 80), torch.bfloat16),
    ((8, 4, 256), torch.bfloat16),
    ((8, 1, 512), torch.bfloat16),
]


@pytest.fixture(autouse=True)
def as_in_an_engine(cuda):
    if cuda.type == "cuda":
        claim("cuda", cuda.index, 1)
    with torch.inference_mode(), cuda_paths() if cuda.type == "cpu" else contextlib.nullcontext():
        yield


def require(device, backend=TritonAttention, *, is_small=False):
    if device.type == "cpu":
        if not is_small or backend is FlashAttention:
            pytest.skip("needs a card, and not the interpreter")
    elif backend is not AttentionBackend and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the paged kernels need an Ampere GPU or a newer one")
    if backend is FlashAttention:
        pytest.importorskip("flash_attn")


@pytest.mark.parametrize(("heads", "dtype"), LAYERS, ids=str)
def test_the_triton_kernels_pass_the_start_up_checks(cuda, heads, dtype):
    require(cuda, is_small=heads == SMALL)
    check_backend(TritonAttention, spec_of(*heads), 32, dtype, cuda)
    check_invariance(TritonAttention, INVARIANT, spec_of(*heads), 32, dtype, cuda)


@pytest.mark.parametrize(("heads", "dtype"), LAYERS, ids=str)
def test_attention_is_right_and_has_the_same_bits_in_any_step(cuda, heads, dtype):
    require(cuda, is_small=heads == SMALL)
    length = max(150, TritonAttention.long_context - 100)
    for window in (None, 1, length // 2):
        check_attention(spec_of(*heads, window), length, 32, dtype, cuda)


def test_soft_caps_and_sinks(cuda):
    require(cuda, is_small=True)
    spec = spec_of(*SMALL)._replace(soft_cap=1.5, sinks=(3.0, -1.0, 8.0))
    check_attention(spec, 150 if cuda.type == "cpu" else 700, 32, torch.float16, cuda)


def test_layers_that_differ_in_every_way(cuda):
    require(cuda)
    check_unlike_layers(TritonAttention, UNLIKE_LAYERS, torch.float16, cuda)


def test_programs_that_share_a_decode_never_read_a_stale_split(cuda):
    """They meet through an atomic counter. The interpreter runs them in turn, so it cannot show a race."""
    require(cuda)
    sequence = PagedSequence(TritonAttention, spec_of(*LLAMA_8B), 5000, 32, torch.bfloat16, cuda)
    attention, start = sequence.attention, 5000 - 24
    decodes = attention.metadata([Segment(sequence.pages, at, at + 1) for at in range(start, 5000)])
    prompt = attention.metadata([Segment(sequence.pages, start, 5000)])
    for _ in range(500):
        queries = torch.randn(24, 32, 128, dtype=torch.bfloat16, device=cuda)
        assert torch.equal(attention.attend(0, decodes, queries), attention.attend(0, prompt, queries))


@pytest.mark.parametrize("sizes", [(70, 150, 70), (1100, 4096, 1000)], ids=str)
def test_the_invariant_product(cuda, sizes):
    require(cuda, is_small=sizes[0] < 100)
    check_linear(*sizes, torch.float16, cuda)


@pytest.mark.parametrize("backend", [FlashAttention, AttentionBackend])
@pytest.mark.parametrize(("heads", "dtype"), LAYERS[:4], ids=str)
def test_the_other_back_ends_equal_sdpa_on_the_cpu(cuda, backend, heads, dtype):
    require(cuda, backend, is_small=heads == SMALL)
    check_backend(backend, spec_of(*heads), PAGE, dtype, cuda)  # it has the long batches
    for name, segments in BATCHES.items():
        for window in (None, 1, 24, 300):
            error = error_against_sdpa(backend, segments, window, heads, dtype, cuda)
            assert error < TOLERANCES[dtype], (name, window)


@pytest.mark.parametrize("backend", [TritonAttention, FlashAttention])
@pytest.mark.parametrize(("name", "num_axes"), [("qwen2", 1), ("qwen3_vl", 3), ("mllama", 1)])
def test_graphs_equal_eager_passes(cuda, backend, name, num_axes):
    require(cuda, backend)
    model = load(name, backend, cuda, dtype="float16")[0]
    eager = decode_steps(model.run, model, num_axes)
    graphs = DecodeGraphs(model, max_rows=8, max_keys=64 * PAGE, max_image_keys=2 * PAGE)
    assert graphs.capture(KernelChecks(cuda))
    assert relative_error(decode_steps(graphs.run, model, num_axes), eager) < 0.02


@pytest.mark.parametrize("name", ["qwen3", "mllama"])
def test_a_batch_invariant_model_replays_its_decodes_bit_for_bit(cuda, name):
    require(cuda, is_small=name == "qwen3")
    check_replay_is_exact(name, "float16", cuda)


def test_a_pass_never_waits_for_the_device(cuda):
    require(cuda)
    model = load("llama", TritonAttention, cuda, 32, dtype="float16")[0]
    graphs = DecodeGraphs(model, max_rows=8, max_keys=PAGE, max_image_keys=0)
    assert graphs.capture(KernelChecks(cuda))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for start, stop in ((0, 20), (20, 21)):
            batch = ForwardBatch(
                [Segment([2], start, stop)], [list(range(start, stop))], [] if start else [2]
            )
            logits = model.logits(graphs.run(batch, model.embed([100] * (stop - start))))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


def test_the_device_outlives_a_capture_that_fails(cuda):
    require(cuda, AttentionBackend)
    ones = torch.ones(4, device=cuda)
    assert not KernelChecks(cuda).passes(
        "a graph that waits", lambda: GraphCapturer().capture(lambda: ones.sum().item())
    )
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert ones.sum().item() == 4
