"""Decides whether a quantized layer runs on integers or in float32, and lowers the integer one."""

import math

from lamina.backends.cpu.isa import ARM_SET, INTEGERS_PER_LANE, LANES, TILING_ISA
from lamina.backends.cpu.lowering import conv_gemm, winograd
from lamina.backends.cpu.lowering.builder import Builder
from lamina.backends.cpu.passes.fusion import FusionGroup
from lamina.graph import Node
from lamina.ops.im2col import ConvParams

# Of the integer microkernel over the float32 one. Arm needs four instructions where x86 has `pmaddwd` and an addition.
_SPEEDUP = 0.5 if TILING_ISA == ARM_SET else 3.6 if TILING_ISA.has_vnni else 1.6
_CYCLES_PER_INPUT_VECTOR = 1.0  # to pack it, beyond the rounding that float32 needs too
# With fewer, the layer is bound by memory, and in float32 it may fuse with a depthwise convolution.
_MIN_INPUT_CHANNELS, _MIN_PATCH_SIZE = 16, 32


def _get_params(node: Node) -> ConvParams:
    return node.attrs if isinstance(node.attrs, ConvParams) else ConvParams((1, 1))


def is_integer_faster(node: Node, batch_factor: int = 1) -> bool:
    """Compares the integer GEMM with the best float32 algorithm, for a batch `batch_factor` times as large."""
    x, params, shape = node.inputs[0], _get_params(node), (node.shape[0] * batch_factor, *node.shape[1:])
    m, n, k = math.prod(shape) // shape[1], shape[1], x.shape[1] * math.prod(params.kernel)
    if x.shape[1] < _MIN_INPUT_CHANNELS or k < _MIN_PATCH_SIZE:
        return False
    weight_cycles = k * n * winograd.CYCLES_PER_WEIGHT
    if variant := winograd.select_variant(params, shape, x.shape[1], m, is_prepacked=True):
        float_cycles = winograd.estimate_cycles(variant, shape, x.shape[1])
    else:
        float_cycles = conv_gemm.estimate_gemm_cycles(m, n, k) + weight_cycles
    integer_cycles = conv_gemm.estimate_gemm_cycles(m, n, round(k / _SPEEDUP)) + weight_cycles / INTEGERS_PER_LANE
    return integer_cycles + min(x.size * batch_factor, m * k) / LANES * _CYCLES_PER_INPUT_VECTOR < float_cycles


def lower_integer_layer(builder: Builder, group: FusionGroup, node: Node) -> None:
    conv_gemm.lower_forward(builder, group, node, _get_params(node), builder.get_view(node.inputs[1]))
