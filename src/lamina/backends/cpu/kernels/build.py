"""Compiles the native functions to object code. It runs as a child process, so that users' programs never load Numba.

python -m lamina.backends.cpu.kernels.build OUTPUT SHARD SHARD_COUNT [TRIPLE CPU]
"""

import importlib
import marshal
import sys
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir

from lamina.backends.cpu.compiler import numba_types, targets
from lamina.backends.cpu.compiler.ir_values import I32, I64
from lamina.backends.cpu.compiler.registry import NATIVE_FUNCTIONS, NativeFunction, trace_function


def _make_entry_point(function: NativeFunction[...], name: str, parameters: list[Any]) -> str:
    """A C wrapper of Numba's function `name`, which takes result and exception pointers before `parameters`."""
    module = ir.Module()
    body = ir.Function(module, ir.FunctionType(I32, [I64.as_pointer(), I64.as_pointer(), *parameters]), name)
    entry_parameters = [I64.as_pointer(), *parameters[:2]] if function.kind == "kernel" else parameters
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), entry_parameters), function.symbol)
    emit = ir.IRBuilder(entry.append_basic_block())
    arguments = list(entry.args)
    if function.kind == "kernel":
        argument_block = arguments.pop(0)
        for slot, kind in enumerate(parameters[2:]):
            arguments.append(emit.load(emit.bitcast(emit.gep(argument_block, [I64(slot)]), kind.as_pointer())))
    emit.call(body, [emit.alloca(I64), emit.alloca(I64), *arguments])
    emit.ret_void()
    return str(module)


def _compile_with_numba(function: NativeFunction[...]) -> Any:
    signature = tuple(map(numba_types.to_numba_type, function.parameters.values()))
    compiled = numba.njit(numba.void(*signature), **numba_types.OPTIONS)(function.function)
    module = binding.parse_assembly(compiled.inspect_llvm(signature))
    name = compiled.overloads[signature].fndesc.mangled_name
    arguments = list(module.get_function(name).arguments)[2:]
    parameters = [I64.as_pointer() if argument.type.is_pointer else I64 for argument in arguments]
    module.link_in(binding.parse_assembly(_make_entry_point(function, name, parameters)))
    for symbol in [*module.functions, *module.global_variables]:
        if not symbol.is_declaration and symbol.name != function.symbol:
            symbol.linkage = "internal"
    return module


def _compile_by_tracing(function: NativeFunction[...]) -> Any:
    module = ir.Module()
    trace_function(module, function.symbol, function.function)
    return binding.parse_assembly(str(module))


def _emit_object(module: Any, machine: Any, optimize: bool) -> bytes:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if optimize:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = False  # most loops are short; the long ones are unrolled by hand
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def build_shard(shard: int, shard_count: int, machine: Any) -> dict[str, bytes]:
    for source in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        importlib.import_module(f"{__package__}.{source.stem}")  # registers its native functions
    numba_types.install_extensions()
    # Numba links what it compiles, though nothing runs here.
    for symbol in [*targets.PLATFORM_SYMBOLS, *[function.symbol for function in NATIVE_FUNCTIONS.values()]]:
        binding.add_symbol(symbol, 1)
    objects = {}
    if shard == 0:
        platform = binding.parse_assembly(targets.get_platform_ir(machine.triple))
        objects["platform"] = _emit_object(platform, machine, optimize=True)
    for function in sorted(NATIVE_FUNCTIONS.values(), key=lambda function: function.kind)[shard::shard_count]:
        is_traced = function.kind == "traced"
        module = _compile_by_tracing(function) if is_traced else _compile_with_numba(function)
        objects[function.name] = _emit_object(module, machine, optimize=not is_traced)
    return objects


if __name__ == "__main__":
    output_path, shard, shard_count, *target = sys.argv[1:]
    objects = build_shard(int(shard), int(shard_count), targets.create_target_machine(*target))
    Path(output_path).write_bytes(marshal.dumps(objects))
