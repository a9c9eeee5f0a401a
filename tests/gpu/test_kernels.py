"""The real kernels against SDPA, and real graphs against eager passes."""

import pytest
import torch

from selfright.engine.device.forward_batch import ForwardBatch, Segment
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import check_backend, relative_error
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.cuda.attention import FlashAttention, TorchVarlenAttention
from selfright.engine.kernels.cuda.graphs import GraphCapturer
from selfright.engine.models.graphs import DecodeGraphs
from support.decoders import BATCHES, PAGE, decode_steps, error_against_sdpa, load, spec_of

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def as_in_an_engine(cuda):
    with torch.inference_mode():
        yield


def require(backend):
    if backend is not AttentionBackend and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the paged kernel needs an Ampere GPU or a newer one")
    if backend is FlashAttention:
        pytest.importorskip("flash_attn")


@pytest.mark.parametrize("backend", [FlashAttention, TorchVarlenAttention, AttentionBackend])
@pytest.mark.parametrize("heads", [(32, 8, 128), (9, 3, 64), (32, 8, 64), (8, 1, 128), (4, 4, 128)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.003), (torch.bfloat16, 0.02)])
def test_back_ends_equal_sdpa_on_the_cpu(cuda, backend, heads, dtype, tolerance):
    require(backend)
    check_backend(backend, spec_of(*heads), PAGE, dtype, cuda)  # it has the long batches
    for name, segments in BATCHES.items():
        for window in (None, 1, 24, 300):
            assert error_against_sdpa(backend, segments, window, heads, dtype, cuda) < tolerance, (
                name,
                window,
            )


@pytest.mark.parametrize("backend", [FlashAttention, TorchVarlenAttention])
@pytest.mark.parametrize(("name", "num_axes"), [("qwen2", 1), ("qwen3_vl", 3), ("mllama", 1)])
def test_graphs_equal_eager_passes(cuda, backend, name, num_axes):
    require(backend)
    model = load(name, backend, cuda, dtype="float16")[0]
    eager = decode_steps(model.run, model, num_axes)
    graphs = DecodeGraphs(model, max_rows=8, max_keys=64 * PAGE, max_image_keys=2 * PAGE)
    assert graphs.capture(KernelChecks(cuda))
    assert relative_error(decode_steps(graphs.run, model, num_axes), eager) < 0.02


def test_a_pass_never_waits_for_the_device(cuda):
    require(TorchVarlenAttention)
    model = load("llama", TorchVarlenAttention, cuda, dtype="float16")[0]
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
    ones = torch.ones(4, device=cuda)
    assert not KernelChecks(cuda).passes(
        "a graph that waits", lambda: GraphCapturer().capture(lambda: ones.sum().item())
    )
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert ones.sum().item() == 4
