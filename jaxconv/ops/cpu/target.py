"""The processor that the kernels are compiled for. Numba's own variables can name another."""

import os
from contextlib import suppress

from llvmlite import binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def _features() -> str:
    if "NUMBA_CPU_FEATURES" in os.environ or os.environ.get("NUMBA_CPU_NAME") == "generic":
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    with suppress(RuntimeError):  # LLVM does not know them on every system
        return str(llvm.get_host_cpu_features().flatten())
    return ""


NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = _features()
_has = set(FEATURES.split(",")).__contains__
LANES = 16 if _has("+avx512f") else 8 if _has("+avx") or _has("+avx2") else 4
"""Floats in a vector register."""
REGISTERS = 16 if LANES < 16 and llvm.get_process_triple().startswith("x86") else 32


def machine() -> llvm.TargetMachine:
    """With the options of Numba's own JIT."""
    target = llvm.Target.from_default_triple()
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(NAME, FEATURES, 3, relocation, "jitdefault", jit=True)
