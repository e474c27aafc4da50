"""Rewrites a graph so that random sampling does not split it, and so that a mutated tensor is one node.

Each rewrite gives the same results in PyTorch, so it does not matter where the ops run afterwards.
"""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from lamina.dynamo.op_table import bind_arguments, find_mutated_argument
from lamina.dynamo.specialization import TensorMetadata, get_metadata, get_op_name, set_metadata
from lamina.graph import Shape

_DROPOUTS = (torch.nn.functional.dropout, torch.nn.functional.dropout2d)
_NEW_METHODS = ("new_empty", "new_full", "new_ones", "new_zeros")
_LIKE_FUNCTIONS = (torch.empty_like, torch.full_like, torch.ones_like, torch.rand_like, torch.randn_like,
                   torch.zeros_like)  # fmt: skip
_storage_ids = itertools.count(-1, -1)  # Dynamo's are addresses


def make_template(shape: Shape, strides: tuple[int, ...]) -> torch.Tensor:
    """Returns an uninitialized tensor, for an op that reads only its argument's metadata."""
    return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")


def sample_dropout_mask(template: torch.Tensor, function_name: str, p: float) -> torch.Tensor:
    """Returns the factors that PyTorch's dropout would apply, and advances its generator equally."""
    return getattr(torch.nn.functional, function_name)(torch.ones_like(template), p, training=True, inplace=True)


def _insert_call(before: fx.Node, function: Any, args: tuple[Any, ...], metadata: TensorMetadata) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.meta["stack_trace"] = before.meta.get("stack_trace")
    set_metadata(node, metadata._replace(requires_grad=False, storage_id=next(_storage_ids)))
    return node


def _insert_template(before: fx.Node, metadata: TensorMetadata) -> fx.Node:
    return _insert_call(before, make_template, (metadata.shape, metadata.strides), metadata)


def _find_float32_metadata(argument: Any) -> TensorMetadata | None:
    records = get_metadata(argument) if isinstance(argument, fx.Node) else ()
    return records[0] if records and records[0].dtype == torch.float32 else None


def _rewrite_dropout(node: fx.Node) -> None:
    arguments = bind_arguments(node.target, node)
    source, p, metadata = arguments.get("input"), arguments.get("p"), _find_float32_metadata(arguments.get("input"))
    if metadata is None or not isinstance(p, int | float):
        return
    if not arguments["training"] or p == 0:
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
        return
    if node.target is torch.nn.functional.dropout2d:
        if len(metadata.shape) != 4:
            return
        metadata = metadata._replace(shape=(*metadata.shape[:2], 1, 1), strides=(metadata.shape[1], 1, 1, 1))
    mask = _insert_call(node, sample_dropout_mask, (_insert_template(node, metadata), get_op_name(node), p), metadata)
    node.target, node.args, node.kwargs = operator.imul if arguments["inplace"] else operator.mul, (source, mask), {}


def _rewrite_factory(node: fx.Node) -> None:
    if node.args and (metadata := _find_float32_metadata(node.args[0])):
        if node.target in _NEW_METHODS:
            metadata = metadata._replace(shape=(), strides=())
        node.update_arg(0, _insert_template(node, metadata))


def normalize_graph(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _DROPOUTS:
            _rewrite_dropout(node)
        elif node.op != "placeholder" and node.target in (*_NEW_METHODS, *_LIKE_FUNCTIONS):
            _rewrite_factory(node)
    for node in graph.nodes:
        if target := find_mutated_argument(node):
            node.replace_all_uses_with(target)
