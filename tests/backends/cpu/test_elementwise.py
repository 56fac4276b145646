import inspect
import itertools

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import emery
from emery.backends.cpu.kernels.elementwise_ops import COMPUTABLE, ELEMENTWISE_OPS
from emery.base.dtypes import dtype_named
from emery.ops import OPERATORS
from tests.support.net import Net, assert_native, checker, floats, small_integers

EDGES = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 100, -100, np.inf, -np.inf, np.nan]


def edge_values(dtype):
    if dtype.kind == "f":
        return np.array(EDGES, dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, *np.array([0, 1, -1, 2, -7]).astype(dtype)], dtype)


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u8"])
def test_shifts_by_any_amount(dtype, direction):
    net, values = Net(28), edge_values(np.dtype(dtype))
    shifted = net.BitShift(*(net.input(name, ["n"], dtype) for name in "xy"), direction=direction)
    amounts = [*values, 7, 8, 31, 32, 63, 64]
    checker(net.model(shifted))(*np.array(list(itertools.product(values, amounts)), dtype).T)


@pytest.mark.parametrize(
    "name",
    sorted(
        ELEMENTWISE_OPS.keys() - {"Cast", "BitCast", "BitShift", "Where", "FlipSignBit", "ToBf16"}
    ),
)
def test_each_operation_on_every_combination_of_edge_values(name):
    parameters = inspect.signature(OPERATORS[name].evaluate).parameters.values()
    arity = sum({"KEYWORD_ONLY": 0, "VAR_POSITIONAL": 2}.get(p.kind.name, 1) for p in parameters)
    tested = 0
    for dtype in map(
        dtype_named, {"f32", "f64", "i64", "i8", "u32", "bool"} & ELEMENTWISE_OPS[name].dtypes.names
    ):
        net = Net(opset=24)
        proto = net.model(
            getattr(net, name)(*(net.input(f"x{i}", ["n"], dtype) for i in range(arity)))
        )
        try:
            reference = emery.load(proto, backend="reference")
        except emery.DtypeMismatchError:
            continue
        columns = np.array(list(itertools.product(edge_values(dtype), repeat=arity))).T
        if name in ("Div", "Mod") and dtype.kind != "f":
            columns = columns[:, columns[1] != 0]
        model = emery.load(proto)
        assert_native(model)
        np.testing.assert_allclose(model(*columns), reference(*columns), 2e-6, 1e-7, strict=True)
        tested += 1
    assert tested


@pytest.mark.parametrize("source", COMPUTABLE.names)
def test_cast_to_every_dtype(source):
    net, dtype = Net(), dtype_named(source)
    x = net.input("x", ["n"], dtype)
    casts = [
        net.Cast(x, to=np_dtype_to_tensor_dtype(dtype_named(name))) for name in COMPUTABLE.names
    ]
    checker(net.model(*casts), share=0, thread_counts=[1])(edge_values(dtype))


def test_lengths_around_vectors_and_chunks(target):
    net = Net()
    x = net.input("x", ["n"])
    check = checker(net.model(net.Add(net.Mul(x, x), x)), share=0)
    for length in (0, 1, target.lanes - 1, target.lanes, target.lanes + 1, 1023, 1025, 100_003):
        check(small_integers(length))


def test_axes_that_may_or_may_not_broadcast():
    net = Net()
    check = checker(net.model(net.Sub(net.input("a", ["p", "q"]), net.input("b", ["r", "s"]))))
    pairs = [(1, 1), (1, 19), (19, 1), (19, 19), (0, 1), (1, 0)]
    for (p, r), (q, s) in itertools.product(pairs, pairs):
        check(floats(p, q), floats(r, s, seed=1))


def test_zero_and_negative_zero_get_different_kernels():
    net = Net()
    x = net.input("x", [2])
    positive, negative = net.load(net.Div(x, 0.0), net.Div(x, -0.0))([1, 2])
    assert (positive.tolist(), negative.tolist()) == ([np.inf] * 2, [-np.inf] * 2)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_integer_division_never_traps(backend):
    net = Net()
    y = net.Div(net.input("a", ["n"], np.int32), net.input("b", ["n"], np.int32), name="share")
    model = net.load(y, backend=backend)
    with pytest.raises(emery.ExecutionError, match=r"'share'.*division by zero"):
        model([4] * 20 + [1], [2] * 20 + [0])
    assert model([-(2**31), -7], [-1, 2]).tolist() == [-(2**31), -3]
