"""Size programs compute what Python's integers do, or else fail."""

import itertools
import re

import numpy as np
import pytest

import emery
from emery.base import dim
from emery.base.guards import Relation, Requirement
from emery.native.size_programs import program_of_checks, program_of_sizes
from tests.support.executables import evaluate_natively, evaluator
from tests.support.net import Net

A, B = dim.symbol("a"), dim.symbol("b")


def test_floor_division_of_every_sign_and_width():
    numbers = [0, 1, 7, 2**31, 2**62 - 1, 2**62, 2**63 - 1]
    for dividend, divisor in itertools.product([A - 9, 9 - A, A * A, 5 - A * A], [B, B - 7, 3 - B]):
        run = evaluator(program_of_sizes([size := dividend // divisor]))
        for a, b in itertools.product(numbers, numbers):
            assert (run({"a": a, "b": b})[0] - size.evaluate({"a": a, "b": b})) % 2**64 == 0


def test_an_overflow_is_a_limit_error():
    assert evaluate_natively(A * A * A // (A * A + 1), {"a": 2**40}) == 2**40 - 1
    for size, a in [(A * A * A // (A * A + 1), 2**43), (A, 2**63)]:
        with pytest.raises(emery.LimitError, match="too large"):
            evaluate_natively(size, {"a": a})
    with pytest.raises(emery.LimitError, match="too large"):
        evaluator(program_of_sizes([A * A], is_checked=True))({"a": 2**30})


@pytest.mark.parametrize("relation", Relation)
def test_requirements_fail_just_where_they_do_not_hold(relation):
    check = evaluator(program_of_checks([Requirement(relation, A, B, "they")], {"a": "here"}))
    for a, b in itertools.product(range(4), range(4)):
        if Requirement(relation, a, b, "").static_truth():
            assert check({"a": a, "b": b}) == []
        else:
            message = f"they are {a} (a) and {b} (b), but {relation.value}; a = {a} here"
            with pytest.raises(emery.DimensionMismatchError, match=f"^{re.escape(message)}$"):
                check({"a": a, "b": b})


@pytest.mark.parametrize(
    ("fact", "good", "bad"), [("3*n+1", 22, 21), ("n*n*n", 27, 28), ("40-2*n", 10, 11)]
)
def test_a_symbol_inside_an_expression_is_found(fact, good, bad):
    net = Net()
    model = net.load(net.Neg(net.input("x", [None])), inputs={"x": fact})
    assert model(np.ones(good, np.float32)).sum() == -good
    with pytest.raises(emery.DimensionMismatchError, match=r"must be .*; n = \d+ from axis 0"):
        model(np.ones(bad, np.float32))
