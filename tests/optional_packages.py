"""Skips the tests that need a package which this Python may lack."""

import pytest


def import_onnxruntime():
    """Returns the module, or skips the calling test."""
    __tracebackhide__ = True
    reason = "needs onnx and onnxruntime; ONNX Runtime has no build for Python 3.15"
    pytest.importorskip("onnx", reason=reason)
    return pytest.importorskip("onnxruntime", reason=reason)
