"""Muon (Jordan et al., 2024): momentum, orthogonalized so that all singular directions get equal steps."""

from collections.abc import Sequence

from lamina.core import Tensor, apply_update, no_grad
from lamina.ops.elementwise import Elementwise
from lamina.optim import AdamW
from lamina.optim.optimizer import Group, State
from lamina.optim.update_rules import Gradient, Rule, get_state_tensor

MOMENTUM = 0.8
ITERATION_COUNT = 3
# An orthogonal step is this many learning rates long, so that one rate suits both kinds of parameter.
GAIN = 5.0

_ACCUMULATE = Rule("muon_momentum", lambda g, velocity: MOMENTUM * velocity + g)
_STEP = Elementwise("muon", lambda p, direction, shrink, size: shrink * p - size * direction)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Moves the singular values of `matrix` toward 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / ((matrix * matrix).sum().sqrt() + 1e-12)
    for _ in range(ITERATION_COUNT):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * (gram @ gram) - 4.775 * gram) @ matrix
    return matrix


class Muon(AdamW):
    """Muon for the groups that set `"orthogonal": True`, and AdamW for the others, in one plan."""

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        if not group.get("orthogonal"):
            return super()._compute_scalars(group, count)
        return 1 - group["lr"] * group["weight_decay"], GAIN * group["lr"]

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        if not group.get("orthogonal"):
            return super()._update_parameter(parameter, gradient, state, group, scalars)
        velocity = get_state_tensor(state, "momentum_buffer", parameter)
        _ACCUMULATE(gradient, velocity)
        with no_grad():
            ahead = gradient[0] + MOMENTUM * velocity
            direction = orthogonalize_matrix(ahead.flatten(1)).reshape(parameter.shape)
        apply_update(parameter, _STEP, parameter, direction, *scalars)
