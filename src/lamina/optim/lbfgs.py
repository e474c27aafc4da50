"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, algorithms 7.4 and 7.5).

Its control flow depends on every inner product, so the flat vectors are NumPy arrays, not pending tensors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lamina.core import Tensor, enable_grad, no_grad
from lamina.core.operands import tensor_on_same_device
from lamina.errors import SettingsError
from lamina.graph import Array
from lamina.optim.line_search import Trial, search_strong_wolfe
from lamina.optim.optimizer import Group, Optimizer, Parameters, State

_MIN_CURVATURE = 1e-10  # a pair with less would make the Hessian estimate indefinite or ill-conditioned


class LBFGS(Optimizer):
    """A quasi-Newton method over all parameters as one vector. `step` needs a closure, which it calls repeatedly."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        options = {"lr": lr, "history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, options | limits | tolerances)

    def _check_options(self, group: Group) -> None:
        if not group["lr"] >= 0 or group["history_size"] < 1 or group["line_search_fn"] not in (None, "strong_wolfe"):
            raise SettingsError(
                "LBFGS needs lr >= 0, history_size >= 1, and a line_search_fn of None or 'strong_wolfe', but got "
                f"{group['lr']}, {group['history_size']} and {group['line_search_fn']!r}."
            )

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise SettingsError("LBFGS takes only one parameter group. Pass all the parameters in one list.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Runs up to `max_iter` iterations, and returns the first loss. `closure` computes the loss and gradients."""
        if closure is None:
            raise TypeError("LBFGS.step needs a closure that calls zero_grad and backward, and returns the loss.")
        group = self.param_groups[0]
        problem, state = _Problem(group["params"], closure), self.state[group["params"][0]]
        first_loss = problem.call_closure()
        loss, gradient = float(first_loss), problem.read_gradient()
        for iteration in range(1, group["max_iter"] + 1):
            if np.abs(gradient).max(initial=0) <= group["tolerance_grad"]:
                break
            direction = _update_direction(state, gradient, group["history_size"])
            step_size = group["lr"] * (min(1, 1 / float(np.abs(gradient).sum())) if state["n_iter"] == 1 else 1)
            start = Trial(0, loss, gradient, float(gradient @ direction))
            state["t"], state["prev_loss"] = step_size, loss
            if start.slope > -group["tolerance_change"]:
                break
            if group["line_search_fn"]:
                max_trials = group["max_eval"] - problem.call_count
                step_size, loss, gradient, _ = problem.search_line(start, direction, step_size, max_trials)
                state["t"] = step_size
            problem.move_parameters(direction, step_size)
            if not group["line_search_fn"] and iteration < group["max_iter"]:
                loss, gradient = float(problem.call_closure()), problem.read_gradient()
            change = min(float(np.abs(direction).max()) * step_size, abs(loss - start.loss))
            if problem.call_count >= group["max_eval"] or change < group["tolerance_change"]:
                break
        state["func_evals"] = state.get("func_evals", 0) + problem.call_count
        return first_loss


def _update_direction(state: State, gradient: Array, history_size: int) -> Array:
    """Adds the last step to the history, and applies the two-loop recursion. The keys of `state` are PyTorch's."""
    state["n_iter"] = state.get("n_iter", 0) + 1
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
    else:
        # A restored state holds tensors.
        y, s = gradient - np.asarray(state["prev_flat_grad"]), np.asarray(state["d"]) * float(state["t"])
        if (curvature := float(y @ s)) > _MIN_CURVATURE:
            for key, value in ("old_dirs", y), ("old_stps", s), ("ro", 1 / curvature):
                state[key] = [*state[key], value][-history_size:]
            state["H_diag"] = curvature / float(y @ y)
    columns = map(np.asarray, state["old_dirs"]), map(np.asarray, state["old_stps"]), map(float, state["ro"])
    history, direction, alphas = list(zip(*columns, strict=True)), -gradient, []
    for y, s, rho in reversed(history):
        alphas.append(rho * float(s @ direction))
        direction -= alphas[-1] * y
    direction *= float(state["H_diag"])
    for y, s, rho in history:
        direction += (alphas.pop() - rho * float(y @ direction)) * s
    state["d"], state["prev_flat_grad"] = direction, gradient
    return direction


class _Problem:
    """The parameters as one vector, and the objective function."""

    def __init__(self, parameters: list[Tensor], closure: Callable[[], Any]) -> None:
        self._parameters, self._closure = parameters, closure
        self.call_count = 0

    def call_closure(self) -> Any:
        self.call_count += 1
        with enable_grad():
            return self._closure()

    def read_gradient(self) -> Array:
        grads = [np.zeros(x.shape, x.dtype) if x.grad is None else x.grad._read_array() for x in self._parameters]
        return np.concatenate([grad.ravel() for grad in grads])

    @no_grad()
    def move_parameters(self, direction: Array, step_size: float) -> None:
        parts = np.split(direction * step_size, np.cumsum([x.numel() for x in self._parameters[:-1]], dtype=int))
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.add_(tensor_on_same_device(parameter, part.reshape(parameter.shape), parameter.dtype))

    @no_grad()
    def search_line(self, start: Trial, direction: Array, step_size: float, max_trials: int) -> Trial:
        """Leaves the parameters unchanged."""
        originals = [parameter.clone() for parameter in self._parameters]

        def evaluate_step(step_size: float) -> Trial:
            self.move_parameters(direction, step_size)
            loss, gradient = float(self.call_closure()), self.read_gradient()
            for parameter, original in zip(self._parameters, originals, strict=True):
                parameter.copy_(original)
            return Trial(step_size, loss, gradient, float(gradient @ direction))

        return search_strong_wolfe(evaluate_step, start, step_size, float(np.abs(direction).max()), max_trials)
