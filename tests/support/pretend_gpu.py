"""Stand-ins that let the CUDA paths run on a CPU: the paged kernel, and graph capture.

The kernel refuses whatever `mha_varlen_fwd` refuses in flash-attn 2.8.3, which PyTorch's copy also does.
PyTorch's own `varlen_attn` and the schema of its operator are the real ones. Its kernel also has the real
one's bug, pytorch/pytorch#194167: when it splits the keys, it writes every sequence over the first.
"""

import functools
import importlib.machinery
import itertools
import math
import sys
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITS_FOR_DEVICE = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
_COMES_FROM_HOST = "lift_fresh"
_THREAD_BLOCKS_AT_ONCE = 2 * 58  # an L4's. Larger cards split keys more readily


def paged_kernel(q, k, v, offsets_q, offsets_k, lengths_k, table, max_q, max_k, causal, left, right, scale):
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
    lengths_k = offsets_k.diff() if lengths_k is None else lengths_k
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
        ahead = torch.arange(length) - torch.arange(length - (stop - start), length)[:, None]
        is_hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        shares = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        output[start:stop] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1, 2)
    return output


def _splits_keys(num_sequences, num_heads, head_dim, max_q, max_k):
    """The kernel's own choice: it splits if that keeps clearly more of the card busy."""
    num_tasks = num_sequences * num_heads * math.ceil(max_q / 64)
    num_key_blocks = math.ceil(max_k / (256 if head_dim <= 64 else 128 if head_dim <= 128 else 64))

    def occupancy(num_splits):
        waves = num_tasks * num_splits / _THREAD_BLOCKS_AT_ONCE
        return waves / math.ceil(waves)

    best = max(map(occupancy, range(1, num_key_blocks + 1)))
    return num_tasks < 0.8 * _THREAD_BLOCKS_AT_ONCE and occupancy(1) < 0.85 * best


def _written_over_the_first(output, offsets_q):
    spoiled = torch.zeros_like(output)  # the real one leaves the other rows as it found them
    for start, stop in itertools.pairwise(offsets_q):
        spoiled[: stop - start] = output[start:stop]
    return spoiled


def _aten_forward(
    q, k, v, offsets_q, offsets_k, max_q, max_k, dropout_p, causal, return_debug_mask, **options
):
    num_splits = options.pop("num_splits", None)
    scale = options.pop("scale", None)
    assert options.keys() <= {"window_size_left", "window_size_right", "seqused_k", "block_table"}
    assert options.get("seqused_k") is not None, "a block table needs seqused_k"
    assert (dropout_p, return_debug_mask) == (0, False)
    paging = options["seqused_k"], options["block_table"]
    reach = options["window_size_left"], options["window_size_right"]
    output = paged_kernel(q, k, v, offsets_q, offsets_k, *paging, max_q, max_k, causal, *reach, scale)
    # For such a call it gives the queries a batch dimension, and then it knows where each sequence goes.
    is_batched = max_q == 1 and q.shape[1] > k.shape[2] and max(reach) < 0
    splits = num_splits > 1 if num_splits else _splits_keys(len(offsets_q) - 1, *q.shape[1:], max_q, max_k)
    if splits and not is_batched:
        output = _written_over_the_first(output, offsets_q)
    return output, *(torch.empty(0) for _ in range(4))


# An operator, as the real one is, so that a graph holds it as one call.
_flash_attn_forward = torch.library.custom_op(
    "pretend_gpu::flash_attn_forward",
    paged_kernel,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor offsets_q, Tensor offsets_k, Tensor? lengths_k, "
    "Tensor table, int max_q, int max_k, bool causal, int left, int right, float? scale) -> Tensor",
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
    block_table=None,
):
    """Those of the real function's parameters that may be given, by their real names."""
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, None, block_table, max_seqlen_q, max_seqlen_k
    return _flash_attn_forward(*arguments, causal, *window_size, softmax_scale)


def flash_attn_module():
    module = types.ModuleType("flash_attn")
    module.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
    module.flash_attn_varlen_func = flash_attn_varlen_func
    return module


@functools.cache
def install_torch_kernel():
    """Gives the operator under `varlen_attn` the CPU kernel that it lacks."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _aten_forward, "CPU")
    return library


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
    """Like a CUDA graph, it replays operators on the very tensors that it saw, and runs no Python between."""

    def capture(self, compute):
        with _Tape() as tape:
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


def install_in_launcher():
    """Makes a CPU server take the paths of a CUDA one."""
    from selfright.engine.kernels import choice
    from selfright.engine.kernels.cuda.attention import FlashAttention, TorchVarlenAttention
    from selfright.engine.models import graphs
    from selfright.engine.planning import config

    install_torch_kernel()
    sys.modules["flash_attn"] = None  # as if it were built for another torch
    choice.fast_backends = lambda *_: [FlashAttention, TorchVarlenAttention]
    config.EngineConfig.page_size = 256
    graphs.GraphCapturer = GraphCapturer
