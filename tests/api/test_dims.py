"""`emery.Dim` and `assume=`."""

import operator
import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import emery
from emery import Dim
from tests.support.net import Net, floats

S, N = Dim.parse("S"), Dim.parse("N")

texts = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9).map("({})".format),
    lambda inner: (
        st.builds("({}{}{})".format, inner, st.sampled_from("+-*/%"), inner)
        | st.builds("{}({},{})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=9,
)
sizes = st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 2) | st.integers(0, 500)))


def evaluate_in_python(text, values):
    """The value of a size's text as Python computes it, or None for a division by zero."""
    try:
        return eval(text.replace("/", "//"), {}, values)
    except ZeroDivisionError:
        return None


@given(st.lists(texts, min_size=8, max_size=8), sizes)
def test_simplifying_printing_and_substituting_keep_the_value(all_texts, values):
    for text in all_texts:
        if (expected := evaluate_in_python(text, values)) is None:
            continue
        size = Dim.parse(text)
        assert size.evaluate(values) == expected
        assert Dim.parse(str(size)) == size == pickle.loads(pickle.dumps(size))
        assert (
            size.substitute(a=values["a"], b=Dim("d") + values["b"]).evaluate(values, d=0)
            == expected
        )
        low, high = size.bounds()
        assert (low is None or low <= expected) and (high is None or expected <= high)


@given(texts, sizes, st.integers(0, 4), st.integers(0, 4))
def test_simplifying_under_true_assumptions_keeps_the_value(text, values, below, above):
    assume((expected := evaluate_in_python(text, values)) is not None)
    a, b, c = map(values.get, "abc")
    assumptions = [f"{2 * a - below} <= 2*a < {2 * a + above + 1}", f"-b > {-b - above - 1}"]
    assumptions.append(f"c == a + {c - a}")
    assert Dim.parse(text).simplify(assumptions).evaluate(values) == expected
    low, high = Dim.parse(text).bounds(assumptions)
    assert (low is None or low <= expected) and (high is None or expected <= high)


@given(st.integers(0, 50), st.integers(-7, 7).filter(bool))
def test_operators_agree_with_integers(value, number):
    for function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
        assert function(S, number).evaluate(S=value) == function(value, number)
        assert function(number, S + 1).evaluate(S=value) == function(number, value + 1)
    assert S.ceil_div(number).evaluate(S=value) == -(-value // number)
    assert S.min(number).evaluate(S=value) == min(value, number)
    assert Dim.max(number, -S).evaluate(S=value) == max(-value, number)


def test_canonical_forms_and_constants():
    assert Dim.parse("(4*S+2)/2") == Dim.parse("2*S+1") == np.int64(2) * S + 1
    assert S.ceil_div(2) == (S + 1) // 2
    three = S + 3 - S
    assert three == 3 and hash(three) == hash(3) and [0, 1, 2, 9][three] == 9
    assert three.symbols == set() and three.evaluate() == 3
    assert (S * N).symbols == {"S", "N"}
    assert (S + 2 * N).substitute(S=N, N=S) == N + 2 * S
    assert S != "S"


def test_bounds_and_assumptions():
    assert (S.bounds(), (3 - S).bounds(), S.min(7).bounds()) == ((0, None), (None, 3), (0, 7))
    assert (2 * S + 1).bounds("1 <= S <= 512") == (3, 1025)
    assert S.max(1).simplify("S >= 1") == S != S.max(1)
    assert S.max(1).simplify("S >= 1").max(1) == S.max(1)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: (S + N).evaluate(S=1),
        lambda: S.evaluate(S=-1),
        lambda: S // 0,
        lambda: S.substitute(S=1.5),
        lambda: Dim.parse(5),
        lambda: S.bounds("S"),
        lambda: S.bounds("S != 1"),
        lambda: S.bounds(["S > 4", "S < 5"]),
        lambda: S.bounds(["S == 4", "S == 5"]),
    ],
)
def test_mistakes(mistake):
    with pytest.raises(emery.Error):
        mistake()


def load_slice_model(**options):
    net = Net()
    return net.load(net.Slice(net.input("x", ["S"]), [1], [513]), **options)


def test_an_assumption_simplifies_and_is_checked_on_every_run():
    assert load_slice_model().outputs[0].shape != (S - 1,)
    model = load_slice_model(assume=["1 <= S", "S <= 512"])
    assert model.outputs[0].shape == (S - 1,)
    for length in (0, 513, 0):
        with pytest.raises(
            emery.DimensionMismatchError, match=f"assumption.*S = {length}.*input 'x'"
        ):
            model(floats(length))
        assert model([1, 2]).tolist() == [2]


def test_an_assumption_that_only_checks():
    model = load_slice_model(assume="S % 8 == 0")
    assert len(model(floats(16))) == 15
    with pytest.raises(emery.DimensionMismatchError, match="S % 8 == 0"):
        model(floats(12))


@pytest.mark.parametrize("assumed", ["m == n", "n == m", "m == 2"])
def test_an_assumed_equality_holds_for_every_axis_of_that_name(assumed):
    net = Net()
    inputs = [net.input(name, [axis]) for name, axis in zip("abc", "nmm", strict=True)]
    model = net.load(net.Concat(*inputs, axis=0), assume=assumed)
    assert len(model(floats(2), floats(2), floats(2))) == 6
    for b, c in [(3, 3), (2, 3)]:
        with pytest.raises(emery.DimensionMismatchError):
            model(floats(2), floats(b), floats(c))


def test_an_assumption_about_an_unknown_symbol():
    with pytest.raises(emery.VariableNotFoundError, match="symbol named 'T'"):
        load_slice_model(assume="T >= 1")


def test_a_shape_error_names_the_node_the_expression_and_the_input():
    net = Net()
    halved = net.MaxPool(net.input("x", [1, 1, "S"]), kernel_shape=[2], strides=[2])
    model = net.load(net.MatMul(halved, floats(4, 2), name="head"))
    message = r"MatMul node 'head'.* 5 \(S/2\) and 4.*S = 10 from axis 2 of input 'x'"
    with pytest.raises(emery.DimensionMismatchError, match=message):
        model(floats(1, 1, 10))
