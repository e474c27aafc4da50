"""Processes with unusual start-up code or security policies."""

import gc
import os
import subprocess
import sys
import weakref

import pytest

import lamina
from lamina import nn
from lamina.backends.cpu import kernel_cache

DENY_EXECUTABLE_MEMORY = """
import ctypes, sys
import lamina
PR_SET_MDWE = 65
if ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0):
    sys.exit(77)
(lamina.ones(4) * 2).numpy()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="PR_SET_MDWE is a Linux policy")
def test_denied_executable_memory_is_an_error_with_a_remedy():
    result = subprocess.run([sys.executable, "-c", DENY_EXECUTABLE_MEMORY], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert result.returncode == 1 and "MemoryDenyWriteExecute=no" in result.stderr


@pytest.mark.slow
def test_start_up_output_does_not_break_compilation(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster')")
    monkeypatch.setattr(sys, "path", [os.curdir, str(tmp_path), *sys.path[1:]])
    assert "winograd_forward" in kernel_cache.build_objects()


def test_a_profile_keeps_no_module_alive():
    module = nn.Sequential(nn.Linear(4, 4))
    with lamina.profile(module) as profile:
        module(lamina.ones(2, 4)).sum().item()
    reference = weakref.ref(module[0])
    del module
    gc.collect()
    assert reference() is None and "0" in {step.layer for step in profile.steps}
