"""The PyTorch ops that lamina runs, and the test of whether it supports one call of them.

The table is an allowlist. Equal names do not suffice: `torch.batch_norm` and `F.batch_norm` differ in argument order.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import fx

from lamina.capture.graph import TensorSpec
from lamina.core import Tensor, public, scheduler, wrap_node
from lamina.dynamo.memory import is_dense
from lamina.dynamo.specialization import get_example, get_metadata, get_op_name, is_tuple
from lamina.errors import LaminaError, UnsupportedError
from lamina.graph import context
from lamina.nn import functional

# A partition needs one of these to repay the cost of entering lamina.
COMPUTE_INTENSIVE_OPS = {
    "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "linear", "matmul", "mm", "bmm", "batch_norm",
    "group_norm", "instance_norm", "layer_norm", "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d", "interpolate",
}  # fmt: skip
_PRODUCTS = {"matmul", "mm", "bmm"}
_FUNCTIONALS = (COMPUTE_INTENSIVE_OPS - _PRODUCTS) | {
    "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "local_response_norm", "logsigmoid", "mish",
    "normalize", "pad", "pixel_shuffle", "pixel_unshuffle", "prelu", "relu", "relu6", "selu", "sigmoid", "silu",
    "softplus", "tanh",
}  # fmt: skip
# Each is a method, and a function in `torch` if that has the name. With a final underscore it runs in place.
_METHODS = _PRODUCTS | {
    "abs", "add", "addcmul", "amax", "chunk", "clamp", "clamp_max", "clamp_min", "clip", "cos", "detach", "div", "erf",
    "exp", "expand", "expand_as", "flatten", "flip", "float", "floor", "log", "log_softmax", "maximum", "mean",
    "minimum", "movedim", "mul", "narrow", "neg", "norm", "permute", "pow", "reciprocal", "relu", "repeat", "reshape",
    "reshape_as", "roll", "rsqrt", "select", "sigmoid", "sin", "softmax", "split", "sqrt", "square", "squeeze", "std",
    "sub", "sum", "t", "tanh", "transpose", "type_as", "unbind", "unflatten", "unsqueeze", "var", "view", "view_as",
}  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")


def _keep_values(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A conversion between float32 CPU tensors changes at most the strides, which only a partition's outputs have."""
    return input


def _clone_values(input: Tensor, memory_format: Any = None) -> Tensor:
    """The product fuses away. The backward pass saves it instead of `input`, which the caller may then overwrite."""
    return input * 1.0


def _index_basic(input: Any, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    if not all(type(item) in (int, slice, NoneType, EllipsisType) for item in items):
        raise UnsupportedError("The index has items other than integers, slices, None and an ellipsis.")
    return input[key]


def _adapt_softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, dim=None, _stacklevel=3, dtype=None: function(input, dim, dtype=dtype)


class _Rule(NamedTuple):
    function: Callable[..., Any]  # never mutates an argument, except for running statistics
    is_in_place: bool = False


def _build_rules() -> dict[Any, _Rule]:
    """Keys are the targets of FX nodes: functions, and the names of methods."""
    rules: dict[Any, _Rule] = {
        "clone": _Rule(_clone_values),
        "contiguous": _Rule(_keep_values),
        "to": _Rule(_keep_values),
    }
    for name in _METHODS:
        rules[name] = _Rule(getattr(Tensor, name))
        if hasattr(Tensor, f"{name}_") and name not in ("detach", "squeeze", "t", "transpose", "unsqueeze"):
            rules[f"{name}_"] = _Rule(getattr(Tensor, name), is_in_place=True)
    rules |= {function: rule for name, rule in rules.items() if callable(function := vars(torch).get(name))}
    rules |= {getattr(torch.nn.functional, name): _Rule(getattr(functional, name)) for name in _FUNCTIONALS}
    for name in "softmax", "log_softmax":
        rules[getattr(torch.nn.functional, name)] = _Rule(_adapt_softmax(getattr(functional, name)))
    for name in _OPERATORS:
        rules[getattr(operator, name)] = _Rule(getattr(operator, name))
        rules[getattr(operator, f"i{name}")] = _Rule(getattr(operator, name), is_in_place=True)
    return rules | {
        operator.getitem: _Rule(_index_basic),
        operator.matmul: _Rule(operator.matmul),
        operator.neg: _Rule(operator.neg),
        torch._C._nn.pad: _Rule(functional.pad),
        torch.cat: _Rule(public.cat),
        torch.concat: _Rule(public.cat),
        torch.stack: _Rule(public.stack),
    }


_RULES = _build_rules()
_get_signature = functools.cache(inspect.signature)


def bind_arguments(function: Callable[..., Any], node: fx.Node) -> dict[str, Any]:
    """Returns the node's arguments by the parameter names of `function`, or none if they do not match."""
    try:
        bound = _get_signature(function).bind(*node.args, **node.kwargs)
    except TypeError:
        return {}
    bound.apply_defaults()
    return bound.arguments


def _find_rule(node: fx.Node) -> _Rule | None:
    return _RULES.get(node.target) if node.op in ("call_function", "call_method") else None


def _has_inplace_parameter(rule: _Rule) -> bool:
    return inspect.isfunction(rule.function) and "inplace" in _get_signature(rule.function).parameters


def find_mutated_argument(node: fx.Node) -> fx.Node | None:
    """Returns the tensor that an in-place op of the table overwrites and returns."""
    target = None
    if (rule := _find_rule(node)) and rule.is_in_place:
        target = node.args[0] if node.args else node.kwargs.get("input")
    elif rule and _has_inplace_parameter(rule) and (arguments := bind_arguments(rule.function, node)).get("inplace"):
        target = arguments["input"]
    return target if isinstance(target, fx.Node) and get_metadata(target) and not is_tuple(target) else None


def find_updated_statistics(node: fx.Node) -> list[fx.Node]:
    """Returns the running statistics that a normalization updates."""
    if node.target not in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm):
        return []
    arguments = bind_arguments(node.target, node)
    is_training = arguments.get("training") or arguments.get("use_input_stats")
    return [x for x in (arguments["running_mean"], arguments["running_var"]) if x is not None] if is_training else []


