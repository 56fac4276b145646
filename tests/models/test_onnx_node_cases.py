"""ONNX's own cases, for the operators and types that Emery has."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import emery

# Cases that Emery runs with another result, and why.
DIFFERENT = re.compile(
    # Spelled out as Log(ReduceSum(Exp)), the sum rounds to 1 in any engine.
    r"test_logsoftmax_small_log_probability_.*_expanded.*"
    # Two of 192 elements differ in the last place of f16, by the order of summation.
    r"|test_attention_4d_causal_fp16_expanded"
    # The expected values count taps beyond the padding; onnxruntime agrees with Emery.
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [c for c in load_model_tests(kind="node") if not DIFFERENT.fullmatch(c.name)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_case(case, backend, as_weights):
    """Whether the case ran wholly native. With `as_weights`, only its first input is fed."""
    (inputs, expected), proto = case.data_sets[0], onnx.ModelProto()
    proto.CopyFrom(case.model)
    feeds = dict(zip((item.name for item in proto.graph.input), map(as_array, inputs), strict=True))
    for name in list(feeds)[1:] if as_weights else ():
        if isinstance(feeds[name], np.ndarray | np.generic):
            proto.graph.initializer.append(
                numpy_helper.from_array(np.asarray(feeds.pop(name)), name)
            )
    model = emery.load(proto, backend=backend)
    for result, wanted in zip(model.run(feeds).values(), map(as_array, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        # As in ONNX's own runner, bf16 is allowed two units in its last place.
        rtol = max(case.rtol, 2**-6) if result.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, case.atol)
    return all(step.executor == "native" for step in model.steps)


@pytest.mark.parametrize(
    ("backend", "as_weights", "least_passed", "least_native"),
    [("reference", False, 1062, 0), ("native", False, 1062, 768), ("native", True, 1062, 899)],
)
def test_each_case_passes_or_is_refused(cases, backend, as_weights, least_passed, least_native):
    passed, failures = [], {}
    for case in cases:
        try:
            passed.append(run_case(case, backend, as_weights))
        except emery.UnsupportedOperatorError:
            pass
        except Exception as error:
            failures[case.name] = repr(error)[:150]
    assert not failures
    assert len(passed) >= least_passed
    assert sum(passed) >= least_native
