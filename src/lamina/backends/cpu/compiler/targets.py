"""LLVM's code generator, and the few instructions that differ between x86 and Arm."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from llvmlite import binding

from lamina.backends.cpu.isa import CODEGEN_ISA, VNNI_FEATURES
from lamina.errors import UnsupportedError

# `lamina_swap_float_mode(mode)` sets the floating-point control register and returns what it held.
# The two negative modes change only how denormals are treated.
FLUSH_DENORMALS, KEEP_DENORMALS = -1, -2
_SELECT_MODE = """
  %flushing = or i64 %old, {flush_bits}
  %keeping = xor i64 %flushing, {flush_bits}
  %flushes = icmp eq i64 %mode, -1
  %derived = select i1 %flushes, i64 %flushing, i64 %keeping
  %is_derived = icmp slt i64 %mode, 0
  %new = select i1 %is_derived, i64 %derived, i64 %mode
"""
_X86 = """
define void @lamina_pause() alwaysinline {
  call void @llvm.x86.sse2.pause()
  ret void
}
define i64 @lamina_swap_float_mode(i64 %mode) {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %narrow = load i32, ptr %slot
  %old = zext i32 %narrow to i64
{select_mode}
  %word = trunc i64 %new to i32
  store i32 %word, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret i64 %old
}
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
""".replace("{select_mode}", _SELECT_MODE.format(flush_bits=0x8040))
_ARM = """
define void @lamina_pause() alwaysinline {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}
define i64 @lamina_swap_float_mode(i64 %mode) {
  %old = call i64 @llvm.aarch64.get.fpcr()
{select_mode}
  call void @llvm.aarch64.set.fpcr(i64 %new)
  ret i64 %old
}
declare void @llvm.aarch64.hint(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
""".replace("{select_mode}", _SELECT_MODE.format(flush_bits=1 << 24))
_GENERIC = """
define void @lamina_pause() {
  ret void
}
define i64 @lamina_swap_float_mode(i64 %mode) {
  ret i64 0
}
"""
PLATFORM_SYMBOLS = ("lamina_pause", "lamina_swap_float_mode")


def get_platform_ir(triple: str) -> str:
    return {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(triple.partition("-")[0], _GENERIC)


def create_target_machine(triple: str | None = None, cpu: str = CODEGEN_ISA.cpu) -> Any:
    """For this process unless `triple` names another platform."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    extensions = {"avx512bf16": CODEGEN_ISA.has_bf16, VNNI_FEATURES.get(CODEGEN_ISA.lanes): CODEGEN_ISA.has_vnni}
    features = ",".join(f"+{name}" for name, is_used in extensions.items() if is_used and cpu == CODEGEN_ISA.cpu)
    return target.create_target_machine(cpu=cpu, features=features, opt=3, codemodel="jitdefault", jit=True)


@functools.cache
def check_executable_memory() -> None:
    """LLVM ignores a failed `mprotect`, so without this check the first call of a kernel would be a segfault."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise UnsupportedError(
            f"lamina compiles its kernels at run time, but this process may not map executable memory "
            f"({os.strerror(error.errno or 0)}). Allow it: for a systemd service, set MemoryDenyWriteExecute=no; "
            "under SELinux, allow execmem. Or export the model to ONNX elsewhere, and run that file here."
        ) from None


def link_objects(objects: Iterable[bytes]) -> Any:
    """Returns an execution engine. The code in `objects` is callable for as long as the engine lives."""
    check_executable_memory()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    for code in objects:
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
