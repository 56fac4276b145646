"""Symbolic sizes: simplification, parsing, evaluation and limits."""

import functools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

import emery
from emery import Dim
from emery.base import dim
from emery.base.size_parser import parse_size
from tests.support.executables import evaluate_natively

_OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "/": (dim.floor_divide, lambda a, b: a // b if b else 0),
    "min": (dim.minimum, min),
    "max": (dim.maximum, max),
}
trees = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9),
    lambda inner: st.tuples(st.sampled_from(list(_OPERATIONS)), inner, inner),
    max_leaves=10,
)
values = st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 3) | st.integers(0, 1000)))


def compute(tree, sizes=None):
    """Evaluate an expression tree symbolically, or in plain integers if `sizes` is given."""
    if isinstance(tree, tuple):
        name, left, right = tree
        return _OPERATIONS[name][sizes is not None](compute(left, sizes), compute(right, sizes))
    if isinstance(tree, int):
        return tree
    return dim.symbol(tree) if sizes is None else sizes[tree]


@given(st.lists(trees, min_size=10, max_size=10), values)
def test_simplifying_never_changes_the_value(forest, sizes):
    for tree in forest:
        size, expected = compute(tree), compute(tree, sizes)
        assert dim.evaluate(size, sizes) == expected
        assert evaluate_natively(size, sizes) == expected
        low, high = dim.bounds(size)
        assert low <= expected <= high


@given(trees)
def test_text_parses_back(tree):
    size = compute(tree)
    assert parse_size(str(size)) == size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("(4*S+2)/2", "2*S+1"),
        ("(a+b)*(a-b)", "a*a-b*b"),
        ("((h-1)/2+1-1)/2+1", "(h+3)/4"),
        ("min(n,n+1)", "n"),
        ("max(n,0)", "n"),
        ("min(min(n,5),n)", "min(5,n)"),
        ("broadcast(n,1,n)", "n"),
        ("broadcast(n,min(n,512))", "n"),
        ("n-n+3", "3"),
    ],
)
def test_equal_sizes_compare_equal(left, right):
    assert Dim.parse(left) == Dim.parse(right)
    assert hash(Dim.parse(left)) == hash(Dim.parse(right))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("max(n,1)", "n"),
        ("n/2*2", "n"),
        ("broadcast(n,min(n,1))", "n"),
        ("broadcast(a,b)", "max(a,b)"),
    ],
)
def test_sizes_that_can_differ_compare_unequal(left, right):
    assert Dim.parse(left) != Dim.parse(right)


@pytest.mark.parametrize("text", ["", "1.5", "n**2", "n/0", "f(n)", "n n", "a.b", "\0"])
def test_bad_text_is_refused(text):
    with pytest.raises(emery.ModelError, match="is not a size"):
        Dim.parse(text)


def test_text_that_nests_too_deep_is_refused():
    with pytest.raises(emery.LimitError):
        Dim.parse("(" * 5000)


def test_nested_maxima_flatten_through_a_constant_offset():
    n = dim.symbol("n")
    assert dim.maximum(dim.maximum(n - 1, 0) - 2, 0) == dim.maximum(n - 3, 0)


def test_a_minimum_of_many_symbols():
    sizes = {f"n{index}": 100 + index * 7 % 40 for index in range(1, 40)}
    smallest = functools.reduce(dim.minimum, map(dim.symbol, sizes))
    assert smallest.evaluate(sizes) == evaluate_natively(smallest, sizes) == 101


def test_a_sum_of_thousands_of_symbols_is_compiled():
    sizes = {f"n{index}": index for index in range(5000)}
    assert evaluate_natively(dim.total(map(dim.symbol, sizes)), sizes) == sum(range(5000))


def test_the_full_text_of_shared_subexpressions_is_limited():
    size = dim.symbol("n")
    for index in range(30):
        size = size // 2 + dim.minimum(size, dim.symbol(f"m{index}")) // 3
        size = dim.floor_divide(size, dim.symbol("k"))
    with pytest.raises(emery.LimitError, match="50000 characters"):
        dim.full_text(size)


def test_runaway_expressions_are_refused():
    size = dim.symbol("n")
    with pytest.raises(emery.LimitError):
        for _ in range(100):
            size = dim.maximum(size * size // 3, size + 7)


def test_memoized_arithmetic_tells_apart_symbols_that_differ_only_in_their_bounds():
    free, small = dim.symbol("n"), dim.symbol("n", (0, 7))
    for _ in range(2):
        assert [str(dim.minimum(n // 2, 4)) for n in (free, small)] == ["min(4,n/2)", "n/2"]
        assert [dim.bounds(n + 1)[1] for n in (free, small)] == [float("inf"), 8]
