"""Optimizers written as formulas. Each new value is one node, so a step reads and writes each tensor once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lamina.concurrency import defer_sigint
from lamina.core import Tensor, apply_update, enable_grad, make_scalar, synchronize, zeros_like
from lamina.core.aliasing import defer_array_writes
from lamina.core.scheduler import mark_step_state
from lamina.errors import ModelError, SettingsError
from lamina.ops.elementwise import Elementwise, ExprFunction
from lamina.ops.formula import as_expr, make_operands
from lamina.optim.optimizer import Group, Optimizer, State

# `(gradient,)`, or `(decay, parameter, gradient)`, which stands for `gradient + decay * parameter`.
Gradient = tuple[Tensor, ...]


class _WithWeightDecay(Elementwise):
    def __init__(self, name: str, formula: ExprFunction) -> None:
        super().__init__(f"{name}_with_decay", formula)
        self.arity += 2
        decay, parameter, gradient, *others = make_operands(self.arity)
        self.expr = as_expr(formula(gradient + decay * parameter, *others))


class Rule:
    """A formula for a tensor's new value, from the gradient, the old value, and any other operands."""

    def __init__(self, name: str, formula: ExprFunction) -> None:
        self._plain, self._decayed = Elementwise(name, formula), _WithWeightDecay(name, formula)

    def __call__(self, gradient: Gradient, target: Tensor, *others: Tensor) -> None:
        apply_update(target, self._plain if len(gradient) == 1 else self._decayed, *gradient, target, *others)


SGD_STEP = Rule("descend", lambda g, p, lr: p - lr * g)
# `new_weight` is 1 - `decay_rate`, computed in float64: near 1, float32 would lose most of its digits.
AVERAGE = Rule("average", lambda g, mean, decay_rate, new_weight: decay_rate * mean + new_weight * g)
AVERAGE_SQUARE = Rule("average_square", lambda g, mean, decay_rate, new_weight: decay_rate * mean + new_weight * g * g)


class RuleOptimizer(Optimizer):
    """Iterates over the parameters. A subclass supplies the scalars of a step and the update rules."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with defer_array_writes():
            with defer_sigint():  # so that Ctrl-C cannot leave a partial update
                for group in self.param_groups:
                    self._step_group(group)
            synchronize()
        return loss

    def _step_group(self, group: Group) -> None:
        # A separate method, so that no local variable prevents buffer donation during the run.
        decay = 0 if group.get("decoupled_weight_decay") else group["weight_decay"]
        shared: dict[tuple[Any, int], list[Tensor]] = {}
        previous_states: dict[Tensor, State] = {}
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            if group["maximize"]:
                gradient = -gradient
            state = self.state[parameter]
            previous_states[parameter] = state.copy()
            key = dtype, count = parameter.dtype, self._count_step(state)
            if key not in shared:
                values = decay, *self._compute_scalars(group, count)
                shared[key] = [make_scalar(float(value), dtype) for value in values]
            rate, *scalars = shared[key]
            terms = (rate, parameter, gradient) if decay else (gradient,)
            self._update_parameter(parameter, terms, state, group, scalars)
        if previous_states:  # If the step fails, its counts and its new slots are discarded too.
            mark_step_state(next(iter(previous_states))._meta, partial(self.state.update, previous_states))

    def _count_step(self, state: State) -> int:
        """Which step this is for one parameter, from 1."""
        count: int = state.get("step", 0) + 1
        state["step"] = count
        return count

    def _compute_scalars(self, group: Group, count: int) -> Sequence[float]:
        """The scalars of one step. They reach the plan at run time, so a schedule costs no new plans."""
        raise NotImplementedError

    def _update_parameter(
        self, parameter: Tensor, gradient: Gradient, state: State, group: Group, scalars: list[Tensor]
    ) -> None:
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        name = type(self).__name__
        for option, default in self.defaults.items():
            if not isinstance(default, bool) and not np.all(np.asarray(group[option]) >= 0):
                raise SettingsError(f"{name} needs a {option} of zero or more, not {group[option]!r}.")

    def _restore_entry(self, name: str, value: Any, parameter: Tensor) -> Any:
        if name == "step":
            return int(np.asarray(value).item())
        restored = super()._restore_entry(name, value if isinstance(value, Tensor) else np.asarray(value), parameter)
        if restored.shape != parameter.shape:
            raise ModelError(
                f"The saved {name} has shape {tuple(restored.shape)} but its parameter has {tuple(parameter.shape)}. "
                "Build the model and the optimizer as they were when saved."
            )
        return restored


def get_state_tensor(state: State, name: str, parameter: Tensor) -> Tensor:
    """One tensor of a parameter's state. It starts at zero, and follows the parameter to another device."""
    value: Tensor | None = state.get(name)
    if value is None:
        value = state[name] = zeros_like(parameter)
    elif value._meta.device is not parameter._meta.device:
        value = state[name] = value.to(parameter.device)
    return value
