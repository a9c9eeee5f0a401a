"""The compiled CPU kernels against plain torch."""

import numba
import pytest
import torch

from selfright.engine.device.forward_batch import Segment
from selfright.engine.kernels import cpu
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.choice import fast_backends
from selfright.engine.kernels.cpu.attention import CompiledAttention
from selfright.engine.kernels.cpu.compiler import kernel
from selfright.engine.kernels.cpu.pointwise import CompiledPointwise
from selfright.engine.kernels.pointwise import Pointwise
from support.decoders import BATCHES, CPU, error_against_sdpa, spec_of


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("window", [None, 1, 23])
@pytest.mark.parametrize("heads", [(9, 3, 64), (1, 1, 6), (4, 4, 128)])
def test_attention_equals_sdpa(batch, window, heads):
    assert error_against_sdpa(CompiledAttention, BATCHES[batch], window, heads, torch.float32, CPU) < 1e-5


@pytest.mark.parametrize("num_rows", [1, 2, 37])
@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_norms_and_gates_equal_torchs(num_rows, scale):
    rows, weight = scale * torch.randn(num_rows, 202), torch.randn(202)
    for work in (lambda ops: ops.norm(rows, weight, 1e-5), lambda ops: ops.gate(rows)):
        torch.testing.assert_close(work(CompiledPointwise()), work(Pointwise()), rtol=2e-6, atol=1e-18)


def test_gelu_equals_torchs():
    rows = torch.linspace(-30, 30, 6 * 1001).view(2, 3, -1)
    torch.testing.assert_close(CompiledPointwise().gelu_tanh(rows.clone()), Pointwise().gelu_tanh(rows))


def stored_and_attended(backend, heads):
    attention = backend.with_new_pool([spec_of(4, 2, 16)], 3, 32, torch.float32, CPU)
    pool, pointwise = attention.pool, CompiledPointwise() if backend is CompiledAttention else Pointwise()
    pool.clear([0, 1, 2])
    segments = [Segment([2, 0], 0, 40), Segment([1], 0, 3)]
    rotation = torch.polar(torch.ones(43, 1, 8), torch.arange(43 * 8.0).view(43, 1, 8))
    queries = pointwise.rope_and_store(heads.clone(), rotation, pool, 0, pool.locate(segments).unbind())
    return queries, pool.keys[0], pool.values[0], attention.attend(0, attention.metadata(segments), queries)


@pytest.mark.parametrize("scale", [1, 8])
def test_heads_are_rotated_and_stored_as_by_torch(scale):
    heads = scale * torch.randn(43, 8, 16)
    torch.testing.assert_close(
        stored_and_attended(CompiledAttention, heads),
        stored_and_attended(AttentionBackend, heads),
        rtol=1e-4,
        atol=1e-3,
    )


@pytest.mark.parametrize("spoiled_head", [0, 4, 6], ids=["query", "key", "value"])
def test_nan_shows_in_its_own_sequence_and_in_no_other(spoiled_head):
    heads = torch.randn(43, 8, 16)
    heads[39, spoiled_head, 5] = torch.nan
    attended = stored_and_attended(CompiledAttention, heads)[-1]
    assert attended[39].isnan().any()
    assert attended[40:].isfinite().all()
    assert CompiledPointwise().gate(torch.tensor([[torch.nan, 1]])).isnan().all()


def test_kernels_that_do_not_compile_leave_the_plain_path(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "_compile", cpu._compile.__wrapped__)
    monkeypatch.setattr(cpu, "importlib", type("Broken", (), {"import_module": lambda *_: 1 / 0}))
    assert fast_backends("cpu", torch.float32) == []
    assert "a slower path is used. ZeroDivisionError" in capsys.readouterr().err


def test_a_kernel_whose_kept_code_is_damaged_is_compiled_again(monkeypatch, tmp_path):
    def double(numbers):
        numbers[0] *= 2

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernel("f4[::1]")(double)
    (kept,) = tmp_path.rglob("*.nbc")
    kept.write_bytes(kept.read_bytes()[:100])
    numbers = torch.ones(1)
    kernel("f4[::1]")(double)(numbers.numpy())
    assert numbers.item() == 2
