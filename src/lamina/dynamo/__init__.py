"""The `torch.compile` back end. No other package imports PyTorch."""

from lamina.dynamo.backend import compile_fx_graph, explain
from lamina.dynamo.explanation import Explanation, Fallback

__all__ = ["Explanation", "Fallback", "compile_fx_graph", "explain"]
