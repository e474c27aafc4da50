"""The GEMM of quantized layers. CI also enables the VNNI kernels, which are emulated on CPUs without VNNI."""

import subprocess
import sys

import numpy as np
import pytest
from checked_backend import CheckedPlan

import lamina
from lamina.backends.cpu import lowering
from lamina.backends.cpu.isa import ARM_SET, TILING_ISA, X86_SETS
from lamina.backends.cpu.passes.quantized_layers import INTEGER_CONV, INTEGER_LINEAR
from lamina.backends.reference import ReferencePlan
from lamina.core import apply, scheduler
from lamina.graph import Program
from lamina.nn import functional as F
from lamina.ops.movement import Axis
from lamina.ops.quantization import DEQUANTIZE, FAKE_QUANTIZE, QuantizationParams

SCALE = 2.0**-5  # a power of two, so that every back end rounds alike


def apply_quantized(layer, x, levels, zero_point, **options):
    scale = lamina.tensor(2.0 ** -(np.arange(len(levels)) % 3), dtype=x.dtype)
    weight = apply(DEQUANTIZE, lamina.tensor(levels), scale, attrs=Axis(0))
    return layer(apply(FAKE_QUANTIZE, x, attrs=QuantizationParams(SCALE, zero_point)), weight, **options)


def list_steps(y):
    return lowering.lower(Program([y._node])).steps


def has_integer_step(y):
    return any(step.origin and step.origin.anchor.op in (INTEGER_CONV, INTEGER_LINEAR) for step in list_steps(y))


def assert_exact(compute, x, is_integer=True):
    with scheduler.use_backend(ReferencePlan):
        expected = compute(lamina.tensor(x.astype(np.float64))).numpy()
    with scheduler.use_backend(CheckedPlan):
        y = compute(lamina.tensor(x))
        assert has_integer_step(y) == is_integer
        np.testing.assert_allclose(y.numpy(), expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.fixture
def force_integers(monkeypatch):
    monkeypatch.setattr(lowering, "is_integer_faster", lambda node, batch_factor: True)


@pytest.mark.usefixtures("force_integers")
@pytest.mark.parametrize("seed", range(36))
def test_a_convolution_of_any_geometry_is_exact(seed):
    random = np.random.default_rng(seed)
    inputs = int(random.choice([16, 20, 36, 64, 128, 2100 if seed % 6 == 0 else 260]))
    kernel, outputs = [1, 1, 3, 2][seed % 4], int(random.choice([1, 10, 24, 64, 100, 300]))
    options = {"stride": 1 + seed % 3 // 2, "padding": int(random.integers(2)), "dilation": 1 + (seed % 5 == 0)}
    zero_point = int(random.choice([0, 3, 128, 255]))
    x = 3 * random.standard_normal((int(random.integers(1, 4)), inputs, *random.integers(5, 14, 2)), np.float32)
    levels = random.integers(-128, 128, (outputs, inputs, kernel, kernel), np.int8)
    gain = 2.0 ** random.integers(-2, 2, (inputs, 1, 1))

    def apply_layer(x):
        x = -x if seed % 2 else x
        x = x * lamina.tensor(gain, dtype=x.dtype) if seed % 7 < 3 else x
        return apply_quantized(F.conv2d, x, levels, zero_point, **options)

    assert_exact(apply_layer, x)


@pytest.mark.usefixtures("force_integers")
@pytest.mark.parametrize("level", [-128, 127])
def test_extreme_operands_neither_saturate_nor_overflow(level):
    levels = np.full((8, 70_000), level, np.int8)  # the sum exceeds 2^31
    assert_exact(lambda x: apply_quantized(F.linear, x, levels, 0), np.full((3, 70_000), 255 * SCALE, np.float32))


@pytest.mark.parametrize("is_integer", [True, False])
def test_both_paths_round_ties_to_even_and_clip_non_finite_values(is_integer, monkeypatch):
    monkeypatch.setattr(lowering, "is_integer_faster", lambda node, batch_factor: is_integer)
    x = np.array([[*np.arange(-5.5, 5.5), np.nan, np.inf, -np.inf, 1e30, -1e30]], np.float32) * np.float32(SCALE)
    assert_exact(lambda x: apply_quantized(F.linear, x, np.eye(16, dtype=np.int8), 7), x, is_integer)


@pytest.mark.skipif(TILING_ISA == ARM_SET, reason="float32 is faster on Arm")
@pytest.mark.parametrize(
    ("inputs", "kernel", "stride", "is_integer"),
    [(128, 1, 1, True), (128, 3, 2, True), (128, 3, 1, TILING_ISA.has_vnni), (8, 1, 1, False), (129, 1, 1, False)],
)
def test_the_cost_model_selects_the_path_and_weights_are_folded(inputs, kernel, stride, is_integer):
    levels, x = np.ones((128, inputs, kernel, kernel), np.int8), lamina.tensor(np.ones((8, inputs, 28, 28), np.float32))
    y = apply_quantized(F.conv2d, x, levels, 5, stride=stride, padding=kernel // 2)
    assert has_integer_step(y) == is_integer
    assert all(step.kernel for step in list_steps(y))


def test_the_gradient_passes_through_rounding_but_not_clipping():
    x = lamina.tensor([-1.0, 0.01, 3.0, 9.0], requires_grad=True)
    apply(FAKE_QUANTIZE, x, attrs=QuantizationParams(SCALE, 4)).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("params", [(0.0, 0), (float("nan"), 0), (float("inf"), 0), (1.0, 256), (1.0, -1)])
def test_invalid_parameters_are_rejected(params):
    with pytest.raises(lamina.errors.ShapeError, match="positive finite scale"):
        apply(FAKE_QUANTIZE, lamina.ones(2), attrs=QuantizationParams(*params))


PRINT_MICROKERNEL_ASSEMBLY = """
import sys
from llvmlite import binding, ir
binding.get_process_triple = lambda: "x86_64-unknown-linux-gnu"
binding.get_host_cpu_features = lambda: dict.fromkeys(sys.argv[1:], True)
from lamina.backends.cpu import isa
from lamina.backends.cpu.compiler import registry, targets
from lamina.backends.cpu.kernels import gemm
module, function = ir.Module(), registry.NATIVE_FUNCTIONS[f"microkernel_int_6x{isa.TILE_VECTORS}"]
registry.trace_function(module, function.symbol, function.function)
print(targets.create_target_machine().emit_assembly(binding.parse_assembly(str(module))))
"""


@pytest.mark.parametrize(
    ("features", "instruction", "accumulator_count"),
    [
        ((*X86_SETS[0].features, "avx512vnni"), "vpdpbusd", 24),
        ((*X86_SETS[1].features, "avxvnni"), "vpdpbusd", 12),
        (X86_SETS[1].features, "vpmaddwd", 12),
    ],
    ids=["AVX-512 VNNI", "AVX-VNNI", "AVX2"],
)
def test_each_accumulator_takes_one_dot_product_instruction(features, instruction, accumulator_count, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    command = [sys.executable, "-c", PRINT_MICROKERNEL_ASSEMBLY, *features]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert assembly.count(instruction) == 2 * accumulator_count  # in loops with and without prefetch
