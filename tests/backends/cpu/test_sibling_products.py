"""Products of one input are one step, and give the results that they would give apart."""

import numpy as np
import pytest

from tests.support.net import Net, checker, small_integers

K = 320


def dense(net, x, n, seed):
    return net.MatMul(x, small_integers(K, n, seed=seed))


def blocks(net, x, n, seed):
    codes = np.random.default_rng(seed).integers(0, 256, (n, K // 32, 16), np.uint8)
    scales = np.ones(n * K // 32, np.float32)
    return net.ms_MatMulNBits(x, codes, scales, K=K, N=n, block_size=32, bits=4)


def product_steps(model):
    """The number of products in each step that has any."""
    return [count for step in model.steps if (count := step.name.count("MatMul"))]


@pytest.mark.parametrize("product", [dense, blocks])
def test_products_with_different_epilogues_are_one_step(product):
    net = Net()
    x = net.input("x", ["n", K])
    q = net.Softmax(net.Mul(product(net, x, 200, 0), 2.0**-8))
    k = net.Add(product(net, x, 17, 1), net.ReduceMax(x, [1]))
    check = checker(net.model(q, k, product(net, x, 70, 2)), thread_counts=(1, 3, 8))
    assert product_steps(check.model) == [3]
    (merged,) = (step for step in check.model.steps if "MatMul" in step.name)
    assert sum("MatMul" in name for name in merged.nodes) == 3
    for rows in (0, 1, 7, 130):
        check(small_integers(rows, K))


@pytest.mark.parametrize("product", [dense, blocks])
@pytest.mark.parametrize("rows", [1, "n"])
def test_a_gate_stays_in_the_epilogue_of_the_same_step(product, rows):
    net = Net()
    x = net.input("x", [rows, K])
    gated = net.Mul(net.Relu(product(net, x, 500, 0)), product(net, x, 500, 1))
    check = checker(net.model(gated), tolerance=0, thread_counts=(1, 3, 8))
    assert set(product_steps(check.model)) == {2} and len(check.model.steps) <= 3
    assert all("MatMul" in step.name for step in check.model.steps)
    for count in (1,) if rows == 1 else (0, 1, 7, 130):
        check(small_integers(count, K))


@pytest.mark.parametrize(
    "combine",
    [
        lambda net, x: net.Mul(dense(net, x, 1, 0), dense(net, x, 200, 1)),
        lambda net, x: net.Mul(blocks(net, x, 200, 0), dense(net, x, 200, 1)),
        lambda net, x: net.Mul(net.ReduceMax(dense(net, x, 200, 0), [0]), dense(net, x, 200, 1)),
    ],
)
def test_a_product_that_needs_other_units_of_its_sibling_waits_for_it(combine):
    net = Net()
    check = checker(net.model(combine(net, net.input("x", ["n", K]))), thread_counts=(1, 3))
    assert product_steps(check.model) == [1, 1]
    check(small_integers(130, K))
