"""The base class of layers and networks."""

from collections.abc import Callable, Iterator
from textwrap import indent
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lamina.core import Tensor, no_grad
from lamina.core.scheduler import mark_step
from lamina.core.tensors.conversion import parse_to_arguments
from lamina.errors import ShapeError
from lamina.graph import context
from lamina.nn.hooks import Hook, KwargsHook, LegacyBackwardHook, RemovableHandle, call_with_hooks
from lamina.nn.members import MEMBER_KINDS, Members, find_member, iterate_members, join_path, validate_member
from lamina.nn.parameter import Parameter
from lamina.nn.state_dict import Stateful

_HOOK_KINDS = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"),
    *("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class Module(Stateful):
    """Holds parameters, buffers and other modules, assigned as attributes. Subclasses define `forward`."""

    # Users' subclasses share this namespace: a private name in any layer is PyTorch's, or starts with `_lamina_`.
    training: bool
    _parameters: Members[Parameter | None]
    _buffers: Members[Tensor | None]
    _modules: Members[Module | None]
    _non_persistent_buffers_set: set[str]
    _forward_pre_hooks: dict[int, Hook]
    _forward_hooks: dict[int, Hook]
    _backward_hooks: dict[int, Hook]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module.__dict__.update({kind: Members(module) for kind in MEMBER_KINDS})
        module.__dict__.update({kind: {} for kind in _HOOK_KINDS}, training=True, _non_persistent_buffers_set=set())
        return module

    def __init__(self) -> None:
        """Does nothing: `__new__` initializes the module, so that simple layers can be data classes."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module itself, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method. Define one, or call its children.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        previous = context.module
        # Losses and activations are often called several times in one step, so they are not step boundaries.
        if previous is None and (self._modules or self._parameters):
            mark_step(id(self))
        context.module = self
        try:
            if self._forward_hooks or self._forward_pre_hooks or self._backward_hooks:
                return call_with_hooks(self, args, kwargs)
            if len(args) == 1 and not kwargs:  # The usual call, which the interpreter specializes.
                return self.forward(args[0])
            return self.forward(*args, **kwargs)
        except ShapeError as error:
            _add_layer_to_error(error, self, is_outermost=previous is None)
            raise
        finally:
            context.module = previous

    # Registration

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            _replace_attribute(self, self._parameters, name, value)
        elif name in self._parameters:
            self.register_parameter(name, value)
        elif isinstance(value, Module):
            _replace_attribute(self, self._modules, name, value)
        elif name in self._modules:
            self.add_module(name, value)
        elif name in self._buffers:
            self.register_buffer(name, value, persistent=name not in self._non_persistent_buffers_set)
        elif name in MEMBER_KINDS:
            entries, members = dict(value), getattr(self, name)
            members.clear()
            members.update(entries)
        else:
            super().__setattr__(name, value)

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> Any:
            """For subclasses that call `super().__getattr__`. Members are plain attributes, so no read needs it."""
            return object.__getattribute__(self, name)

    def __delattr__(self, name: str) -> None:
        for kind in MEMBER_KINDS:
            if name in getattr(self, kind):
                del getattr(self, kind)[name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter. `None` reserves the name for an absent one."""
        validate_member(self, self._parameters, name, param, Parameter)
        self._parameters[name] = param

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that is not trained. It is part of `state_dict` if `persistent`."""
        validate_member(self, self._buffers, name, tensor, Tensor)
        self._buffers[name] = tensor
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child."""
        if isinstance(module, type):
            raise TypeError(f"{module.__name__} is a class. Instantiate it: {module.__name__}(...).")
        validate_member(self, self._modules, name, module, Module)
        self._modules[name] = module

    register_module = add_module

    # Traversal

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct children, each once, with their names."""
        seen = set()
        for name, child in self._modules.data.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Module]:
        """The direct children."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and its descendants, parents first, with their dotted paths."""
        seen, stack = set(), [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if remove_duplicate and id(module) in seen:
                continue
            seen.add(id(module))
            yield path, module
            children = reversed(module._modules.data.items())
            stack.extend((join_path(path, name), child) for name, child in children if child is not None)

    def modules(self) -> Iterator[Module]:
        """This module and its descendants."""
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted paths."""
        return iterate_members(self, "_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once, as an optimizer takes them."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted paths."""
        return iterate_members(self, "_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path such as `"layer1.0.conv1"`."""
        return find_member(self, target, Module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return find_member(self, target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return find_member(self, target, Tensor)

    def set_submodule(self, target: str, module: Module) -> None:
        """Registers `module` at a dotted path."""
        parent, _, name = target.rpartition(".")
        self.get_submodule(parent).add_module(name, module)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every descendant, then on this module."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes and state

    def train(self, mode: bool = True) -> Self:
        """Sets training mode, which enables dropout and batch statistics, or evaluation mode with `mode=False`."""
        if not isinstance(mode, bool):
            raise ValueError(f"Module.train takes True or False, not {type(mode).__name__}. It only sets the mode.")
        self.__dict__["training"] = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Sets evaluation mode: dropout is disabled, and BatchNorm uses its running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad` on every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the parameters' gradients to None, or to zeros with `set_to_none=False`."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Replaces each parameter's data and gradient, and each buffer, by `fn` of it. Every conversion calls this."""
        if recurse:
            for child in self.children():
                child._apply(fn)
        for parameter in self._parameters.data.values():
            if parameter is not None:
                for value in (parameter,) if parameter.grad is None else (parameter, parameter.grad):
                    with no_grad():
                        if (converted := fn(value)) is not value:
                            value.data = converted
        for name, buffer in self._buffers.data.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves the parameters and buffers, and converts the floats. Takes what `Tensor.to` takes."""
        return self._apply(_make_converter(*args, **kwargs))

    def cpu(self) -> Self:
        """Moves the module to the CPU."""
        return self._apply(_make_converter("cpu"))

    def cuda(self, device: object = None) -> Self:
        """Moves the module to a GPU. Raises if there is none."""
        return self._apply(_make_converter("cuda" if device is None else device))

    # Hooks

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. What it returns, unless `None`, replaces the arguments."""
        return RemovableHandle(self._forward_pre_hooks, KwargsHook(hook) if with_kwargs else hook, prepend)

    def register_forward_hook(self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False) -> RemovableHandle:
        """Calls `hook(module, args, output)` after `forward`. What it returns, unless `None`, replaces the output."""
        return RemovableHandle(self._forward_hooks, KwargsHook(hook) if with_kwargs else hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)` during `backward`. It may return a new `grad_input`."""
        return RemovableHandle(self._backward_hooks, hook, prepend)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """As `register_full_backward_hook`, but `grad_input` is that of the last operation in `forward`."""
        return RemovableHandle(self._backward_hooks, LegacyBackwardHook(hook))

    # Copying and printing

    def __getstate__(self) -> dict[str, Any]:
        # An activation or a derived weight that `forward` left on the module is copied without its history.
        computed = {name: x.detach() for name, x in vars(self).items() if isinstance(x, Tensor) and not x.is_leaf}
        return self.__dict__ | computed | {kind: self.__dict__[kind].data for kind in MEMBER_KINDS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in state.items() if name not in MEMBER_KINDS})
        for kind in MEMBER_KINDS:
            getattr(self, kind).update(state[kind])

    def extra_repr(self) -> str:
        """The options that `print(module)` shows."""
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if not self._modules and len(lines) < 2:
            return f"{type(self).__name__}({''.join(lines)})"
        lines += [f"({name}): {child!r}" for name, child in self._modules.data.items()]
        body = indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"

    def float(self) -> Self:
        """Converts to float32."""
        return self._apply(_make_converter(np.dtype(np.float32)))

    def double(self) -> Self:
        """Converts to float64, which on the CPU runs in plain NumPy."""
        return self._apply(_make_converter(np.dtype(np.float64)))


def _replace_attribute(module: Module, members: Members[Any], name: str, value: Any) -> None:
    if name not in members and name in module.__dict__:
        delattr(module, name)
    members[name] = value


def _make_converter(*args: Any, **kwargs: Any) -> Callable[[Tensor], Tensor]:
    device, dtype = parse_to_arguments(*args, **kwargs)
    if dtype is not None and dtype.kind != "f":
        raise TypeError(f"Module.to takes a floating-point type, not {dtype}.")
    return lambda x: x.to(device, dtype if x.dtype.kind == "f" else None)


def _add_layer_to_error(error: ShapeError, module: Module, is_outermost: bool) -> None:
    """Records the modules that `error` propagates through. The outermost one adds the layer's path to the message."""
    module_stack: list[Module] = vars(error).setdefault("_module_stack", [])
    module_stack.append(module)
    if not is_outermost:
        return
    del vars(error)["_module_stack"]
    paths = {id(member): path for path, member in module.named_modules()}
    # A layer created inside `forward` has no path, so name the nearest registered module.
    layer = next(member for member in module_stack if id(member) in paths)
    path, kind = paths[id(layer)], type(layer).__name__
    label = f"{path} ({kind})" if path else kind
    op, _, rest = str(error).partition(" ")
    error.args = (f"{label} {rest}" if _normalize_op_name(op) == _normalize_op_name(kind) else f"{label}: {error}",)


def _normalize_op_name(name: str) -> str:
    """Maps a layer's name and its function's to one string, as for BatchNorm2d and batch_norm."""
    return name.lower().replace("_", "").removesuffix("1d").removesuffix("2d").removesuffix("3d")
