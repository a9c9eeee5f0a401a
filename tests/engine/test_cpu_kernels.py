"""The compiled CPU kernels against plain torch."""

import operator
import os
import subprocess
import sys
from functools import partial
from itertools import pairwise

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
from selfright.engine.kernels.cpu.tower_attention import TowerAttention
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
@pytest.mark.parametrize(("head_dim", "value_dim"), [(24, 40), (96, 32)], ids=["odd widths", "fit for AMX"])
def test_attention_takes_caps_sinks_narrow_values_and_images_in_every_dtype(dtype, head_dim, value_dim):
    spec = CacheSpec(
        6, 2, head_dim, 0.3, None, 1.5, (0, 1, 2, -1, 5, 0.5), value_dim, has_bidirectional_images=True
    )
    check_backend(CompiledAttention, spec, 32, dtype, CPU)
    check_invariance(CompiledAttention, choose_linear("cpu", dtype, dtype), spec, 32, dtype, CPU)


@pytest.mark.parametrize("window", [None, 5, 300])
def test_bfloat16_attention_has_the_same_bits_in_any_chunks_and_ignores_slots_that_it_does_not_see(window):
    length, pages = 601, torch.randperm(19).tolist()
    spec = CacheSpec(6, 2, 64, 0.3, window)
    keys, values, queries = (torch.randn(length, count, 64).bfloat16().float() for count in (2, 2, 6))

    def attend(backend, dtype, start, stop):
        attention = backend.with_new_pool([spec], len(pages), 32, dtype, CPU)
        attention.pool.storage.fill_(torch.nan if backend is CompiledAttention else 0)
        first = max(start + 1 - (window or length), 0)
        slots = attention.pool.locate([Segment(pages, first, stop)]).unbind()
        attention.pool.write(0, slots, keys[first:stop], values[first:stop])
        return attention.attend(0, attention.metadata([Segment(pages, start, stop)]), queries[start:stop])

    whole = attend(CompiledAttention, torch.bfloat16, 0, length)
    torch.testing.assert_close(whole, attend(AttentionBackend, torch.float32, 0, length), rtol=0, atol=0.04)
    for start, stop in pairwise([0, 1, 2, 31, 33, 44, 255, 256, 257, 400, 511, 600, length]):
        assert torch.equal(attend(CompiledAttention, torch.bfloat16, start, stop), whole[start:stop])


@pytest.mark.parametrize("shape", [(1, 2, 64, 64), (3, 4, 45, 72)])
def test_a_towers_attention_equals_sdpa_and_leaves_masks_to_it(shape):
    sdpa, parts = torch.nn.functional.scaled_dot_product_attention, torch.randn(3, *shape).unbind()
    mask = torch.rand(shape[2], shape[2]) < 0.8
    with TowerAttention():
        plain, masked, alone = (
            sdpa(*parts),
            sdpa(*parts, attn_mask=mask),
            sdpa(*(each[-1:] for each in parts)),
        )
    assert 0 < (plain - sdpa(*parts)).abs().max() < 0.02
    assert torch.equal(alone, plain[-1:])
    assert torch.equal(masked, sdpa(*parts, attn_mask=mask))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("multiply", [torch.matmul, operator.matmul], ids=["matmul", "@"])
def test_a_towers_own_products_have_the_same_bits_on_any_threads(dtype, multiply):
    weights, patches = torch.randn(1, 2520, 280).mT, torch.randn(1, 2520, 768)  # as Gemma 4 pools an image
    products = []
    for count in (1, 2, 4):
        torch.set_num_threads(count)
        with choice.choose_tower_functions("cpu", dtype):
            products.append(multiply(weights, patches))
        assert torch.get_num_threads() == count
    assert all(torch.equal(each, products[0]) for each in products)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_outputs", "num_inputs"), [(1, 1), (64, 33), (97, 2500)])
