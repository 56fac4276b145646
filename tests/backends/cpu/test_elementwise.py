"""Elementwise kernels, alone and fused, against the interpreter and per-element error bounds."""

import inspect
import itertools

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import emery
from emery.backends.cpu.kernels.elementwise_ops import COMPUTABLE, ELEMENTWISE_OPS
from emery.base.dtypes import dtype_named
from emery.ops import OPERATORS
from tests.support.error_bounds import assert_within_bounds, error_bounds
from tests.support.net import Net, assert_native, checker, floats, small_integers, wide_range_floats

FLOAT_EDGE_VALUES = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 100, -100, np.inf, -np.inf, np.nan]
# The operators whose operands all have one dtype, and that need no attribute.
INTERNAL = {"FlipSignBit", "ToBf16", "Probit"}
NAMES = sorted(ELEMENTWISE_OPS.keys() - {"Cast", "BitCast", "BitShift", "Where"} - INTERNAL)
PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
PREDICATES |= {"And", "Or", "Xor", "Not"}
F32_NAMES = [n for n in NAMES if "f32" in ELEMENTWISE_OPS[n].dtypes.names and n not in PREDICATES]


def arity_of(name):
    """How many operands to give an operator. A variadic one gets two."""
    parameters = inspect.signature(OPERATORS[name].evaluate).parameters.values()
    return sum({"KEYWORD_ONLY": 0, "VAR_POSITIONAL": 2}.get(p.kind.name, 1) for p in parameters)


def edge_values(dtype):
    if dtype.kind == "f":
        return np.array(FLOAT_EDGE_VALUES, dtype)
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


@pytest.mark.parametrize("name", NAMES)
def test_each_operator_on_every_combination_of_edge_values(name):
    arity, tested = arity_of(name), 0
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
        operands = np.array(list(itertools.product(edge_values(dtype), repeat=arity))).T
        if name in ("Div", "Mod") and dtype.kind != "f":
            operands = operands[:, operands[1] != 0]
        model = emery.load(proto)
        assert_native(model)
        np.testing.assert_allclose(model(*operands), reference(*operands), 2e-6, 1e-7, strict=True)
        feeds = {f"x{i}": x for i, x in enumerate(operands)}
        assert_within_bounds(model.run(feeds), error_bounds(proto, feeds))
        tested += 1
    assert tested


@pytest.mark.parametrize("name", F32_NAMES)
def test_each_operator_is_accurate_on_small_elements_beside_large(name):
    net, arity = Net(opset=24), arity_of(name)
    y = getattr(net, name)(*(net.input(f"x{i}", ["n"]) for i in range(arity)))
    check = checker(net.model(y), thread_counts=[1], require_bounds=True)
    for exponents in [(-30, 30), (-3, 2)]:
        check(*(wide_range_floats(2003, seed=i, exponents=exponents) for i in range(arity)))


CHAINS = {
    "silu": lambda net, x, y: net.Mul(net.Mul(x, net.Sigmoid(x)), y),
    "log sigmoid": lambda net, x, y: net.Neg(net.Softplus(net.Neg(net.Mul(x, y)))),
    "tanh gelu": lambda net, x, y: net.Gelu(net.Add(x, y), approximate="tanh"),
    "decomposed gelu": lambda net, x, y: net.Mul(
        net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5
    ),
    "gaussian": lambda net, x, y: net.Mul(net.Exp(net.Div(net.Pow(x, 2.0), -3.0)), y),
    "hypotenuse": lambda net, x, y: net.Sqrt(net.Add(net.Mul(x, x), net.Mul(y, y))),
    "cancellation": lambda net, x, y: net.Sub(net.Mul(net.Add(x, y), 0.1), net.Mul(x, 0.1)),
    "attributes": lambda net, x, y: net.Sum(
        net.Celu(x, alpha=0.3), net.Elu(y, alpha=2.5), net.Swish(y, alpha=1.702)
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_fused_chains_are_accurate_on_small_elements_beside_large(name):
    net = Net(opset=24)
    result = CHAINS[name](net, net.input("x", ["n"]), net.input("y", ["n"]))
    check = checker(net.model(result), thread_counts=[1], require_bounds=True)
    check(wide_range_floats(2003), wide_range_floats(2003, seed=1))


@pytest.mark.parametrize("source", COMPUTABLE.names)
def test_cast_to_every_dtype(source):
    net, dtype = Net(), dtype_named(source)
    x = net.input("x", ["n"], dtype)
    casts = [
        net.Cast(x, to=np_dtype_to_tensor_dtype(dtype_named(name))) for name in COMPUTABLE.names
    ]
    checker(net.model(*casts), tolerance=0, thread_counts=[1])(edge_values(dtype))


def test_lengths_around_vectors_and_chunks(target):
    net = Net()
    x = net.input("x", ["n"])
    check = checker(net.model(net.Add(net.Mul(x, x), x)), tolerance=0)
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
    y = net.Div(net.input("a", ["n"], np.int32), net.input("b", ["n"], np.int32), name="quotient")
    model = net.load(y, backend=backend)
    with pytest.raises(emery.ExecutionError, match=r"'quotient'.*division by zero"):
        model([4] * 20 + [1], [2] * 20 + [0])
    assert model([-(2**31), -7], [-1, 2]).tolist() == [-(2**31), -3]
