"""Records a partition once, and compiles its forward and backward passes to plans.

No plan caches a value that it derives from a weight, such as packed filters: a write through `.data` or NumPy leaves no
trace on a PyTorch tensor, and detecting one would read as much memory as packing does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from lamina.backends.cpu.lowering import lower
from lamina.backends.cpu.plan import CpuPlan
from lamina.backends.storage import Layout, Storage, pool
from lamina.capture.graph import TensorSpec
from lamina.core import Tensor, scheduler, wrap_node
from lamina.core.tape import collect_entries, propagate_gradients
from lamina.dynamo import memory
from lamina.dynamo.op_table import find_mutated_argument, record_node, recording_scope
from lamina.dynamo.partitioning import Partition
from lamina.dynamo.specialization import get_metadata
from lamina.dynamo.threads import pause_openmp_threads
from lamina.graph import Node, OpKind, Program
from lamina.ops.movement import PERMUTE, Axes, make_alias, reshape

type Strides = tuple[int, ...]


class InputSpec(NamedTuple):
    strides: Strides
    requires_grad: bool


class _StaticPlan:
    """A compiled function from the storages of the leaves `inputs` to those of the pending nodes `outputs`."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        program = Program(outputs)
        for node in program.nodes:
            node.has_constant_weights = False
        with scheduler._run_lock.lock:
            lowered = lower(program, set(program.leaves))
            self._plan = CpuPlan(program, lowered)
        self._cycles = sum(step.cycles for step in lowered.steps)
        input_indices = {node: index for index, node in enumerate(inputs)}
        output_indices = {node: index for index, node in enumerate(program.outputs)}
        self._leaves = [(input_indices.get(leaf), leaf.value) for leaf in program.leaves]
        self._scalars = [scalar.value for scalar in program.scalars]
        self._output_indices = [output_indices[node] for node in outputs]
        self.output_layouts = [lowered.outputs[index].layout for index in self._output_indices]

    def compute_outputs(self, inputs: Sequence[Storage]) -> list[Storage]:
        leaves = [constant if index is None else inputs[index] for index, constant in self._leaves]
        pause_openmp_threads(self._cycles)
        with scheduler._run_lock.lock:  # all plans share one arena
            results = self._plan.start(leaves, self._scalars).finish()
        return [results[index] for index in self._output_indices]


def _convert_to_leaf(node: Node, layout: Layout) -> Node:
    node.set_value(Storage(layout, pool.allocate(0)))  # planning reads only the layout
    return node


def _make_input_leaf(layout: Layout) -> Node:
    return _convert_to_leaf(TensorSpec(layout.shape).make_placeholder(), layout)


def _flatten_to_layout(node: Node, layout: Layout) -> Node:
    """Returns a vector in the memory order of `layout`. The plan copies only if its kernel wrote another order."""
    order = memory.get_axis_order(layout.strides)
    permuted = node if list(order) == sorted(order) else PERMUTE(node, attrs=Axes(order))
    return make_alias(reshape(permuted, (node.size,)))


def _record_partition(partition: Partition, inputs: Sequence[Tensor]) -> list[Tensor]:
    values: dict[fx.Node, Any] = dict(zip(partition.inputs, inputs, strict=True))
    for node in partition.nodes:
        values[find_mutated_argument(node) or node] = record_node(node, values.__getitem__)
    return [values[node] for node in partition.outputs]


def _collect_saved_nodes(outputs: Sequence[Tensor]) -> list[Node]:
    """Views are replaced by their bases, so that no saved value shares memory with an input."""
    saved: dict[Node, None] = {}
    for entry in collect_entries(output._entry for output in outputs):
        for node in entry.get_live_nodes():
            while node.kind is OpKind.VIEW:
                node = node.inputs[0]
            if node.value is None:
                saved[node] = None
    return list(saved)


class _BackwardPlan(NamedTuple):
    plan: _StaticPlan
    seed_layouts: list[Layout]
    input_indices: list[int]  # of the inputs that receive a gradient


