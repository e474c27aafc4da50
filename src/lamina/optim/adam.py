"""Adam (Kingma and Ba, 2014) and AdamW (Loshchilov and Hutter, 2017)."""

from collections.abc import Sequence

from lamina.core import Tensor, apply_update
from lamina.errors import SettingsError
from lamina.ops.elementwise import Elementwise
from lamina.ops.formula import maximum, sqrt
from lamina.optim.optimizer import Group, Parameters, State
from lamina.optim.update_rules import AVERAGE, AVERAGE_SQUARE, Gradient, RuleOptimizer, get_state_tensor

_RUNNING_MAX = Elementwise("adam_peak", lambda max_square, square: maximum(max_square, square))
_STEP = Elementwise("adam", lambda p, mean, square, shrink, size, eps: shrink * p - size * mean / (sqrt(square) + eps))


class Adam(RuleOptimizer):
    """Steps against the gradient's running mean, divided by its running root mean square."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, options | {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if len(group["betas"]) != 2 or max(group["betas"]) >= 1:
            raise SettingsError(f"betas must be two numbers from 0 to below 1, not {group['betas']!r}.")

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        shrink = 1 - lr * group["weight_decay"] if group["decoupled_weight_decay"] else 1
        # Both averages start at zero. Their corrections for that go into the step size and eps.
        root = (1 - beta2**count) ** 0.5
        return beta1, 1 - beta1, beta2, 1 - beta2, shrink, lr * root / (1 - beta1**count), group["eps"] * root

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        beta1, rest1, beta2, rest2, shrink, size, eps = scalars
        mean, square = get_state_tensor(state, "exp_avg", parameter), get_state_tensor(state, "exp_avg_sq", parameter)
        AVERAGE(gradient, mean, beta1, rest1)
        AVERAGE_SQUARE(gradient, square, beta2, rest2)
        if group["amsgrad"]:
            max_square = get_state_tensor(state, "max_exp_avg_sq", parameter)
            apply_update(max_square, _RUNNING_MAX, max_square, square)
            square = max_square
        apply_update(parameter, _STEP, parameter, mean, square, shrink, size, eps)


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, instead of joining the gradient."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
