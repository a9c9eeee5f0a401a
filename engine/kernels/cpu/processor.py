"""The processor that Numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can name a lesser one."""

from numba.core.registry import cpu_target

_TRIPLE, NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()

HAS_AVX512 = "+avx512f" in FEATURES.split(",")
HAS_BFLOAT16 = "+avx512bf16" in FEATURES.split(",")
