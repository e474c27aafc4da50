"""The instruction set that kernels are built for, and the sizes that follow from it."""

import os
from typing import NamedTuple

from llvmlite import binding


class InstructionSet(NamedTuple):
    cpu: str  # LLVM's name. A level, not a model, so that one cache serves many machines.
    features: tuple[str, ...]
    lanes: int
    registers: int
    cache_bytes: int  # the private cache of a typical core
    has_bf16: bool = False  # has a bfloat16 dot product that is faster than float32
    has_vnni: bool = False  # has a dot product of bytes at this vector width


_AVX2 = ("avx2", "fma", "bmi2")
X86_SETS = (
    InstructionSet("x86-64-v4", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 16, 32, 1 << 20),
    InstructionSet("x86-64-v3", _AVX2, 8, 16, 1 << 19),
    InstructionSet("x86-64-v2", (), 4, 16, 1 << 19),
)
# Only AMD has SSE4a. Its bfloat16 instruction does twice the work of float32 in the same time, and Intel's half.
_FAST_BF16_FEATURES = ("avx512bf16", "sse4a")
VNNI_FEATURES = {16: "avx512vnni", 8: "avxvnni"}  # by lane count
ARM_SET = InstructionSet("generic", (), 4, 32, 1 << 20)


def _detect_instruction_sets() -> tuple[InstructionSet, InstructionSet]:
    """Returns the ISA that sets tile sizes, which NUMBA_CPU_FEATURES overrides, and the ISA for code generation."""
    if not binding.get_process_triple().startswith("x86_64"):  # the interpreter's, which may be emulated
        return ARM_SET, ARM_SET
    host = binding.get_host_cpu_features()
    supported = next(level for level in X86_SETS if all(host.get(feature) for feature in level.features))
    supported = supported._replace(
        has_bf16=all(host.get(feature) for feature in _FAST_BF16_FEATURES),
        has_vnni=bool(host.get(VNNI_FEATURES.get(supported.lanes))),
    )
    requested = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else None)
    if requested is None:
        return supported, supported
    tiling = X86_SETS[0 if "+avx512f" in requested else 1 if "+avx2" in requested else 2]
    codegen = min(tiling, supported, key=lambda level: level.lanes)
    has_bf16 = "+avx512bf16" in requested
    emits_bf16 = has_bf16 and supported.has_bf16 and tiling.lanes == 16
    has_vnni = any(f"+{feature}" in requested for feature in VNNI_FEATURES.values())
    emits_vnni = has_vnni and supported.has_vnni and tiling.lanes == supported.lanes
    tiling = tiling._replace(has_bf16=has_bf16, has_vnni=has_vnni)
    return tiling, codegen._replace(has_bf16=emits_bf16, has_vnni=emits_vnni)


TILING_ISA, CODEGEN_ISA = _detect_instruction_sets()
LANES = TILING_ISA.lanes
CACHE_FLOATS = TILING_ISA.cache_bytes // 4
# The register tile of the GEMM microkernel: 6 x 4 vectors need 29 registers, 6 x 2 need 15.
TILE_VECTORS = TILING_ISA.registers // 8
TILE_COLUMNS = TILE_VECTORS * LANES
TILE_ACCUMULATORS = 6 * TILE_VECTORS
MAX_TILE_ROWS = 8  # each row takes an address register
CACHE_LINE_FLOATS = 16
INTEGERS_PER_LANE = 4 if TILING_ISA.has_vnni else 2  # in the GEMM of a quantized layer
