"""GroupedMatMul, and the mixtures of experts that are built on it."""

import numpy as np
import pytest

import emery
from emery.base import tuning
from emery.codegen.half_floats import has_f16_conversion
from emery.tools.inspection import weight_bytes
from tests.support.experts import Mixture
from tests.support.net import Net, assert_close, checker, floats, small_integers


def grouped(weights, transposes=0, is_fed=False, dtype=np.int64):
    """A GroupedMatMul with a bias, and an epilogue that has a factor for each row."""
    net, (count, k, n) = Net(29), weights.shape
    x, indices = net.input("x", ["rows", k]), net.input("indices", ["rows", "chosen"], dtype)
    weights = weights.mT if transposes else weights
    b = net.input("weights", weights.shape) if is_fed else weights
    product = net.GroupedMatMul(x, b, indices, small_integers(count, n), transB=transposes)
    return net.model(net.Mul(product, net.Unsqueeze(net.Cast(indices, to=1), [2])))


def check_routes(check, weights, shapes, *fed, dtype=np.int64):
    """Half of the routes go to one matrix, and none to the first. The sums are exact."""
    count, k, n = weights.shape
    for shape in shapes:
        x = small_integers(shape[0], k)
        indices = np.random.default_rng(0).integers(1, 2 * count, shape).clip(max=count - 1)
        products = np.einsum("rk,gkn->rgn", x, weights) + small_integers(count, n)
        expected = np.take_along_axis(products, indices[..., None], 1) * indices[..., None]
        np.testing.assert_array_equal(check(x, indices.astype(dtype), *fed), expected)


def test_constant_weights():
    weights = small_integers(5, 300, 67)
    check = checker(grouped(weights))
    check_routes(check, weights, [(0, 2), (3, 0), (1, 1), (1, 7), (13, 2), (250, 3)])
    for index in (-1, 5):
        with pytest.raises(emery.ExecutionError, match=f"index {index} is outside"):
            check.model(floats(2, 300), np.array([[0], [index]]))


@pytest.mark.slow
@pytest.mark.parametrize(("transposes", "k", "n"), [(0, 9, 130), (1, 33, 17)])
def test_weights_that_are_inputs(transposes, k, n):
    weights = small_integers(3, k, n)
    check = checker(grouped(weights, transposes, is_fed=True, dtype=np.int32))
    fed = np.ascontiguousarray(weights.mT) if transposes else weights
    check_routes(check, weights, [(1, 2), (90, 2)], fed, dtype=np.int32)


@pytest.mark.slow
def test_panels_that_are_split_along_k(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_UNSPLIT_PANEL_BYTES", 4096)
    monkeypatch.setattr(tuning, "GEMM_SLAB_BYTES", 4096)
    weights = small_integers(3, 301, 70)
    check_routes(checker(grouped(weights, transposes=1)), weights, [(1, 2), (9, 1), (500, 2)])


@pytest.mark.parametrize(
    ("form", "bytes_each"),
    [
        ({"bits": 4, "block_size": 32, "has_bias": True}, 0.7),
        *(
            pytest.param(form, bytes_each, marks=pytest.mark.slow)
            for form, bytes_each in [
                ({"dtype": "float16", "sparse_mixer": 1}, 2.1),
                ({"bits": 2, "has_zero_points": True}, 0.4),
                ({"bits": 4, "quant_type": "nvfp4"}, 0.8),
            ]
        ),
    ],
    ids=str,
)
def test_mixtures(form, bytes_each, target):
    if "dtype" in form and not has_f16_conversion(target):
        bytes_each *= 2
    mixture = Mixture(hidden=192, inner=192, **form)
    check = checker(mixture.model(), 2e-3 if "dtype" in form else 1e-5)
    for tokens in (0, 1, 23):
        feeds = mixture.feeds(tokens)
        assert_close(
            check(*feeds.values()), mixture.expected(feeds), 2e-3 if "dtype" in form else 1e-5
        )
    assert weight_bytes(check.model) < bytes_each * sum(x.matrices.size for x in mixture.layers)
