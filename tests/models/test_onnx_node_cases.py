"""ONNX's backend tests: the node cases, and the small models.

Select a node case by its name, as in `pytest tests/models -k test_abs`.
"""

import os
import pickle
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import emery
from emery.base.dtypes import PRIMITIVE
from emery.compat import onnx_backend
from emery.formats.onnx.adapters import is_supported
from emery.formats.onnx.resolution import DOMAIN_PREFIXES
from emery.ops import OPERATORS
from scripts import list_operators
from tests.models.node_cases import (
    MODES,
    NATIVE,
    NATIVE_CONSTANTS,
    RANDOM_CASES,
    REFERENCE,
    assert_similar,
    feeds_of,
    is_known_to_differ,
    must_be_native,
    operator_of,
    pickled_cases,
    run_case,
    to_numpy,
)
from tests.support.net import Net, floats
from tests.support.process import run_python


@pytest.fixture(scope="module")
def cases(pytestconfig):
    return list(map(pickle.loads, pickled_cases(pytestconfig).values()))


def pytest_generate_tests(metafunc):
    if metafunc.function is test_node_case:
        names = pickled_cases(metafunc.config)
        metafunc.parametrize(("name", "mode"), [parameters(n, m) for n in names for m in MODES])


def parameters(name, mode):
    xfail = pytest.mark.xfail(
        reason="a known difference; see docs/onnx.md",
        raises=AssertionError,
        strict=not RANDOM_CASES.fullmatch(name),  # Random numbers may match by chance.
    )
    return pytest.param(name, mode, marks=xfail) if is_known_to_differ(name, mode) else (name, mode)


def test_node_case(pytestconfig, name, mode):
    other_steps = run_case(pickle.loads(pickled_cases(pytestconfig)[name]), mode)
    if must_be_native(name, mode):
        assert other_steps == []


@pytest.mark.parametrize(
    ("mode", "min_passing", "min_native"),
    [(REFERENCE, 2202, 0), (NATIVE, 2220, 1723), (NATIVE_CONSTANTS, 2220, 1903)],
)
def test_enough_cases_must_pass_and_be_native(pytestconfig, mode, min_passing, min_native):
    """`test_node_case` holds each case to the expectations that are counted here."""
    names = pickled_cases(pytestconfig)
    assert sum(not is_known_to_differ(name, mode) for name in names) >= min_passing
    assert sum(must_be_native(name, mode) for name in names) >= min_native


def test_each_operator_documented_as_native_has_a_native_case(cases):
    passing = [case for case in cases if not is_known_to_differ(case.name, NATIVE_CONSTANTS)]
    native = {"SequenceInsert", "SplitToSequence"}  # Their cases give sequences as outputs.
    native |= {operator_of(case) for case in passing if must_be_native(case.name, NATIVE_CONSTANTS)}
    others = {name for name in map(operator_of, passing) if name and name in OPERATORS} - native
    assert {
        name for name in others if list_operators.how_it_runs(name) == list_operators.NATIVE
    } == set()


def test_each_case_that_is_not_native_is_of_a_documented_form(cases):
    documented = {name for names in list_operators.EXCEPTIONS for name in names.split()}

    def is_plain(value):
        is_tensor = isinstance(value, np.ndarray | np.generic)
        return is_tensor and value.dtype in PRIMITIVE

    def is_documented(case):
        name, tensors = operator_of(case), to_numpy([*case.data_sets[0][0], *case.data_sets[0][1]])
        if not name or list_operators.how_it_runs(name) != list_operators.NATIVE:
            return True
        return name in documented or not all(map(is_plain, tensors))

    passing = (case for case in cases if not is_known_to_differ(case.name, NATIVE_CONSTANTS))
    others = (case for case in passing if not must_be_native(case.name, NATIVE_CONSTANTS))
    assert [case.name for case in others if not is_documented(case)] == []


def test_the_list_of_operators_is_current():
    # In a process where no other test has registered an operator of its own.
    page = run_python("from scripts.list_operators import page; print(page())")
    assert list_operators.PAGE.read_text().strip() == page.strip()


def test_every_operator_that_onnx_defines_is_supported():
    schemas = onnx.defs.get_all_schemas_with_history()
    assert [s.name for s in schemas if not is_supported(DOMAIN_PREFIXES[s.domain] + s.name)] == []


@pytest.mark.slow
def test_mutated_cases_are_refused_or_agree_on_both_backends(cases, tmp_path):
    by_operator = {}
    for case in filter(operator_of, cases):
        arrays = feeds_of(case)
        if all(isinstance(x, np.ndarray | np.generic) for x in arrays.values()):
            pair = case.model, {name: np.asarray(x) for name, x in arrays.items()}
            by_operator.setdefault(operator_of(case), []).append(pickle.dumps(pair))
    del by_operator["Loop"]  # A mutant may legitimately loop forever.
    (tmp_path / "cases").write_bytes(pickle.dumps(by_operator))
    source = "from tests.support.mutate_cases import main; main(*sys.argv[1:])"
    is_search = os.environ.get("HYPOTHESIS_PROFILE") == "search"
    for first_seed in random.sample(range(2**32), 20) if is_search else [0]:
        ran, refused = map(int, run_python(source, tmp_path / "cases", first_seed, 800).split())
        assert min(ran, refused) > 200


def read_value(path, declared):
    if declared.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return numpy_helper.to_array(onnx.load_tensor(path))


SMALL_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/simple").iterdir())


@pytest.mark.parametrize("folder", SMALL_MODELS, ids=lambda folder: folder.name)
def test_small_models_through_the_backend_interface(folder):
    proto, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
    initializers = {tensor.name for tensor in proto.graph.initializer}
    declarations = {
        "input": [x for x in proto.graph.input if x.name not in initializers],
        "output": proto.graph.output,
    }
    inputs, expected = (
        [read_value(data / f"{kind}_{i}.pb", item) for i, item in enumerate(items)]
        for kind, items in declarations.items()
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
