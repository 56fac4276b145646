"""Matrix products in f64, and the SVMs that are made of them."""

import numpy as np
import pytest

from tests.support.net import Net, checker, floats


def doubles(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize("b_shape", [(19,), (19, 3), (2, 19, 33)])
def test_constant_matrices(b_shape):
    net = Net()
    product = net.MatMul(net.input("a", ["batch", "m", 19], np.float64), doubles(*b_shape))
    check = checker(net.model(net.Mul(product, np.float64(0.3))), 1e-13)
    for shape in ((1, 0), (1, 1), (2, 7), (2, 301)):
        check(doubles(*shape, 19))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_computed_matrices(is_transposed):
    net = Net()
    a = net.input("a", [2, "m", "k"], np.float64)
    b = net.input("b", ["n", "k"] if is_transposed else ["k", "n"], np.float64)
    product = net.MatMul(a, net.Transpose(b) if is_transposed else b)
    check = checker(net.model(net.Add(product, net.input("bias", ["n"], np.float64))), 1e-13)
    for m, k, n in ((1, 1, 1), (3, 0, 2), (2, 3, 0), (6, 5, 7), (49, 64, 33), (100, 40, 64)):
        check(doubles(2, m, k), doubles(n, k) if is_transposed else doubles(k, n), doubles(n))


@pytest.mark.parametrize("classes", [2, 5])
def test_svm_probabilities(classes):
    net, pairs = Net(), classes * (classes - 1) // 2
    outputs = net.ml_SVMClassifier(
        net.input("x", ["n", 6]),
        classlabels_ints=range(classes),
        coefficients=floats((classes - 1) * 3 * classes) * 9,
        kernel_params=[0.1, 0.0, 3.0],
        kernel_type="RBF",
        prob_a=floats(pairs) * 3,
        prob_b=floats(pairs, seed=1),
        rho=floats(pairs, seed=2),
        support_vectors=floats(3 * classes * 6),
        vectors_per_class=[3] * classes,
        outputs=2,
    )
    check, x = checker(net.model(*outputs[::-1])), floats(300, 6)
    x[5, 0] = np.nan
    assert np.allclose(check(x).sum(1), 1)
    check(x[:0])
