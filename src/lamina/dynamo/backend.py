"""The function that `torch.compile` calls with each graph, and `explain`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lamina.dynamo.explanation import Explanation, Fallback, active_explanation
from lamina.dynamo.normalization import normalize_graph
from lamina.dynamo.partitioning import partition_graph
from lamina.dynamo.runtime import build_graph_module
from lamina.dynamo.specialization import DynamicInputs, Signature, specialize_graph
from lamina.errors import UnsupportedError

_MAX_CACHED_SIGNATURES = 32  # per graph


class _CompiledGraph:
    """Specializes a graph for the sizes of each call, since plans have static shapes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._dynamic_inputs = module, DynamicInputs(module.graph)
        self._get_or_specialize = functools.lru_cache(_MAX_CACHED_SIGNATURES)(self._specialize_module)

    def _specialize_module(self, signature: Signature) -> tuple[fx.GraphModule, list[Fallback]]:
        graph = specialize_graph(self._module, signature)
        normalize_graph(graph)
        stages, fallbacks = partition_graph(graph)
        return build_graph_module(self._module, graph, stages), fallbacks

    def run_graph(self, *inputs: Any) -> Any:
        module, fallbacks = self._get_or_specialize(self._dynamic_inputs.compute_signature(inputs))
        if explanation := active_explanation.get():
            explanation.graph_count += 1
            explanation.fallbacks += fallbacks
        return module.forward(*inputs)


def compile_fx_graph(graph_module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Any:
    """The back end that `torch.compile(model, backend="lamina")` selects."""
    if unsupported := sorted(settings.keys() - {"name"}):  # `name` only labels the graph in PyTorch's logs
        raise UnsupportedError(f"The lamina back end has no {' or '.join(unsupported)}. Omit it from torch.compile.")
    return _CompiledGraph(graph_module).run_graph


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles a PyTorch module or function, calls it once, and returns the ops that ran in PyTorch, with the reasons.

    The module's buffers and PyTorch's random state are restored afterwards.
    """
    buffers = [(x, x.detach().clone()) for x in model.buffers()] if isinstance(model, torch.nn.Module) else []
    explanation = Explanation()
    try:
        with active_explanation.set(explanation), torch.random.fork_rng(devices=[]):
            torch.compile(getattr(model, "_orig_mod", model), backend=compile_fx_graph)(*args, **kwargs)
    finally:
        for buffer, values in buffers:
            buffer.data.copy_(values)
    return explanation
