"""Every op and attribute that version 1 could store still has a Python name."""

import json
from pathlib import Path

import pytest

import lamina.backends.cpu.lowering
import lamina.nn
import lamina.optim  # noqa: F401  (these modules register ops)
from lamina.capture.stored_names import IGNORED_FIELDS, PYTHON_FIELD_NAMES, PYTHON_OP_NAMES
from lamina.graph import OPS

VERSION_1_OPS = json.loads(Path(__file__).with_name("version_1_ops.json").read_text())


@pytest.mark.parametrize("stored_name", VERSION_1_OPS)
def test_a_stored_op_resolves_with_all_its_attributes(stored_name):
    op = OPS[PYTHON_OP_NAMES.get(stored_name, stored_name)]
    expected = {PYTHON_FIELD_NAMES.get(key, key) for key in VERSION_1_OPS[stored_name]} - IGNORED_FIELDS
    assert expected <= set(op.attrs_type._fields if op.attrs_type else ())
