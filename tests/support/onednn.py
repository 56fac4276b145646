import os
import platform

import pytest


def has_onednn():
    """The extra `test` installs it on x86-64 Linux, so there its absence must fail, not skip."""
    is_served = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return is_served or "EMERY_ONEDNN_LIBRARY" in os.environ


needs_onednn = pytest.mark.skipif(not has_onednn(), reason="no oneDNN wheel for this platform")


def assert_products_offloaded(model):
    products = [step for step in model.steps if "Conv" in step.name or "MatMul" in step.name]
    heavy = [step for step in products if not step.name.endswith("(copy)")]
    assert {step.executor for step in heavy} == {"onednn"}
    # Python drives a loop whose body has a oneDNN step.
    assert {step.name for step in model.steps if step.executor == "numpy"} <= {"Repeat"}
