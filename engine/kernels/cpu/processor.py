"""The processor that Numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can name a lesser one."""

import os

import torch
from numba.core import codegen, config
from numba.core.registry import cpu_target

# LLVM would use half of each vector on Intel's processors, since the first with AVX-512 slowed down for it.
if "NUMBA_CPU_FEATURES" not in os.environ and "NUMBA_CPU_NAME" not in os.environ:
    config.CPU_FEATURES = f"{codegen.get_host_cpu_features()},-prefer-256-bit"  # type: ignore[attr-defined]

_TRIPLE, NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()

HAS_AVX512 = "+avx512f" in FEATURES.split(",")
HAS_BFLOAT16 = "+avx512bf16" in FEATURES.split(",")
# Linux lets a process, and those that it forks, use AMX once it has asked.
HAS_AMX = "+amx-bf16" in FEATURES.split(",") and torch.cpu._init_amx()
