"""Parameter groups and state: what every optimizer has."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from lamina.core import Tensor, tensor
from lamina.errors import ModelError, SettingsError

Group = dict[str, Any]
State = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


class Optimizer:
    """The base of optimizers. A subclass passes its default options to `__init__`, and defines `step`.

    `params` holds tensors, or groups: dictionaries with "params" and any options that differ for them.
    """

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor | Mapping) or hasattr(params, "named_parameters"):
            raise TypeError(
                f"An optimizer takes several tensors or groups, not one {type(params).__name__}. "
                "Pass model.parameters(), or a list."
            )
        self.defaults = defaults
        self.state: defaultdict[Tensor, State] = defaultdict(dict)
        self.param_groups: list[Group] = []
        entries: list[Any] = params if isinstance(params, list) else _to_ordered_list(params)
        if not entries:
            raise SettingsError("The optimizer got no parameters. Assign layers to attributes, or use nn.ModuleList.")
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters with options of their own, such as layers that have just been unfrozen."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError("A parameter group is a dictionary with a 'params' entry.")
        group = self.defaults | param_group
        members = [group["params"]] if isinstance(group["params"], Tensor) else _to_ordered_list(group["params"])
        if members and isinstance(members[0], tuple):
            group["param_names"], members = map(list, zip(*members, strict=True))
        seen = {id(parameter) for other in self.param_groups for parameter in other["params"]}
        for parameter in members:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"An optimizer changes tensors, not {type(parameter).__name__}. Pass .parameters().")
            if not parameter.is_leaf:
                raise SettingsError("A computed tensor cannot be optimized. Use .detach().requires_grad_() on it.")
            if id(parameter) in seen:
                raise SettingsError("A parameter is listed twice, so it would be updated twice. List each once.")
            seen.add(id(parameter))
        self._check_options(group)
        self.param_groups.append(group | {"params": members})

    def _check_options(self, group: Group) -> None:
        """Raises if a group's options are impossible."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients. Without this, each `backward()` adds to them."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. `closure`, if given, computes the gradients first."""
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the options and state. Parameters appear as their positions."""
        state, groups, position = {}, [], 0
        for group in self.param_groups:
            positions = list(range(position, position := position + len(group["params"])))
            groups.append(copy.deepcopy(group | {"params": positions}))
            for index, parameter in zip(positions, group["params"], strict=True):
                if entries := self.state.get(parameter):
                    state[index] = {name: _copy_for_parameter(value, parameter) for name, value in entries.items()}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, from tensors or NumPy arrays. After an error nothing has changed."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise ModelError("This is not an optimizer's state: it needs the entries 'state' and 'param_groups'.")
        saved_groups = state_dict["param_groups"]
        expected_sizes, saved_sizes = (
            [len(group["params"]) for group in groups] for groups in (self.param_groups, saved_groups)
        )
        if expected_sizes != saved_sizes:
            raise ModelError(
                f"The state is for parameter groups of sizes {saved_sizes} but this optimizer has {expected_sizes}. "
                "Build the model and the optimizer as they were when saved."
            )
        saved_state = {int(index): entries for index, entries in state_dict["state"].items()}
        state: defaultdict[Tensor, State] = defaultdict(dict)
        groups = []
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            if missing := [name for name in self.defaults if name not in saved]:
                raise ModelError(
                    f"The state lacks the options {', '.join(missing)} of {type(self).__name__}. "
                    "Use the kind of optimizer that saved it."
                )
            groups.append(copy.deepcopy(dict(saved)) | {"params": group["params"]})
            self._check_options(groups[-1])
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                for name, value in saved_state.get(index, {}).items():
                    state[parameter][name] = self._restore_entry(name, value, parameter)
        self.state, self.param_groups = state, groups

    def _restore_entry(self, name: str, value: Any, parameter: Tensor) -> Any:
        """A saved entry of a parameter's state, in the form that `step` works with."""
        return _copy_for_parameter(value, parameter)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {index}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name not in ("params", "param_names")]
        return "\n".join([*lines, ")"])


def _to_ordered_list(parameters: Iterable[Any]) -> list[Any]:
    if isinstance(parameters, set):
        raise TypeError("A set's order changes from run to run, which would mix up saved state. Pass a list.")
    return list(parameters)


def _copy_for_parameter(value: Any, parameter: Tensor) -> Any:
    if isinstance(value, np.ndarray):
        return tensor(value, dtype=parameter.dtype if value.dtype.kind == "f" else None, device=parameter.device)
    if isinstance(value, Tensor):
        return value.detach().to(parameter.device, parameter.dtype if value.dtype.kind == "f" else value.dtype).clone()
    return copy.deepcopy(value)
