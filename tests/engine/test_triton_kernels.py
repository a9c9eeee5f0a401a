"""The real Triton kernels: their answers in the interpreter, and what the compiler makes of them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import triton

from selfright.engine.checks.parity import check_parity
from selfright.engine.device.forward_batch import ForwardBatch, Segment
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.kernels.cuda import attention, compiler, linear
from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.cuda.pointwise import TritonPointwise
from selfright.engine.kernels.kv_pool import KVPool
from selfright.engine.kernels.pointwise import HeadNorms, Pointwise
from support.decoders import CPU, load, spec_of
from support.kernel_checks import (
    UNLIKE_LAYERS,
    PagedSequence,
    check_attention,
    check_linear,
    check_replay_is_exact,
    check_unlike_layers,
    noise,
)
from support.pretend_gpu import cuda_paths
from support.triton_on_cpu import compiling_for, interpreting, recording_variants, spilled_bytes

SHARED_MEMORY_BYTES = 99 * 1024  # a block's most on an A10 or an L4, the least of any card since Ampere
LAYERS = {
    "grouped": spec_of(6, 2, 16),
    "ungrouped and narrow": spec_of(2, 2, 8),
    "a group of 7, 80 wide": spec_of(7, 1, 80),
    "256 wide": spec_of(2, 1, 256),
    "512 wide": spec_of(8, 1, 512),
    "a window of 1": spec_of(4, 1, 16, window=1),
    "a window across splits": spec_of(4, 1, 16, window=75),
    "a soft cap": spec_of(4, 1, 16)._replace(soft_cap=1.5),
    "sinks": spec_of(4, 2, 16, window=40)._replace(sinks=(3.0, -1.0, 0.0, 9.0)),
}


@pytest.fixture
def interpreted():
    with torch.inference_mode(), cuda_paths():
        yield


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_is_right_and_has_the_same_bits_in_any_step(interpreted, layer):
    check_attention(LAYERS[layer], 150, 16 if "window" in layer else 32, torch.float32, CPU)


def test_attention_with_its_real_splits_on_a_context_that_goes_round_them():
    with interpreting():
        check_attention(spec_of(2, 1, 16), TritonAttention.long_context - 100, 256, torch.float32, CPU)


def test_a_decode_has_the_same_bits_whether_or_not_it_is_split(interpreted, monkeypatch):
    sequence = PagedSequence(TritonAttention, spec_of(4, 1, 16), 150, 32, torch.float32, CPU)
    monkeypatch.setattr(attention, "_MAX_SPLIT_HEADS", 1)
    assert torch.equal(
        sequence.attend(range(140, 141))[140], sequence.attend(range(140, 141), range(149, 150))[140]
    )


@pytest.mark.parametrize("layer", ["a soft cap", "sinks"])
def test_the_reference_has_soft_caps_and_sinks(layer, monkeypatch):
    monkeypatch.setattr("selfright.engine.kernels.attention._MAX_SCORES", 2000)
    sequence = PagedSequence(AttentionBackend, LAYERS[layer], 90, 32, torch.float32, CPU)
    assert sequence.error(sequence.attend(range(9), range(89, 90), range(50, 70))) < 1e-5


def test_one_step_serves_layers_that_differ_in_every_way(interpreted):
    check_unlike_layers(TritonAttention, UNLIKE_LAYERS, torch.float32, CPU)


def test_cross_attention_sees_only_its_slots(interpreted):
    sequence = PagedSequence(TritonAttention, spec_of(4, 1, 16), 150, 32, torch.float32, CPU)
    rows = sequence.attention.attend_range(
        0, torch.tensor(sequence.pages), range(37, 131), sequence.queries[:20]
    )
    assert sequence.error(dict(enumerate(rows)), seen=slice(37, 131)) < 1e-5


def test_a_pool_of_more_than_two_billion_elements_is_addressed_rightly(interpreted):
    """Only the page in use is ever touched, so the pool takes no real memory."""
    spec, page = spec_of(2, 1, 16), 2**31 // (32 * 16) + 1
    backend = TritonAttention.with_new_pool([spec], 1, 32, torch.float16, CPU)
    pool, segments, heads = backend.pool, [Segment([page], 0, 1)], noise(1, 4, 16).half()
    pool.keys[0] = pool.values[0] = torch.empty(page + 1, 32, 1, 16, dtype=torch.float16)
    heads[0, 2] = heads[0, 3]  # since keys and values share their memory
    rotation = torch.ones(1, 1, 8, dtype=torch.complex64)
    queries = backend.pointwise.rope_and_store(heads, rotation, pool, 0, pool.locate(segments).unbind())
    assert torch.equal(pool.values[0][page, 0, 0], heads[0, 3])
    assert torch.equal(backend.attend(0, backend.metadata(segments), queries)[0, 0], heads[0, 3])


def pointwise_results(pointwise, num_rows, width, spec, dtype):
    pool = KVPool([spec] * 2, 3, 32, dtype, CPU)
    pool.storage.zero_()
    rows, update = noise(2, num_rows, width).to(dtype)
    weight = noise(width, seed=1).to(dtype)
    results = [rows, pointwise.norm(rows, weight, 0.1), pointwise.add_norm(rows, update, weight, 0.1)]
    results += [pointwise.gate(noise(num_rows, 2 * width).to(dtype) * 40), pool.storage]
    heads = noise(num_rows, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim).to(dtype)
    rotation = torch.polar(torch.tensor(1.2), noise(num_rows, 1, spec.head_dim // 2))
    slots = pool.locate([Segment([2, 1], 30, 30 + num_rows)]).unbind()
    for layer, norms in enumerate([None, HeadNorms(*noise(2, spec.head_dim).to(dtype), 0.1)]):
        results.append(pointwise.rope_and_store(heads.clone(), rotation, pool, layer, slots, norms))
    return results


@pytest.mark.parametrize(("num_rows", "width", "heads"), [(1, 64, (8, 2, 8)), (7, 3000, (7, 1, 80))])
def test_the_fused_operations_equal_torchs(interpreted, num_rows, width, heads):
    got, wanted = (
        pointwise_results(each, num_rows, width, spec_of(*heads), torch.float32)
        for each in (TritonPointwise(), Pointwise())
    )
    torch.testing.assert_close(got, wanted)


def test_the_invariant_product_is_right_and_has_the_same_bits_in_any_batch(interpreted, monkeypatch):
    monkeypatch.setattr(linear, "_BAND_TILES", 2)
    check_linear(140, 150, 70, torch.float32, CPU)


@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_a_model_equals_transformers(interpreted, name):
    check_parity(*load(name, TritonAttention, CPU, 32, dtype="float32"))


def test_a_batch_invariant_model_replays_its_decodes_bit_for_bit(interpreted, monkeypatch):
    monkeypatch.setattr(linear, "_COLUMNS", 1024)  # fewer programs for the interpreter
    check_replay_is_exact("mllama-draft", "float32", CPU)


def test_no_step_needs_a_kernel_that_the_first_did_not():
    with torch.inference_mode(), recording_variants() as variants:
        model = load("qwen3", TritonAttention, CPU, 32, dtype="bfloat16", batch_invariant=True)[0]

        def step(*segments):
            positions = [at for each in segments for at in range(each.start, each.stop)]
            model.logits(
                model.run(ForwardBatch(list(segments), [positions]), model.embed(positions), None)[-1:]
            )

        step(Segment([1], 0, 9))
        first = set(variants)
        for count in (1, 2, 3, 16, 17, 256):
            decodes = [Segment([2] * 8, at, at + 1) for at in range(count)]
            step(*decodes)
            step(*decodes, Segment([3] * 8, 0, count))
    assert {name for name, *_ in first} == {
        "paged_attention",
        "_norm",
        "_gate",
        "_rope_and_store",
        "_multiply",
    }
    assert variants == first


def launch_attention(spec):
    backend = TritonAttention.with_new_pool([spec], 2, 32, torch.bfloat16, CPU)
    queries = noise(1, spec.num_heads, spec.head_dim).bfloat16()
    backend.attend(0, backend.metadata([Segment([1], 0, 1)]), queries)


@pytest.mark.parametrize(
    ("capability", "others"),
    [
        (80, [spec_of(8, 4, 256)._replace(soft_cap=50.0), spec_of(8, 1, 512)]),
        (90, [spec_of(28, 4, 80), spec_of(16, 16, 192)._replace(value_dim=128)]),
    ],
)
def test_the_kernels_compile_within_a_small_cards_limits_and_only_once(
    capability, others, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    was_cached = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: was_cached.append(cache_hit)
    )

    def start():
        was_cached.clear()
        with compiling_for(capability) as kernels:
            launch_attention(spec_of(32, 8, 128))
            linear.INVARIANT.prepare(noise(64, 4096).bfloat16(), noise(64).bfloat16())
            for spec in others:
                launch_attention(spec)
            pointwise_results(TritonPointwise(), 2, 4096, spec_of(32, 8, 128), torch.bfloat16)
        return kernels

    kernels = start()
    assert was_cached == [False] * 9
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES, kernel.name
        assert spilled_bytes(kernel) <= 128, kernel.name
    for kernel in kernels[:4]:
        assert "mma" in kernel.asm["ptx"], "it should use tensor cores"
        assert "cp.async" in kernel.asm["ptx"], "it should load the next tile while it computes"
    start()
    assert was_cached == [True] * 9


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_cache_that_cannot_be_written_gives_way_to_a_private_one(is_taken, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(compiler.tempfile, "tempdir", str(tmp_path))
    lasting = tmp_path / f"selfright-triton-{os.getuid()}"
    if is_taken:
        lasting.mkdir()
        lasting.chmod(0o777)
    compiler.prepare_compiler()
    chosen = Path(triton.knobs.cache.dir)
    assert (chosen.parent, chosen == lasting, chosen.stat().st_mode & 0o777) == (
        tmp_path,
        not is_taken,
        0o700,
    )
    assert "Set TRITON_CACHE_DIR" in capsys.readouterr().err
    compiler.prepare_compiler()
    assert (Path(triton.knobs.cache.dir), capsys.readouterr().err) == (chosen, "")


def test_the_launcher_can_import_the_kernels_with_no_driver_and_no_thread():
    script = """
import psutil, torch
from selfright.engine.kernels.choice import fast_backends
assert fast_backends("cuda", torch.bfloat16)[-1].name == "triton"
from selfright.engine.kernels.cuda import linear
from triton.runtime import driver
assert (driver._active, psutil.Process().num_threads()) == (None, 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
