"""ONNX's own cases: those of single nodes, and its small models."""

import os
import pickle
import random
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import emery
from emery.compat import onnx_backend
from emery.formats.onnx.support import PREFIXES
from emery.formats.onnx.versions import is_supported
from emery.ops import OPERATORS
from scripts import list_operators
from tests.support.net import Net, floats
from tests.support.process import run_python

# docs/onnx.md gives the reasons.
DIFFERENT = (
    r"test_bernoulli.*"
    r"|test_attention_4d_causal_fp16_expanded"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
DIFFERENT_INTERPRETED = DIFFERENT + r"|test_logsoftmax_small_log_probability_.*_expanded.*"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_similar(result, wanted, rtol, atol):
    if wanted is None or isinstance(wanted, list):
        assert type(result) is type(wanted)
        for pair in zip(result or (), wanted or (), strict=True):
            assert_similar(*pair, rtol, atol)
        return
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    if result.dtype.kind in "Oiubc":
        np.testing.assert_array_equal(result, wanted)
        return
    # As in ONNX's own runner, bf16 is allowed two units in its last place.
    rtol = max(rtol, 2**-6) if result.dtype.name == "bfloat16" else rtol
    np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, atol)


def run_case(case, backend, as_weights):
    """Whether the case ran wholly native. With `as_weights`, only its first tensor is fed."""
    (inputs, expected), proto = case.data_sets[0], onnx.ModelProto()
    proto.CopyFrom(case.model)
    feeds = {item.name: plain(x) for item, x in zip(proto.graph.input, inputs, strict=True)}
    tensors = [item.name for item in proto.graph.input if item.type.HasField("tensor_type")]
    for name in tensors[1:] if as_weights else ():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    model = emery.load(proto, backend=backend)
    assert_similar(list(model.run(feeds).values()), plain(list(expected)), case.rtol, case.atol)
    return all(step.executor == "native" for step in model.steps)


@pytest.mark.parametrize(
    ("backend", "as_weights", "least_passed", "least_native"),
    [("reference", False, 2202, 0), ("native", False, 2220, 1286), ("native", True, 2220, 1489)],
)
def test_node_cases(cases, backend, as_weights, least_passed, least_native):
    passed, failures, natively = [], {}, {}
    different = DIFFERENT_INTERPRETED if backend == "reference" else DIFFERENT
    for case in cases:
        try:
            passed.append(run_case(case, backend, as_weights))
            natively.setdefault(operator_of(case), []).append(passed[-1])
        except Exception as error:
            if not re.fullmatch(different, case.name):
                failures[case.name] = repr(error)[:150]
    assert not failures
    assert len(passed) >= least_passed
    assert sum(passed) >= least_native
    if as_weights:
        slow = [name for name, cases in natively.items() if name in OPERATORS and not any(cases)]
        assert [n for n in slow if list_operators.how_it_runs(n) == list_operators.NATIVE] == []


def operator_of(case):
    return case.model.graph.node[0].op_type if len(case.model.graph.node) == 1 else None


def test_the_list_of_operators_is_current():
    # In a process where no other test has registered an operator of its own.
    page = run_python("from scripts.list_operators import page; print(page())")
    assert list_operators.PAGE.read_text().strip() == page.strip()


def test_every_operator_that_onnx_defines_is_there():
    schemas = onnx.defs.get_all_schemas_with_history()
    assert [s.name for s in schemas if not is_supported(PREFIXES[s.domain] + s.name)] == []


def test_damaged_cases_are_refused_or_run_alike(cases, tmp_path):
    by_operator = {}
    for case in filter(operator_of, cases):
        arrays = dict(
            zip(
                (x.name for x in case.model.graph.input),
                plain(list(case.data_sets[0][0])),
                strict=True,
            )
        )
        if all(isinstance(x, np.ndarray | np.generic) for x in arrays.values()):
            pair = case.model, {name: np.asarray(x) for name, x in arrays.items()}
            by_operator.setdefault(operator_of(case), []).append(pickle.dumps(pair))
    del by_operator["Loop"]  # It may rightly run for ever.
    (tmp_path / "cases").write_bytes(pickle.dumps(by_operator))
    source = "from tests.support.mutate_cases import main; main(*sys.argv[1:])"
    is_search = os.environ.get("HYPOTHESIS_PROFILE") == "search"
    for first in random.sample(range(2**32), 20) if is_search else [0]:
        ran, refused = map(int, run_python(source, tmp_path / "cases", first, 800).split())
        assert min(ran, refused) > 200


def read(path, declared):
    if declared.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


SIMPLE = sorted((Path(onnx.backend.test.__file__).parent / "data" / "simple").iterdir())


@pytest.mark.parametrize("folder", SIMPLE, ids=lambda folder: folder.name)
def test_small_models_through_the_backend_interface(folder):
    proto, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
    stored = {tensor.name for tensor in proto.graph.initializer}
    ports = {
        "input": [x for x in proto.graph.input if x.name not in stored],
        "output": proto.graph.output,
    }
    inputs, expected = (
        [read(data / f"{kind}_{at}.pb", item) for at, item in enumerate(items)]
        for kind, items in ports.items()
    )
    assert_similar(list(onnx_backend.prepare(proto, rtol=1e-3).run(inputs)), expected, 1e-3, 1e-7)


def test_the_backend_interface():
    net, x = Net(), floats(2, 3)
    proto = net.model(net.Neg(net.input("x", [2, 3]), out="y"))
    for inputs in (x, [x], {"x": x}):
        np.testing.assert_array_equal(onnx_backend.run_model(proto, inputs)["y"], -x)
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    (old,) = onnx_backend.run_node(node, [np.zeros((1, 2, 2), np.float32)], opset_version=11)
    assert old.ravel().tolist() == [0.25] * 4
    assert onnx_backend.Backend.supports_device("CPU")
    assert not onnx_backend.is_compatible(proto, "CUDA:0")
    with pytest.raises(emery.BackendError, match="CUDA"):
        onnx_backend.prepare(proto, "CUDA")