@contextmanager
def recording_scope() -> Iterator[None]:
    """Records ops on the tape without running them, whatever modes the thread's own lamina code has set."""
    previous = context.grad_enabled, context.autocast
    context.grad_enabled, context.autocast = True, False
    try:
        with scheduler.capture_scope():
            yield
    finally:
        context.grad_enabled, context.autocast = previous


def record_node(node: fx.Node, get_value: Callable[[fx.Node], Any]) -> Any:
    """Records the out-of-place form of `node` on the lamina tensors that `get_value` returns."""

    def convert_argument(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return get_value(argument)
        return public.float32 if argument is torch.float32 else argument

    rule, args, kwargs = _RULES[node.target], node.args, node.kwargs
    if _has_inplace_parameter(rule) and (arguments := bind_arguments(rule.function, node)):
        args, kwargs = (), arguments | {"inplace": False}
    args, kwargs = fx.node.map_aggregate((args, kwargs), convert_argument)
    return rule.function(*args, **kwargs)


def _make_placeholder(node: fx.Node) -> Any:
    tensors = tuple(wrap_node(TensorSpec(metadata.shape).make_placeholder()) for metadata in get_metadata(node))
    return tensors if is_tuple(node) else tensors[0]


def _find_unsupported_value(node: fx.Node) -> str | None:
    if not get_metadata(node):
        device = getattr(get_example(node), "device", torch.device("cpu"))
        return "not a plain tensor of known shape" if device.type == "cpu" else f"on {device}"
    for metadata in get_metadata(node):
        if metadata.dtype != torch.float32:
            return f"{metadata.dtype}, not torch.float32"
        if 0 in metadata.shape:
            return "empty"
    return None


def find_unsupported_reason(node: fx.Node) -> str | None:
    """Returns why lamina cannot run this call, or None. It tests arguments by recording the op on placeholders."""
    if not _find_rule(node):
        return "The back end has no rule for this op."
    for role, value in [*[("An input", source) for source in node.all_input_nodes], ("The result", node)]:
        if problem := _find_unsupported_value(value):
            return f"{role} is {problem}."
    try:
        with recording_scope():
            result = record_node(node, _make_placeholder)
    except (LaminaError, TypeError, ValueError, IndexError, AttributeError) as error:
        return f"Unsupported arguments: {error}"
    results, expected = result if isinstance(result, tuple) else (result,), get_metadata(node)
    specs = [(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else None for x in results]
    if specs != [(metadata.shape, public.float32) for metadata in expected]:
        return f"lamina's {get_op_name(node)} returns another shape or dtype for these arguments."
    if not is_view(node) and (is_tuple(node) or not is_dense(expected[0].shape, expected[0].strides)):
        return "The result is not one dense tensor."
    return None


def is_view(node: fx.Node) -> bool:
    """Whether the result shares memory with an argument. That includes the result of an in-place op."""
    storage_ids = {metadata.storage_id for source in node.all_input_nodes for metadata in get_metadata(source)}
    return any(metadata.storage_id in storage_ids for metadata in get_metadata(node))