class CompiledPartition:
    """The plans of a partition, for inputs with given strides and `requires_grad` flags."""

    def __init__(self, partition: Partition, specs: Sequence[InputSpec]) -> None:
        self._input_layouts = [
            memory.select_layout(get_metadata(node)[0].shape, spec.strides)
            for node, spec in zip(partition.inputs, specs, strict=True)
        ]
        records = [get_metadata(node)[0] for node in partition.outputs]
        self._output_layouts = [Layout(metadata.shape, memory.FLOAT32, metadata.strides) for metadata in records]
        # They become leaves only after recording, since some ops on leaves run at once.
        leaves = [TensorSpec(layout.shape).make_placeholder() for layout in self._input_layouts]
        with recording_scope():
            self._inputs = [
                wrap_node(x).requires_grad_(spec.requires_grad) for x, spec in zip(leaves, specs, strict=True)
            ]
            self._outputs = _record_partition(partition, self._inputs)
        for leaf, layout in zip(leaves, self._input_layouts, strict=True):
            _convert_to_leaf(leaf, layout)
        self.is_differentiable = [output.requires_grad for output in self._outputs]
        self.updated_indices = [index for index, x in enumerate(self._inputs) if x._node is not leaves[index]]

        saved = _collect_saved_nodes(self._outputs)
        results = [_flatten_to_layout(x._node, y) for x, y in zip(self._outputs, self._output_layouts, strict=True)]
        updates = [self._inputs[index]._node for index in self.updated_indices]
        self._forward_plan = _StaticPlan(leaves, [*results, *updates, *saved])
        self._saved_layouts = self._forward_plan.output_layouts[len(results) + len(updates) :]
        for node, layout in zip(saved, self._saved_layouts, strict=True):
            _convert_to_leaf(node, layout)

        seeds = {i: _make_input_leaf(x) for i, x in enumerate(self._output_layouts) if self.is_differentiable[i]}
        backward_leaves = set(Program(map(make_alias, self._record_gradients(seeds).values())).leaves)
        self.saved_input_indices = [index for index, leaf in enumerate(leaves) if leaf in backward_leaves]
        self._saved_leaves = [*[leaves[index] for index in self.saved_input_indices], *saved]
        self._backward_plans: dict[tuple[Strides | None, ...], _BackwardPlan] = {}

    def run_forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the outputs, and the tensors that `run_backward` needs: some inputs, then saved activations."""
        storages = memory.import_tensors(inputs, self._input_layouts)
        results = self._forward_plan.compute_outputs(storages)
        output_count = len(self._outputs)
        saved = results[output_count + len(self.updated_indices) :]
        for position, index in enumerate(self.updated_indices, output_count):
            memory.overwrite_tensor(inputs[index], results[position])
        outputs = memory.export_results(results[:output_count], self._output_layouts, storages + saved)
        return outputs, [*[inputs[index] for index in self.saved_input_indices], *map(memory.export_bytes, saved)]

    def run_backward(self, saved: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]) -> list[Any]:
        """Returns the gradient of each input, or None. `grads` has None for an output that was not used."""
        input_grads: list[Any] = [None] * len(self._inputs)
        seeds = [grad for grad in grads if grad is not None]
        if not seeds:
            return input_grads
        key = tuple([None if grad is None else grad.stride() for grad in grads])
        if key not in self._backward_plans:
            self._backward_plans[key] = self._compile_backward(key)
        plan, seed_layouts, input_indices = self._backward_plans[key]
        input_count = len(self.saved_input_indices)
        layouts = seed_layouts + [self._input_layouts[index] for index in self.saved_input_indices]
        storages = memory.import_tensors([*seeds, *saved[:input_count]], layouts)
        storages += map(memory.borrow_tensor, saved[input_count:], self._saved_layouts, strict=True)
        grad_layouts = [self._input_layouts[index] for index in input_indices]
        results = memory.export_results(plan.compute_outputs(storages), grad_layouts, storages)
        for index, grad in zip(input_indices, results, strict=True):
            input_grads[index] = grad
        return input_grads

    def _record_gradients(self, seeds: dict[int, Node]) -> dict[int, Node]:
        """Maps the gradients of outputs to those of inputs. Keys are indices."""
        input_indices = {id(tensor): index for index, tensor in enumerate(self._inputs)}
        pairs = [(self._outputs[index]._get_grad_target(), seed) for index, seed in seeds.items()]
        with recording_scope():
            return {input_indices[id(tensor)]: grad for tensor, grad in propagate_gradients(pairs, retain=True)}

    def _compile_backward(self, grad_strides: Sequence[Strides | None]) -> _BackwardPlan:
        layouts = {
            index: memory.select_layout(self._output_layouts[index].shape, strides)
            for index, strides in enumerate(grad_strides)
            if strides is not None
        }
        seeds = {index: _make_input_leaf(layout) for index, layout in layouts.items()}
        grads = self._record_gradients(seeds)
        results = [_flatten_to_layout(grad, self._input_layouts[index]) for index, grad in grads.items()]
        plan = _StaticPlan([*seeds.values(), *self._saved_leaves], results)
        return _BackwardPlan(plan, list(layouts.values()), list(grads))
