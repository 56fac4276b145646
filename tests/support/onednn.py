"""Helpers for the tests that need the oneDNN library."""

import os
import platform

import pytest


def has_onednn():
    """Whether oneDNN should be present.

    The extra `test` installs it on x86-64 Linux, so there its absence must fail a test, not skip
    it.
    """
    has_wheel = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return has_wheel or "EMERY_ONEDNN_LIBRARY" in os.environ


needs_onednn = pytest.mark.skipif(not has_onednn(), reason="no oneDNN wheel for this platform")


def assert_gemms_offloaded(model):
    """Assert that oneDNN runs every convolution and MatMul, and NumPy nothing but loops."""
    gemms = [step for step in model.steps if "Conv" in step.name or "MatMul" in step.name]
    computing = [step for step in gemms if not step.name.endswith("(copy)")]
    assert {step.executor for step in computing} == {"onednn"}
    # Python drives a loop whose body has a oneDNN step.
    assert {step.name for step in model.steps if step.executor == "numpy"} <= {"WhileLoop"}