def test_a_product_equals_torchs_and_gives_back_its_weight(dtype, num_outputs, num_inputs):
    weight, bias, rows = (
        torch.randn(shape).to(dtype) for shape in [(num_outputs, num_inputs), num_outputs, (301, num_inputs)]
    )
    multiply = choose_linear("cpu", dtype, dtype).prepare(weight, bias)
    product = multiply(rows.float())
    wanted = torch.nn.functional.linear(rows.double(), weight.double(), bias.double())
    torch.testing.assert_close(product, wanted.float(), rtol=1e-5, atol=1e-3)
    assert all(torch.equal(multiply(rows[-count:].float()), product[-count:]) for count in range(1, 40))
    assert torch.equal(multiply.weight_rows(torch.arange(num_outputs)), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_panels", [1, 2, 3, 4, 8, 13])
def test_a_lone_row_has_the_bits_that_it_has_in_a_batch(dtype, num_panels):
    num_outputs, rows = 32 * num_panels - 5, torch.randn(7, 45)
    multiply = CompiledLinear(torch.randn(num_outputs, 45).to(dtype), torch.randn(num_outputs))
    assert torch.equal(torch.cat([multiply(row[None]) for row in rows]), multiply(rows))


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


@pytest.mark.skipif(not processor.HAS_AMX, reason="the other tests take that path here, if it exists")
def test_bfloat16_products_where_linux_refuses_amx():
    script = """
import torch
torch.cpu._init_amx = lambda: False
from selfright.engine.kernels import choice
print(choice.choose_linear("cpu", torch.bfloat16, torch.bfloat16).name)
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"compiled-bfloat16\n"


@pytest.mark.parametrize("num_rows", [1, 2, 37])
@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_norms_and_gates_equal_torchs(num_rows, scale):
    rows, weight = scale * torch.randn(num_rows, 202), torch.randn(202)
    for work in (lambda ops: ops.norm(rows, weight, 1e-5), lambda ops: ops.gate(rows)):
        torch.testing.assert_close(work(CompiledPointwise()), work(Pointwise()), rtol=2e-6, atol=1e-18)


def test_gelu_equals_torchs():
    rows = torch.linspace(-30, 30, 6 * 1001).view(2, 3, -1)
    torch.testing.assert_close(CompiledPointwise().gelu_tanh(rows.clone()), Pointwise().gelu_tanh(rows))


def stored_and_attended(backend, heads, dtype=torch.float32):
    attention = backend.with_new_pool([spec_of(4, 2, 32)], 3, 32, dtype, CPU)
    pool, pointwise = attention.pool, CompiledPointwise() if backend is CompiledAttention else Pointwise()
    pool.clear([0, 1, 2])
    segments = [Segment([2, 0], 0, 40), Segment([1], 0, 3)]
    rotation = torch.polar(torch.ones(43, 1, 16), torch.arange(43 * 16.0).view(43, 1, 16))
    queries = pointwise.rope_and_store(heads.clone(), rotation, pool, 0, pool.locate(segments).unbind())
    return queries, pool.keys[0], pool.values[0], attention.attend(0, attention.metadata(segments), queries)


@pytest.mark.parametrize("scale", [1, 8])
def test_heads_are_rotated_and_stored_as_by_torch(scale):
    heads = scale * torch.randn(43, 8, 32)
    torch.testing.assert_close(
        stored_and_attended(CompiledAttention, heads),
        stored_and_attended(AttentionBackend, heads),
        rtol=1e-4,
        atol=1e-3,
    )


@pytest.mark.parametrize("spoiled_head", [0, 4, 6], ids=["query", "key", "value"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_nan_shows_in_its_own_sequence_and_in_no_other(spoiled_head, dtype):
    heads = torch.randn(43, 8, 32)
    heads[39, spoiled_head, 5] = torch.nan
    attended = stored_and_attended(CompiledAttention, heads, dtype)[-1]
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
