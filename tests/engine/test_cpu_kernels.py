"""The compiled CPU kernels against plain torch."""

import os
import subprocess
import sys
from functools import partial

import numba
import pytest
import torch

from selfright.engine.device.forward_batch import Segment
from selfright.engine.kernels import choice, cpu
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.attention_check import check_backend, check_invariance
from selfright.engine.kernels.choice import choose_linear, fast_backends
from selfright.engine.kernels.cpu import linear, processor
from selfright.engine.kernels.cpu.attention import CompiledAttention
from selfright.engine.kernels.cpu.compiler import kernel
from selfright.engine.kernels.cpu.linear import CompiledLinear
from selfright.engine.kernels.cpu.pointwise import CompiledPointwise
from selfright.engine.kernels.kv_pool import CacheSpec
from selfright.engine.kernels.pointwise import Pointwise
from support.decoders import BATCHES, CPU, error_against_sdpa, spec_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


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


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_takes_caps_sinks_narrow_values_and_images_in_every_dtype(dtype):
    spec = CacheSpec(6, 2, 24, 0.3, None, 1.5, (0, 1, 2, -1, 5, 0.5), 40, has_bidirectional_images=True)
    check_backend(CompiledAttention, spec, 32, dtype, CPU)
    check_invariance(CompiledAttention, choose_linear("cpu", dtype, dtype), spec, 32, dtype, CPU)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(1, 1), (64, 33), (97, 2500)])
def test_a_product_equals_torchs_and_gives_back_its_weight(dtype, num_outputs, num_inputs):
    weight, bias, rows = (
        torch.randn(shape).to(dtype) for shape in [(num_outputs, num_inputs), num_outputs, (141, num_inputs)]
    )
    multiply = choose_linear("cpu", dtype, dtype).prepare(weight, bias)
    product = multiply(rows.float())
    wanted = torch.nn.functional.linear(rows.double(), weight.double(), bias.double())
    torch.testing.assert_close(product, wanted.float(), rtol=1e-5, atol=1e-3)
    assert all(torch.equal(multiply(rows[-count:].float()), product[-count:]) for count in range(1, 20))
    assert torch.equal(multiply.weight_rows(torch.arange(num_outputs)), weight)


def test_a_product_that_depends_on_its_batch_gives_way_to_the_next(monkeypatch, capsys):
    def prepare(weight, bias):
        multiply = CompiledLinear(weight, bias)
        return lambda rows: multiply(rows) * (1 + 2**-20 * (len(rows) == 1))

    monkeypatch.setattr(choice, "has_bfloat16_products", lambda: True)
    monkeypatch.setattr(linear, "BFLOAT16", linear.BFLOAT16._replace(prepare=prepare))
    choose = partial(choose_linear.__wrapped__, "cpu", torch.bfloat16, torch.bfloat16)
    assert choose() is linear.FLOAT32
    assert "depends on its batch" in capsys.readouterr().err
    monkeypatch.setattr(linear, "FLOAT32", linear.BFLOAT16)
    assert not choose().is_batch_invariant


@pytest.mark.skipif(not processor.HAS_AVX512, reason="the other tests take that path here")
def test_the_avx2_path():
    script = """
import torch
from selfright.engine.kernels import attention_check as check, choice, kv_pool
from selfright.engine.kernels.cpu import attention, microkernel

linear, spec = choice.choose_linear("cpu", torch.float32, torch.bfloat16), kv_pool.CacheSpec(6, 2, 64, 0.1)
layer = spec, 32, torch.float32, torch.device("cpu")
check.check_backend(attention.CompiledAttention, *layer)
check.check_invariance(attention.CompiledAttention, choice.TORCH, *layer)
print(choice.has_bfloat16_products(), microkernel.TILE_ROWS, linear.name)
"""
    env = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"False 6 compiled-float32\n"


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
