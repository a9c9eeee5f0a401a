"""Lets a CPU take the paths of a CUDA engine.

The Triton kernels are the real ones, in Triton's interpreter. Graph capture and flash-attn are stand-ins.
The one for flash-attn refuses whatever `mha_varlen_fwd` refuses in flash-attn 2.8.3.
"""

import contextlib
import importlib.machinery
import itertools
import os
import sys
import types
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from selfright.cli.launcher import loading
from selfright.engine.kernels import choice
from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.cuda.flash import FlashAttention
from selfright.engine.kernels.pointwise import Pointwise
from selfright.engine.models import graphs
from selfright.engine.planning.config import EngineConfig
from support.commands import PATIENCE_S
from support.decoders import products_of_a_gpu
from support.triton_on_cpu import interpreting, on_launch, short_splits

_WAITS_FOR_DEVICE = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
_COMES_FROM_HOST = "lift_fresh"
_IN_LAUNCHER = """
import sys

if "selfright.cli.launcher.main" in sys.orig_argv:
    from support import pretend_gpu

    pretend_gpu.install_in_launcher(*{names})
"""
_for_this_process = contextlib.ExitStack()


def _paged_kernel(q, k, v, offsets_q, offsets_k, table, max_q, max_k, causal, left, right, scale, soft_cap):
    assert q.dtype in (torch.float16, torch.bfloat16), "the kernel takes only half precision"
    assert k.dtype == v.dtype == q.dtype
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == table.stride(-1) == 1
    (num_rows, num_heads, head_dim), (num_pages, page_size, num_kv_heads, _) = q.shape, k.shape
    assert k.shape == v.shape == (num_pages, page_size, num_kv_heads, head_dim)
    assert page_size % 256 == 0, "the kernel takes only pages of a multiple of 256 tokens"
    assert head_dim % 8 == 0, "the kernel takes only heads of a multiple of 8"
    assert head_dim <= 256
    assert num_heads % num_kv_heads == 0
    # It loads 16 bytes at a time, and does not check this itself.
    assert all(n % 8 == 0 for each in (q, k, v) for n in (each.storage_offset(), *each.stride()[:-1]))
    lengths_k = offsets_k.diff()
    assert all(each.dtype == torch.int32 for each in (offsets_q, offsets_k, lengths_k, table))
    assert all(each.is_contiguous() for each in (offsets_q, offsets_k, lengths_k))
    assert len(offsets_q) == len(offsets_k) == len(table) + 1 == len(lengths_k) + 1 > 1
    assert (offsets_q[0], offsets_q[-1]) == (0, num_rows)
    # Past these bounds it would drop rows or keys, or read wild addresses.
    assert 0 < offsets_q.diff().min() <= offsets_q.diff().max() <= max_q
    assert 0 < lengths_k.min() <= lengths_k.max() <= min(max_k, table.shape[1] * page_size)
    assert 0 <= table.min() <= table.max() < num_pages

    right = 0 if causal and max_q > 1 else right
    output = q.new_empty(q.shape)
    for (start, stop), length, pages in zip(itertools.pairwise(offsets_q), lengths_k, table, strict=True):
        keys, values = (
            pool[pages[: -(-length // page_size)]].flatten(0, 1)[:length].float() for pool in (k, v)
        )
        grouped = q[start:stop].float().unflatten(1, (num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * (scale or head_dim**-0.5)
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        ahead = torch.arange(length) - torch.arange(length - (stop - start), length)[:, None]
        is_hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        shares = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        output[start:stop] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1, 2)
    return output


# An operator, as the real one is, so that a graph holds it as one call.
_flash_attn_forward = torch.library.custom_op(
    "pretend_gpu::flash_attn_forward",
    _paged_kernel,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor offsets_q, Tensor offsets_k, "
    "Tensor table, int max_q, int max_k, bool causal, int left, int right, float? scale, float cap) "
    "-> Tensor",
)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    block_table=None,
):
    """Those of the real function's parameters that may be given, by their real names."""
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, max_seqlen_q, max_seqlen_k
    return _flash_attn_forward(*arguments, causal, *window_size, softmax_scale, softcap)


def flash_attn_module():
    module = types.ModuleType("flash_attn")
    module.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
    module.flash_attn_varlen_func = flash_attn_varlen_func
    return module


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in (*_WAITS_FOR_DEVICE, _COMES_FROM_HOST), f"a graph cannot hold {name}"
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result


class GraphCapturer:
    """Like a CUDA graph, it replays kernels on the very tensors that it saw, and runs no Python between."""

    def capture(self, compute):
        tape, launch = _Tape(), JITFunction.run

        def launch_on_tape(*arguments, **options):
            tape.calls.append((launch, arguments, options, launch(*arguments, **options)))

        with tape, on_launch(launch_on_tape):
            output = compute()

        def replay():
            for operator, args, kwargs, recorded in tape.calls:
                results = tree_leaves(operator(*args, **kwargs))
                for old, new in zip(tree_leaves(recorded), results, strict=True):
                    if isinstance(new, torch.ScriptObject):
                        new.wait()  # a sum among ranks
                    elif isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
                        old.copy_(new)
            return output

        return replay


@contextlib.contextmanager
def cuda_paths(backends=(TritonAttention,)):
    """Within this, an engine on the CPU tries these back ends, and captures graphs. Not for bfloat16."""
    with (
        interpreting(),
        short_splits(),
        products_of_a_gpu(),
        patch.object(choice, "fast_backends", lambda *_: list(backends)),
        patch.object(graphs, "GraphCapturer", GraphCapturer),
    ):
        yield


class Quick(FlashAttention):
    """The stand-in with plain torch around it, for tests that the interpreter would only slow down."""

    name = "quick"
    pointwise = Pointwise()


def install_in_launcher(*names):
    """Makes a CPU server take the paths of a CUDA one, with these back ends. Pass a long --hang-timeout."""
    backends = {backend.name: backend for backend in (FlashAttention, TritonAttention, Quick)}
    _for_this_process.enter_context(cuda_paths([backends[name] for name in names or ["triton"]]))
    loading._start_allowance_s = lambda _: PATIENCE_S
    sys.modules["flash_attn"] = None  # as if it were built for another torch
    if "quick" in names:
        sys.modules["flash_attn"] = flash_attn_module()
        EngineConfig.page_size = 256


def launcher_environment(folder, *names):
    """The variables that make a server's launcher call `install_in_launcher`. It puts files in `folder`."""
    (folder / "support").symlink_to(Path(__file__).parent)
    (folder / "sitecustomize.py").write_text(_IN_LAUNCHER.format(names=names))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
