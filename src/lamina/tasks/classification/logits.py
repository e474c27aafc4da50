"""Converts a module's output to logits or log-probabilities, so that probabilities get no second softmax."""

import math
from functools import cache

import numpy as np

from lamina.core import Tensor, cat
from lamina.errors import ModelError
from lamina.graph import SCALAR, Node
from lamina.nn import Module
from lamina.nn import functional as F
from lamina.ops.activations import HARDSIGMOID, SHIFTED_EXP
from lamina.ops.arithmetic import CLAMP_MAX, CLAMP_MIN, EXP, LOG, MAXIMUM, MINIMUM, RECIPROCAL
from lamina.ops.elementwise import ADD, DIV, MUL, SIGMOID, SUB
from lamina.ops.movement import CONCAT, RESHAPE, SUM

_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)  # its logarithm is finite
_UNBOUNDED = (-math.inf, math.inf)
_MAX_DEPTH = 100  # of the ops inspected before the output; bounds the recursion

type Interval = tuple[float, float]


def check_output(output: Node, batch_size: int, class_count: int) -> None:
    """Raises ModelError unless `output` has a float per image and class or, for up to two classes, one per image."""
    shapes = [(batch_size, class_count), *([(batch_size, 1), (batch_size,)] if class_count <= 2 else [])]
    if output.shape not in shapes or output.dtype.kind != "f":
        raise ModelError(
            f"For {batch_size} image(s) the module returns {output.dtype} of shape {output.shape}, but {class_count} "
            f"classes need scores of shape {shapes[0]}. Give one class name for each output of its last layer, "
            "or two for a single output: the negative class, then the positive."
        )


def is_probability(output: Node) -> bool:
    """Whether the last ops confine `output` to the range 0 to 1, as a softmax, a sigmoid or a mean of them does."""

    @cache
    def compute_range(node: Node, depth: int) -> Interval:
        if node.op is SCALAR:
            return float(node.value), float(node.value)
        if node.op in (SIGMOID, HARDSIGMOID) or _is_softmax(node):
            return 0, 1
        if node.op is EXP and _is_log_softmax(node.inputs[0]):
            return 0, 1
        if depth == _MAX_DEPTH or not node.inputs:
            return _UNBOUNDED
        return _propagate_range(node, [compute_range(source, depth + 1) for source in node.inputs])

    low, high = compute_range(output, 0)
    return low >= 0 and high <= 1 + 1e-6  # weights such as 0.1, 0.2 and 0.7 sum to 1 only after rounding


def _propagate_range(node: Node, ranges: list[Interval]) -> Interval:
    op, (low, high), (other_low, other_high) = node.op, ranges[0], ranges[-1]
    if op and op.preserves_range:
        return low, high
    if op is CONCAT:
        return min(low for low, _ in ranges), max(high for _, high in ranges)
    if op is SUM and node.size:
        term_count = node.inputs[0].size // node.size
        return low * term_count, high * term_count
    if op is ADD:
        return low + other_low, high + other_high
    if op is SUB:
        return low - other_high, high - other_low
    if op is MUL and min(low, other_low) >= 0:
        return low * other_low, high * other_high
    if op is DIV and low >= 0 and other_low > 0:
        return low / other_high, high / other_low
    if op is RECIPROCAL and low > 0:
        return 1 / high, 1 / low
    if op in (CLAMP_MIN, MAXIMUM):
        return max(low, other_low), max(high, other_high)
    if op in (CLAMP_MAX, MINIMUM):
        return min(low, other_low), min(high, other_high)
    if op is EXP:
        return 0, 1 if high <= 0 else math.inf
    return _UNBOUNDED


def _skip_reshapes(node: Node) -> Node:
    while node.op is RESHAPE:
        node = node.inputs[0]
    return node


def _is_softmax(node: Node) -> bool:
    """lamina's own softmax, or any tensor divided by its own sum."""
    if node.op is not DIV:
        return False
    numerator, total = node.inputs[0], _skip_reshapes(node.inputs[1])
    if total.op is not SUM:
        return False
    return total.inputs[0] is numerator or (numerator.op in (EXP, SHIFTED_EXP) and total.inputs[0].op is numerator.op)


def _is_log_softmax(node: Node) -> bool:
    node = _skip_reshapes(node)
    return node.op is SUB and node.inputs[1].op is LOG and _skip_reshapes(node.inputs[1].inputs[0]).op is SUM


def as_logits(outputs: Tensor, class_count: int = 0) -> Tensor:
    """Converts a module's unevaluated `outputs` to logits, or to log-probabilities if they are probabilities.

    A single output becomes its log-odds. With `class_count=2` it is split into a logit for each class.
    """
    is_single = outputs.numel() == len(outputs)
    if is_probability(outputs._node):
        log_probabilities = outputs.clamp(min=_MIN_PROBABILITY).log()
        outputs = (
            log_probabilities - (1 - outputs).clamp(min=_MIN_PROBABILITY).log() if is_single else log_probabilities
        )
    if is_single:
        outputs = outputs.reshape(-1, 1)
    return cat([outputs / -2, outputs / 2], 1) if is_single and class_count == 2 else outputs


def needs_softmax(output: Node, class_count: int) -> bool:
    """Whether `LogitsAdapter` gives logits for this output. If not, it gives log-probabilities."""
    return class_count == 2 if output.size == output.shape[0] else not is_probability(output)


class LogitsAdapter(Module):
    """Wraps a module, to give a logit or a log-probability for each image and class. `needs_softmax` says which."""

    def __init__(self, module: Module, class_count: int) -> None:
        self.module, self.class_count = module, class_count

    def forward(self, images: Tensor) -> Tensor:
        outputs = as_logits(self.module(images), self.class_count)
        return F.logsigmoid(outputs) if self.class_count == 1 else outputs
