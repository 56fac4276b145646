"""MatMul. Small integers make every sum exact, so results must equal those in f64."""

import itertools

import numpy as np
import pytest

from emery.backends.cpu.microkernels.gemm import choose_tile
from tests.support.net import Net, checker, floats, small_integers


def around(*sizes):
    """The sizes 0 and 1, and each given size with its two neighbors."""
    return sorted({0, 1, *(size + step for size in sizes for step in (-1, 0, 1))})


def exact(a, b):
    return np.matmul(a.astype(np.float64), b.astype(np.float64))


@pytest.mark.parametrize("k", [0, 1, 7])
def test_constant_b(target, k):
    tile = choose_tile(target, 1024)
    for n in around(tile.nr):
        net, b = Net(), small_integers(k, n)
        check = checker(net.model(net.MatMul(net.input("a", ["m", k]), b)), tolerance=0)
        for rows in around(tile.mr, 2 * tile.mr, 8):
            a = small_integers(rows, k)
            np.testing.assert_array_equal(check(a), exact(a, b))


@pytest.mark.parametrize("transposed", [False, True])
def test_b_given_at_run_time(target, transposed):
    net, tile = Net(), choose_tile(target, 1024)
    a, b = net.input("a", ["m", "k"]), net.input("b", ["n", "k"] if transposed else ["k", "n"])
    check = checker(net.model(net.Gemm(a, b, transB=int(transposed))), tolerance=0)
    sizes = around(tile.mr, 13), around(4, target.lanes), around(tile.nr, 2 * tile.nr)
    for m, k, n in itertools.product(*sizes):
        a, b = small_integers(m, k), small_integers(k, n, seed=1)
        np.testing.assert_array_equal(check(a, b.T if transposed else b), exact(a, b))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 700, 333), (250, 1100, 130), (1500, 9, 1200)])
def test_many_blocks_and_groups(is_constant, m, k, n):
    net, a, b = Net(), small_integers(m, k), small_integers(k, n)
    y = net.MatMul(net.input("a", ["m", k]), b if is_constant else net.input("b", ["k", "n"]))
    check = checker(net.model(y), tolerance=0, thread_counts=(1, 2, 5))
    np.testing.assert_array_equal(check(a) if is_constant else check(a, b), exact(a, b))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 3, 4, 5), (5, 18)),
        ((4, 5), (2, 3, 5, 18)),
        ((2, 1, 4, 5), (1, 3, 5, 6)),
        ((2, 3, 4, 5), (2, 1, 5, 6)),
        ((1, 0, 64), (64, 2)),
    ],
)
def test_batches_and_vectors(is_constant, a_shape, b_shape):
    net, a, b = Net(), small_integers(*a_shape), small_integers(*b_shape, seed=1)
    y = net.MatMul(net.input("a", a_shape), b if is_constant else net.input("b", b_shape))
    check = checker(net.model(net.Add(y, small_integers(*exact(a, b).shape))), tolerance=0)
    check(a) if is_constant else check(a, b)


def test_batches_that_may_broadcast():
    net = Net()
    y = net.MatMul(net.input("a", ["p", 3, 4]), net.input("b", ["q", 4, 5]))
    check = checker(net.model(y), tolerance=0)
    for p, q in [(1, 1), (3, 1), (1, 3), (3, 3), (0, 1), (1, 0)]:
        check(small_integers(p, 3, 4), small_integers(q, 4, 5))


def test_epilogue_with_every_kind_of_operand():
    net = Net()
    x, residual = net.input("x", ["n", "m", 24]), net.input("residual", ["n", 37, "m"])
    per_row, keep = net.input("row", ["m", 1]), net.input("keep", ["n", 1, 37], bool)
    y = net.Add(net.MatMul(x, floats(24, 37)), net.Transpose(residual, perm=[0, 2, 1]))
    y = net.Where(keep, net.Gelu(net.Mul(net.Sub(y, floats(37)), per_row)), -1.0)
    check = checker(net.model(net.Cast(y, to=11)))
    assert len(check.model.steps) == 1
    check(floats(3, 11, 24), floats(3, 37, 11), floats(11, 1), floats(3, 1, 37) > 0)


def test_attention_needs_no_copies():
    net = Net()
    x, mask = net.input("x", ["n", "s", 24]), net.input("mask", ["n", 1, 1, "s"])

    def heads(seed, order):
        split = net.Reshape(net.MatMul(x, floats(24, 24, seed=seed) / 5), [0, 0, 2, 12])
        return net.Transpose(split, perm=order)

    scores = net.Add(net.MatMul(heads(0, [0, 2, 1, 3]), heads(1, [0, 2, 3, 1])), mask)
    mixed = net.MatMul(net.Softmax(scores), heads(2, [0, 2, 1, 3]))
    check = checker(net.model(net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 24])))
    assert len(check.model.steps) == 2
    for n, s in [(1, 1), (2, 19), (1, 70)]:
        check(floats(n, s, 24), floats(n, 1, 1, s))
