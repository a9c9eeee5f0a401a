"""Triton's kernels with no GPU: run in its interpreter, or compiled for a card that is not there.

`TRITON_INTERPRET=1` works only if it is set before Triton is imported, which torch may do at any time, and
then nothing in the process can be compiled. So these helpers replace the kernels' `run` instead.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

from selfright.engine.kernels.cuda import attention

_REAL_RUN = JITFunction.run


def on_launch(function):
    """Within this, a launch is `function(kernel, *arguments, grid=..., warmup=..., **options)`."""
    return patch.object(JITFunction, "run", function)


@contextlib.contextmanager
def interpreting():
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        # Triton 3.6's own fails with NumPy 2.4, and with it every `for` that has a run-time bound.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call(function, *arguments, **options):
        return _interpreted(function.fn).rewrite()(*arguments, **options)

    with (
        on_launch(_interpret),
        patch.object(JITFunction, "__call__", call),
        patch.object(interpreter, "_patch_lang_tensor", patch_tensor_and_index),
        patch.object(interpreter.interpreter_builder, "create_dot", _dot),
        # Outside debug mode it works out whether each integer overflows, and then drops the answer.
        patch.object(
            interpreter.interpreter_builder,
            "options",
            interpreter.InterpreterOptions(sanitize_overflow=False),
        ),
    ):
        yield


@contextlib.contextmanager
def short_splits():
    """Attention then reaches all its code within 128 keys, which the interpreter gets through quickly."""
    with (
        patch.multiple(attention, _CHUNK_TILES=1, _NUM_SPLITS=2),
        patch.object(attention.TritonAttention, "long_context", 0),
    ):
        yield


def _dot(left, right, total, *_):
    """Tensor cores round every row of a tile alike. NumPy's float32 product does not."""
    product = np.matmul(left.data, right.data, dtype=np.float64).astype(total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _interpret(kernel, *arguments, **options):
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    assert all(each.dtype != torch.bfloat16 for each in tensors), "the interpreter's bfloat16 is wrong"
    scope = interpreter._patch_lang(tl.sum.fn)  # for the functions that Triton's library writes in Triton
    try:
        with _disable_current_modes(), np.errstate(over="ignore"):
            _interpreted(kernel.fn).run(*arguments, **options)
    finally:
        scope.restore()


@contextlib.contextmanager
def recording_variants():
    """Runs no kernel, and gives the set of those that the launches would make Triton compile."""
    variants, backend = set(), make_backend(GPUTarget("cuda", 80, 32))
    binder = functools.cache(
        lambda each: create_function_from_signature(each.signature, each.params, backend)
    )

    def record(kernel, *arguments, grid, warmup, **options):
        _, specialization, options = binder(kernel)(*arguments, **options)
        variants.add((kernel.__name__, str(specialization), str(options)))

    with on_launch(record):
        yield variants


@contextlib.contextmanager
def compiling_for(capability):
    """Runs no kernel, and gives the list of those that are compiled, as a new process would compile them."""
    compiled, device = [], object()  # Triton remembers kernels by their device
    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(_REAL_RUN(kernel, *arguments, warmup=True, **options))

    with on_launch(compile_only), patch.object(triton.runtime.driver, "_active", driver):
        yield compiled


def spilled_bytes(kernel):
    """Of each thread: what did not fit in its registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
