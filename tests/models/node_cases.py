"""Load and run ONNX's node test cases.

`python -m tests.models.node_cases` rewrites the list of the cases that are not wholly native.
"""

import contextlib
import functools
import os
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import emery

# In the last mode only the first tensor is fed, and the others become initializers.
MODES = REFERENCE, NATIVE, NATIVE_CONSTANTS = "reference", "native", "native_constants"

_NOT_NATIVE_FILE = Path(__file__).with_name("node_cases_not_native.txt")
_NOT_NATIVE_HEADER = """\
# The node cases that may have a step that is not native, each with the modes in which it may.
# `python -m tests.models.node_cases` writes this file.
"""

# The cases whose expected values Emery does not give. docs/onnx.md has the reasons.
RANDOM_CASES = re.compile(r"test_bernoulli.*")
_DIFFERENT = re.compile(
    rf"{RANDOM_CASES.pattern}"
    r"|test_attention_4d_causal_fp16_expanded"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
_DIFFERENT_IN_REFERENCE = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?")


def is_known_to_differ(name, mode):
    return bool(
        _DIFFERENT.fullmatch(name)
        or (mode == REFERENCE and _DIFFERENT_IN_REFERENCE.fullmatch(name))
    )


def _generate_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: pickle.dumps(case) for case in load_model_tests(kind="node")}


@functools.cache
def pickled_cases(config):
    """The pickle of each case, by name.

    ONNX takes seconds to generate the cases, and every pytest process needs their names during
    collection, so they are kept in pytest's cache.
    """
    if not hasattr(config, "cache"):
        return _generate_cases()
    path = config.cache.mkdir("node-cases") / f"onnx-{onnx.__version__}-numpy-{np.__version__}"
    if not path.exists():
        # The rename is atomic, so that another worker never reads half a file.
        temporary = path.with_name(f"{path.name}.{os.getpid()}")
        temporary.write_bytes(pickle.dumps(_generate_cases()))
        # Windows cannot replace the file of a worker that came first, and may be reading it.
        with contextlib.suppress(FileExistsError):
            temporary.rename(path)
        temporary.unlink(missing_ok=True)
    return pickle.loads(path.read_bytes())


@functools.cache
def _not_native():
    rows = (line.split() for line in _NOT_NATIVE_FILE.read_text().splitlines() if line[0] != "#")
    return {(name, mode) for name, *modes in rows for mode in modes}


def must_be_native(name, mode):
    """Whether the case must pass with native steps alone."""
    is_exempt = mode == REFERENCE or is_known_to_differ(name, mode)
    return not is_exempt and (name, mode) not in _not_native()


def operator_of(case):
    """The operator of a case that has a single node, and otherwise None."""
    return case.model.graph.node[0].op_type if len(case.model.graph.node) == 1 else None


def to_numpy(value):
    if isinstance(value, list):
        return list(map(to_numpy, value))
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def feeds_of(case):
    inputs, _ = case.data_sets[0]
    return {item.name: to_numpy(x) for item, x in zip(case.model.graph.input, inputs, strict=True)}


def assert_similar(result, expected, rtol, atol):
    """Compare tensors, sequences or optionals as ONNX's own runner does."""
    if expected is None or isinstance(expected, list):
        assert type(result) is type(expected)
        for pair in zip(result or (), expected or (), strict=True):
            assert_similar(*pair, rtol, atol)
        return
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if result.dtype.kind in "Oiubc":
        np.testing.assert_array_equal(result, expected)
        return
    rtol = max(rtol, 2**-6) if result.dtype.name == "bfloat16" else rtol  # Two ULPs.
    np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, atol)


def run_case(case, mode):
    """Check a case's results, and return the names of the steps that were not native."""
    proto, feeds = onnx.ModelProto(), feeds_of(case)
    proto.CopyFrom(case.model)
    tensors = [item.name for item in proto.graph.input if item.type.HasField("tensor_type")]
    for name in tensors[1:] if mode == NATIVE_CONSTANTS else ():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    model = emery.load(proto, backend="reference" if mode == REFERENCE else "native")
    expected = to_numpy(list(case.data_sets[0][1]))
    assert_similar(list(model.run(feeds).values()), expected, case.rtol, case.atol)
    return [step.name for step in model.steps if step.executor != "native"]


def _write_not_native():
    lines = []
    for name, pickled in sorted(_generate_cases().items()):
        passing = (m for m in (NATIVE, NATIVE_CONSTANTS) if not is_known_to_differ(name, m))
        if modes := [mode for mode in passing if run_case(pickle.loads(pickled), mode)]:
            lines.append(f"{name} {' '.join(modes)}\n")
    _NOT_NATIVE_FILE.write_text(_NOT_NATIVE_HEADER + "".join(lines))


if __name__ == "__main__":
    _write_not_native()
