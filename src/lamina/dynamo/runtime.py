"""Runs partitions from PyTorch: the module that calls them, and their node in PyTorch's autograd graph."""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from lamina.dynamo.explanation import active_explanation
from lamina.dynamo.partitioning import Partition, describe_fallback
from lamina.dynamo.plans import CompiledPartition, InputSpec
from lamina.dynamo.threads import match_thread_count
from lamina.errors import GradientError

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}


def _run_in_pytorch(partition: Partition, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    values = dict(zip(partition.inputs, inputs, strict=True))
    for node in partition.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        function, args = (getattr(args[0], node.target), args[1:]) if node.op == "call_method" else (node.target, args)
        values[node] = function(*args, **kwargs)
    return [values[node] for node in partition.outputs]


def _find_runtime_conflict(inputs: Sequence[torch.Tensor]) -> str | None:
    """Returns why a call needs PyTorch's dispatcher, which the graph does not show."""
    if not _PLAIN_TYPES.issuperset(map(type, inputs)):
        return "An input of its partition is a tensor subclass."
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "A torch.func transform or forward-mode differentiation is active."
    if torch._C._len_torch_dispatch_stack():
        return "A TorchDispatchMode is active."
    return None


def _get_version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class LaminaPartition(torch.autograd.Function):  # type: ignore[misc]
    """Saved activations are PyTorch tensors, so version checks, `retain_graph` and saved-tensor hooks all apply."""

    @staticmethod
    def forward(ctx: Any, partition: Partition, compiled: CompiledPartition, *inputs: torch.Tensor) -> Any:
        outputs, saved = compiled.run_forward(inputs)
        ctx.partition, ctx.compiled = partition, compiled
        # Only `create_graph=True` needs the other inputs, so they are neither kept alive nor checked before then.
        unsaved = set(range(len(inputs))).difference(compiled.saved_input_indices, compiled.updated_indices)
        ctx.unsaved_inputs = {index: (weakref.ref(inputs[index]), _get_version(inputs[index])) for index in unsaved}
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[x for x, flag in zip(outputs, compiled.is_differentiable, strict=True) if not flag]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, None, *_compute_input_grads(ctx, grads)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compute_input_grads(ctx: Any, grads: Sequence[torch.Tensor | None]) -> Any:
    """Dynamo would trace this function when a compiled function calls `backward()`."""
    if torch.is_grad_enabled() or _find_runtime_conflict([grad for grad in grads if grad is not None]):
        return _differentiate_in_pytorch(ctx, grads)
    return ctx.compiled.run_backward(ctx.saved_tensors, grads)


def _restore_inputs(ctx: Any) -> list[torch.Tensor]:
    inputs = dict(zip(ctx.compiled.saved_input_indices, ctx.saved_tensors, strict=False))
    inputs |= dict.fromkeys(ctx.compiled.updated_indices)  # without running statistics, so that they update only once
    for index, (reference, version) in ctx.unsaved_inputs.items():
        if (tensor := reference()) is None or _get_version(tensor) != version:
            raise GradientError(
                "create_graph=True repeats the forward pass in PyTorch, but one of its inputs was freed or changed "
                "in place. Keep a reference to each input, or call the model without torch.compile for this loss."
            )
        inputs[index] = tensor
    return [inputs[index] for index in range(len(inputs))]


def _differentiate_in_pytorch(ctx: Any, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Recomputes the partition with PyTorch's ops, whose gradients are differentiable."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # A new view of each input keeps the gradient from following paths between the inputs.
        inputs = [x if x is None else x.view_as(x) for x in _restore_inputs(ctx)]
        outputs = _run_in_pytorch(ctx.partition, inputs)
    targets = {index: x for index, x in enumerate(inputs) if x is not None and x.requires_grad}
    used = [index for index, grad in enumerate(grads) if grad is not None]
    results = torch.autograd.grad(
        [outputs[index] for index in used], list(targets.values()), [grads[index] for index in used],
        create_graph=create_graph, allow_unused=True,
    )  # fmt: skip
    return list(map(dict(zip(targets, results, strict=True)).get, range(len(inputs))))


def _make_partition_function(partition: Partition) -> Callable[..., Any]:
    variants: dict[Hashable, CompiledPartition] = {}

    def run_partition(*inputs: torch.Tensor) -> Any:
        explanation = active_explanation.get()
        if reason := _find_runtime_conflict(inputs):
            if explanation:
                explanation.fallbacks += [describe_fallback(node, reason) for node in partition.nodes]
            return _run_in_pytorch(partition, inputs)
        if explanation:
            explanation.partition_count += 1
            explanation.lamina_op_count += len(partition.nodes)
        is_grad_enabled = torch.is_grad_enabled()
        specs = tuple([(x.stride(), is_grad_enabled and x.requires_grad) for x in inputs])
        key = specs, match_thread_count()
        if (compiled := variants.get(key)) is None:
            compiled = variants[key] = CompiledPartition(partition, [InputSpec(*spec) for spec in specs])
        if any(compiled.is_differentiable):
            return LaminaPartition.apply(partition, compiled, *inputs)
        return compiled.run_forward(inputs)[0]

    return run_partition


def build_graph_module(root: fx.GraphModule, graph: fx.Graph, stages: Sequence[fx.Node | Partition]) -> fx.GraphModule:
    """Returns `graph` with one call in place of each partition. `root` has the attributes that its nodes name."""
    result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for stage in [*graph.find_nodes(op="placeholder"), *stages, graph.output_node()]:
        if isinstance(stage, Partition):
            call = result.call_function(_make_partition_function(stage), tuple(copies[x] for x in stage.inputs))
            copies |= {x: result.call_function(operator.getitem, (call, i)) for i, x in enumerate(stage.outputs)}
        for node in stage.output_views if isinstance(stage, Partition) else [stage]:
            copies[node] = result.node_copy(node, copies.__getitem__)
    return fx.GraphModule(root, result)
