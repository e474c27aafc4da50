"""The optimizers before Adam that scale each weight's step by the size of its past gradients."""

from collections.abc import Sequence

from lamina.core import Tensor, full_like
from lamina.errors import SettingsError
from lamina.ops.formula import Expr, sqrt
from lamina.optim.optimizer import Group, Parameters, State
from lamina.optim.update_rules import AVERAGE, AVERAGE_SQUARE, SGD_STEP, Gradient, Rule, RuleOptimizer, get_state_tensor

_ADD_SQUARE = Rule("add_square", lambda g, total: total + g * g)
_ADD_SCALED = Rule("add_scaled", lambda g, old, square, keep, rate, eps: keep * old + rate * g / (sqrt(square) + eps))
_ADD_CENTERED = Rule(
    "add_centered",
    lambda g, old, square, mean, keep, rate, eps: keep * old + rate * g / (sqrt(square - mean * mean) + eps),
)


class Adagrad(RuleOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far (Duchi et al., 2011)."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        options = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
        super().__init__(params, options | {"initial_accumulator_value": initial_accumulator_value})

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        return 1, -group["lr"] / (1 + (count - 1) * group["lr_decay"]), group["eps"]

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        if "sum" not in state:
            state["sum"] = full_like(parameter, group["initial_accumulator_value"])
        _ADD_SQUARE(gradient, state["sum"])
        _ADD_SCALED(gradient, parameter, state["sum"], *scalars)


class RMSprop(RuleOptimizer):
    """Divides the gradient by its running root mean square or, if `centered`, its running standard deviation."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        options = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, options | {"centered": centered, "maximize": maximize})

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        lr, momentum = group["lr"], group["momentum"]
        keep, rate = (momentum, 1) if momentum else (1, -lr)
        return group["alpha"], 1 - group["alpha"], keep, rate, group["eps"], lr

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        alpha, rest, keep, rate, eps, lr = scalars
        square = get_state_tensor(state, "square_avg", parameter)
        AVERAGE_SQUARE(gradient, square, alpha, rest)
        # The scaled gradient goes into the velocity, or with no momentum straight into the parameter.
        target = get_state_tensor(state, "momentum_buffer", parameter) if group["momentum"] else parameter
        if group["centered"]:
            mean = get_state_tensor(state, "grad_avg", parameter)
            AVERAGE(gradient, mean, alpha, rest)
            _ADD_CENTERED(gradient, target, square, mean, keep, rate, eps)
        else:
            _ADD_SCALED(gradient, target, square, keep, rate, eps)
        if group["momentum"]:
            SGD_STEP((target,), parameter, lr)


def _compute_delta(gradient: Expr, delta_average: Expr, square: Expr, eps: Expr) -> Expr:
    return gradient * sqrt((delta_average + eps) / (square + eps))


def _average_delta(g: Expr, delta_average: Expr, square: Expr, eps: Expr, rho: Expr, rest: Expr) -> Expr:
    delta = _compute_delta(g, delta_average, square, eps)
    return rho * delta_average + rest * delta * delta


_AVERAGE_DELTA = Rule("adadelta_moves", _average_delta)
_ADADELTA_STEP = Rule(
    "adadelta", lambda g, p, delta_average, square, eps, lr: p - lr * _compute_delta(g, delta_average, square, eps)
)


class Adadelta(RuleOptimizer):
    """RMSprop whose step size is the running root mean square of its own steps (Zeiler, 2012)."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["rho"] > 1:
            raise SettingsError(f"rho must be between 0 and 1, not {group['rho']!r}.")

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        return group["rho"], 1 - group["rho"], group["eps"], group["lr"]

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        rho, rest, eps, lr = scalars
        square = get_state_tensor(state, "square_avg", parameter)
        delta_average = get_state_tensor(state, "acc_delta", parameter)
        AVERAGE_SQUARE(gradient, square, rho, rest)
        # Each of the next two reads the other's old value, so one of them needs it kept.
        before = tuple(term.detach().clone() if term is parameter else term for term in gradient)
        _ADADELTA_STEP(gradient, parameter, delta_average, square, eps, lr)
        _AVERAGE_DELTA(before, delta_average, square, eps, rho, rest)
