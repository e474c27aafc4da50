"""Runs the `onnx` package's own test cases for each op that the importer claims."""

import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx_cases import run_in_lamina

from lamina.errors import UnsupportedError
from lamina.onnx.importer import SUPPORTED_OPS, import_model
from lamina.onnx.importer.reader import MIN_OPSET
from lamina.onnx.importer.rules import RULES

# The cases that must raise UnsupportedError. docs/onnx.md lists these limits.
REFUSED_CASES = re.compile(
    r"_(maxpool|averagepool|convtranspose|grid)_3d|averagepool_.d_dilations|maxpool_with_argmax"
    r"|batchnorm_.*training_mode|_blocked"
    r"|training_dropout(?!_zero_ratio)|einsum_batch_diagonal|gemm_high_rank|reduce_(max|min|log_sum_exp)_empty_set"
    r"|resize_.*(n0p5|cubic_asymmetric|tf_crop|antialias)|scatternd_.*(add|mean|multiply|max|min)|gridsample_volumetric"
)
# The importer computes these types in float32, or refuses them.
OTHER_TYPES = re.compile(r"(?i)float16|float[468]|u?int[24]|e4m3|e5m2|e8m0|string|sequence|_opt$")


def collect_cases():
    expected_modules = {op_type.lower() for op_type in SUPPORTED_OPS}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            name = module.name.replace("_", "").replace("rangeop", "range")
            if name in expected_modules or f"{name}alization" in expected_modules:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    return [
        case
        for case in node_cases._NodeTestCases
        if "_expanded" not in case.name
        and not OTHER_TYPES.search(case.name)
        and case.model.graph.node[0].op_type in SUPPORTED_OPS
    ]


CASES = collect_cases()


def to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def run_case(case):
    """Inputs that must be static, such as the shape of a Reshape, become initializers."""
    model, ((inputs, _),) = ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    (opset,) = model.opset_import
    opset.version = max(opset.version, MIN_OPSET)  # a case has the last opset in which its op changed
    arrays = {info.name: to_array(value) for info, value in zip(model.graph.input, inputs, strict=True)}
    for node in model.graph.node:
        for index, name in enumerate(node.input):
            if name in arrays and index in RULES[node.op_type].static_inputs:
                model.graph.initializer.append(numpy_helper.from_array(arrays.pop(name), name))
    return run_in_lamina(import_model(model, Path()), *arrays.values())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case):
    if REFUSED_CASES.search(case.name):
        with pytest.raises(UnsupportedError):
            run_case(case)
        return
    for actual, expected in zip(run_case(case), map(to_array, case.data_sets[0][1]), strict=True):
        np.testing.assert_allclose(actual, expected, case.rtol, max(case.atol, 1e-6), strict=True)


def test_every_supported_op_has_a_case_that_runs():
    assert {case.model.graph.node[0].op_type for case in CASES if not REFUSED_CASES.search(case.name)} == SUPPORTED_OPS
