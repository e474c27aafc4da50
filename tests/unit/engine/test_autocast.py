"""GEMM under autocast. CI enables the bfloat16 kernels, which are emulated on CPUs without the instruction."""

import subprocess
import sys

import numpy as np
import pytest
from checked_backend import CheckedPlan

import lamina
from lamina import nn
from lamina.backends.cpu.isa import LANES, TILING_ISA, X86_SETS
from lamina.backends.cpu.lowering import winograd
from lamina.core import scheduler
from lamina.nn import functional as F

CHANNELS = 4 * LANES
requires_bf16 = pytest.mark.skipif(not TILING_ISA.has_bf16, reason="add +avx512bf16 to NUMBA_CPU_FEATURES")


def round_to_bf16(values):
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def run_forward_backward(apply_layer, x, weight, output_grad):
    x, weight = lamina.tensor(x, requires_grad=True), lamina.tensor(weight, requires_grad=True)
    y = apply_layer(x, weight)
    y.backward(lamina.tensor(output_grad))
    return [tensor.detach().numpy() for tensor in (y, x.grad, weight.grad)]


@requires_bf16
@pytest.mark.parametrize("seed", range(36))
def test_each_pass_is_the_exact_product_of_rounded_factors(seed, monkeypatch):
    monkeypatch.setattr(winograd, "select_variant", lambda *_: None)
    random = np.random.default_rng(seed)
    inputs, outputs = map(
        int, random.choice([CHANNELS, CHANNELS + 2, CHANNELS + LANES, 128, 1030 if seed % 9 == 0 else 258], 2)
    )
    kernel, stride, groups = [1, 1, 3, 2][seed % 4], 1 + seed % 3 // 2, 1 + (seed % 5 == 0)
    padding = int(random.integers(kernel))

    def apply_layer(x, weight):
        return F.conv2d(x.relu() if seed % 2 else x, weight, None, stride, padding, groups=groups)

    x = random.standard_normal((int(random.integers(3, 6)), groups * inputs, *random.integers(15, 24, 2)), np.float32)
    weight = random.standard_normal((groups * outputs, inputs, kernel, kernel), np.float32)
    output_grad = random.standard_normal(apply_layer(lamina.tensor(x), lamina.tensor(weight)).shape, np.float32)
    expected = run_forward_backward(
        apply_layer, *[round_to_bf16(values).astype(np.float64) for values in (x, weight, output_grad)]
    )
    with scheduler.use_backend(CheckedPlan), lamina.autocast():
        actual = run_forward_backward(apply_layer, x, weight, output_grad)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=0, atol=1e-5 * np.abs(expected_array).max())


@requires_bf16
@pytest.mark.parametrize("channel", [0, CHANNELS - 1])
def test_nan_and_infinity_survive_the_rounding(channel):
    x = np.ones((3, CHANNELS), np.float32)
    x[:, channel] = np.array([0xFFFFFFFF, 0x7F800001, 0x7F800000], np.uint32).view(np.float32)
    with lamina.autocast():
        y = F.linear(lamina.tensor(x), lamina.ones(CHANNELS, CHANNELS))
    np.testing.assert_array_equal(y.numpy()[:, 0], [np.nan, np.nan, np.inf])


def test_precision_is_lost_only_inside_autocast_and_only_where_that_is_faster():
    lamina.manual_seed(0)
    wide, narrow = nn.Conv2d(CHANNELS, CHANNELS, 1).eval(), nn.Conv2d(CHANNELS, 8, 1).eval()
    frozen, x = lamina.freeze(wide), lamina.randn(2, CHANNELS, 5, 5)

    def compute_outputs():
        with lamina.no_grad():
            return wide(x).numpy(), frozen(x.numpy()), narrow(x).numpy()

    before = compute_outputs()
    with lamina.autocast():
        inside = compute_outputs()
    changed = [not np.array_equal(a, b) for a, b in zip(before, inside, strict=True)]
    assert changed == [TILING_ISA.has_bf16, TILING_ISA.has_bf16, False]
    for exact, rounded, after in zip(before, inside, compute_outputs(), strict=True):
        np.testing.assert_allclose(rounded, exact, atol=0.02)
        np.testing.assert_array_equal(after, exact)


PRINT_MICROKERNEL_ASSEMBLY = """
import sys
from llvmlite import binding, ir
binding.get_process_triple = lambda: "x86_64-unknown-linux-gnu"
binding.get_host_cpu_features = lambda: dict.fromkeys(sys.argv[1:], True)
from lamina.backends.cpu.compiler import registry, targets
from lamina.backends.cpu.kernels import gemm
module = ir.Module()
for function in registry.NATIVE_FUNCTIONS.values():
    if function.kind == "traced" and "6x4" in function.name:
        registry.trace_function(module, function.symbol, function.function)
print(targets.create_target_machine().emit_assembly(binding.parse_assembly(str(module))))
"""


@pytest.mark.parametrize(("vendor_features", "instructions"), [(["sse4a"], 2 * 24), ([], 0)], ids=["AMD", "Intel"])
def test_the_bfloat16_instruction_is_used_only_on_cpus_where_it_is_fast(vendor_features, instructions, monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    command = [sys.executable, "-c", PRINT_MICROKERNEL_ASSEMBLY, *X86_SETS[0].features, "avx512bf16", *vendor_features]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "vfmadd" in assembly
    assert assembly.count("vdpbf16ps") == instructions  # 24 accumulators, in loops with and without prefetch
