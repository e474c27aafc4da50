"""Indices whose values are unknown while a module is captured."""

import numpy as np
from classifier_cases import Function, make_batch

import lamina
from lamina.capture.tracer import trace_module
from lamina.ops.reduction import CUMSUM


def select_last_column(x):
    column = (x[0, 0, 0, :1] * 0).long() - 1
    return x[:, :, lamina.tensor([2]), column]


def test_a_negative_index_among_several_counts_from_the_end_when_frozen():
    images = make_batch(2)
    np.testing.assert_array_equal(lamina.freeze(Function(select_last_column))(images), images[:, :, 2, -1:])


def test_a_trace_at_one_batch_size_has_a_constant_index_range():
    """`cumsum` has no native kernel."""
    trace = trace_module(Function(lambda x: x.topk(2, 1).values), (2, 5))
    assert CUMSUM not in [node.op for node in trace.ops]
