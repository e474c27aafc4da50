"""Elementwise losses, before any reduction."""

from collections.abc import Sequence

from lamina.graph import GradContext, Node, replace_nodes
from lamina.ops.activations import SHIFTED_EXP, compute_softplus
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import Expr, equal, exp, log, log1p, maximum, minimum, sigmoid, where
from lamina.ops.movement import sum_to

# PyTorch's bounds, which keep a probability of exactly 0 or 1 from making the loss or its gradient infinite.
_MIN_LOG, _MIN_VARIANCE = -100, 1e-12


def _clip_magnitude(x: Expr, bound: Expr) -> Expr:
    return minimum(maximum(x, -bound), bound)


def _compute_logs(p: Expr) -> tuple[Expr, Expr]:
    return maximum(log(p), _MIN_LOG), maximum(log1p(-p), _MIN_LOG)


class _SoftmaxCrossEntropy(Elementwise):
    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node) -> Sequence[Node | None]:
        x, max_logit, total, *weights = ctx.inputs
        total = sum_to(SHIFTED_EXP(x, max_logit), total.shape)
        return self.compute_vjp(replace_nodes(ctx, (x, max_logit, total, *weights)), grad)


HUBER = Elementwise(
    "huber",
    lambda diff, delta: _clip_magnitude(diff, delta) * (diff - 0.5 * _clip_magnitude(diff, delta)),
    lambda g, y, diff, delta: _clip_magnitude(diff, delta) * g,
    None,
)
BINARY_CROSS_ENTROPY = Elementwise(
    "binary_cross_entropy",
    lambda p, target: -(target * _compute_logs(p)[0] + (1 - target) * _compute_logs(p)[1]),
    lambda g, y, p, target: (p - target) / maximum(p * (1 - p), _MIN_VARIANCE) * g,
    lambda g, y, p, target: (_compute_logs(p)[1] - _compute_logs(p)[0]) * g,
)
# `pos_weight` multiplies the loss of the positive examples.
LOGISTIC = Elementwise(
    "logistic",
    lambda x, target, pos_weight: (1 - target) * compute_softplus(x) + pos_weight * target * compute_softplus(-x),
    lambda g, y, x, target, pos_weight: ((1 - target) * sigmoid(x) - pos_weight * target * sigmoid(-x)) * g,
    lambda g, y, x, target, pos_weight: (pos_weight * compute_softplus(-x) - compute_softplus(x)) * g,
    None,
)
RELATIVE_ENTROPY = Elementwise(
    "relative_entropy",
    lambda log_q, p: where(equal(p, 0), 0, p * (log(p) - log_q)),
    lambda g, y, log_q, p: -(p * g),
    lambda g, y, log_q, p: where(equal(p, 0), 0, (log(p) + 1 - log_q) * g),
)
SMOOTHED_ONE_HOT = Elementwise(
    "smoothed_one_hot",
    lambda index, class_weight, label, value, spread: where(equal(index, label), value, 0) + class_weight * spread,
)
# A class with zero weight adds nothing, even where its log-probability is minus infinity.
NLL = Elementwise(
    "nll",
    lambda log_p, weight: where(equal(weight, 0), 0, -(log_p * weight)),
    lambda g, y, log_p, weight: -(weight * g),
    lambda g, y, log_p, weight: -(log_p * g),
)
# `NLL` of the softmax of `x`, for use only under a sum over the classes. The gradient is that of the whole sum, in
# one step, so `max_logit`, `total` and `weight_sum` are treated as constants.
SOFTMAX_CROSS_ENTROPY = _SoftmaxCrossEntropy(
    "softmax_cross_entropy",
    lambda x, max_logit, total, weight, weight_sum: where(equal(weight, 0), 0, (log(total) - (x - max_logit)) * weight),
    lambda g, y, x, max_logit, total, weight, weight_sum: (exp(x - max_logit) / total * weight_sum - weight) * g,
    *[None] * 4,
)
