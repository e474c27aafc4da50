"""Stochastic gradient descent."""

from collections.abc import Sequence

from lamina.core import Tensor
from lamina.errors import SettingsError
from lamina.optim.optimizer import Group, Parameters, State
from lamina.optim.update_rules import AVERAGE, SGD_STEP, Gradient, Rule, RuleOptimizer, get_state_tensor

_NESTEROV_STEP = Rule("nesterov", lambda g, p, velocity, lr, momentum: p - lr * (g + momentum * velocity))


class SGD(RuleOptimizer):
    """Steps against the gradient, or with `momentum` against a decaying sum of gradients.

    Every optimizer here runs fused over all its tensors, which meets any value of `foreach` and `fused`.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, options | {"nesterov": nesterov, "maximize": maximize})

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise SettingsError("nesterov=True needs a momentum above zero, and no dampening.")

    def _count_step(self, state: State) -> int:
        return 2 if "momentum_buffer" in state else 1  # Only the first step differs: it is not dampened.

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        return group["lr"], group["momentum"], 1 if count == 1 else 1 - group["dampening"]

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        lr, momentum, gradient_weight = scalars
        if not group["momentum"]:
            SGD_STEP(gradient, parameter, lr)
            return
        velocity = get_state_tensor(state, "momentum_buffer", parameter)
        AVERAGE(gradient, velocity, momentum, gradient_weight)
        if group["nesterov"]:
            _NESTEROV_STEP(gradient, parameter, velocity, lr, momentum)
        else:
            SGD_STEP((velocity,), parameter, lr)
