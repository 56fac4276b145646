"""Where a model may rely on exact sums, its convolutions are direct."""

import numpy as np
import pytest
from onnx import TensorProto

import emery
from emery.passes.exactness import has_integer_filters
from tests.support.net import Net, floats, small_integers

f32 = np.float32
SHAPE, PADS = (32, 32, 3, 3), {"pads": [1] * 4}
ONES, BLUR = np.ones(SHAPE, f32), np.abs(floats(*SHAPE))
MASK = np.ones((1, 32, 40, 40), f32)
MASK[..., 7:27, 9:30] = 0
# For each pixel, the ones of a channel in its window.
COUNTS = np.lib.stride_tricks.sliding_window_view(np.pad(MASK[0, 0], 1), (3, 3)).sum((2, 3))


def uses_winograd(model):
    return any("Winograd" in step.name for step in model.steps)


def load(read, weights=BLUR, **options):
    net = Net()
    return net.load(read(net, net.Conv(net.input("x", MASK.shape), weights, **PADS)), **options)


def test_a_filter_of_ones_counts_exactly():
    assert (load(lambda net, y: y, ONES)(MASK) == 32 * COUNTS).all()


def test_a_scale_is_applied_after_the_count():
    scale = f32(1 / 288)
    assert (load(lambda net, y: net.Mul(y, scale), ONES)(MASK) == 32 * COUNTS * scale).all()


def in_a_branch(net, y):
    then, other = Net(label="then"), Net(label="else")
    branches = {
        "then_branch": then.graph(then.Greater(y, 0.0)),
        "else_branch": other.graph(other.Less(y, 0.0)),
    }
    return net.If(net.Greater(net.ReduceMax("x", keepdims=0), 0.0), **branches)


READERS = {
    "comparison": lambda net, y: net.Greater(y, 0.0),
    "cast": lambda net, y: net.Cast(y, to=TensorProto.BOOL),
    "rounding": lambda net, y: net.Ceil(net.Clip(y, 0.0, 1.0)),
    "sign after views": lambda net, y: net.Sign(net.Split(y, axis=1, num_outputs=2, outputs=2)[1]),
    "after a second filter": lambda net, y: net.Sign(net.Conv(y, BLUR[..., :1, :1])),
    "after a bias of zeros": lambda net, y: net.Sign(net.Conv(y, BLUR[..., :1, :1], f32([0] * 32))),
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_hole_stays_zero_for_a_discontinuous_reader(reader):
    assert (load(READERS[reader])(MASK) == (COUNTS > 0)).all()


@pytest.mark.parametrize(
    "read",
    [
        lambda net, y: net.Cast(net.Relu(y), to=TensorProto.FLOAT16),
        lambda net, y: net.Round(net.Conv(net.Relu(y), BLUR[..., :1, :1], floats(32))),
        lambda net, y: net.Round(net.Conv(net.Relu(y), floats(32, 32, 1, 1))),
    ],
    ids=["cast to floats", "rounding after a trained layer", "rounding after one with no bias"],
)
def test_other_readers_keep_winograd(read):
    assert uses_winograd(load(read))


def test_strict_precision_never_uses_winograd(tmp_path):
    default, strict = (load(lambda net, y: y, precision=name) for name in ("f32", "strict"))
    assert uses_winograd(default)
    assert ((strict(MASK) == 0) == (COUNTS == 0)).all()
    strict.save(tmp_path / "strict.emery")
    assert not uses_winograd(emery.load(tmp_path / "strict.emery"))
    interpreted = load(lambda net, y: y, precision="strict", backend="reference")(MASK)
    np.testing.assert_allclose(strict(MASK), interpreted, rtol=1e-5)


def test_which_filters_are_integers():
    per_filter = floats(32, 1, 1, 1)
    binomial = np.broadcast_to(np.outer(*[f32([1, 4, 6, 4, 1])] * 2) / 256, (2, 3, 5, 5))
    for weights in (small_integers(*SHAPE) + 100, ONES / 9, ONES * per_filter, binomial, 0 * ONES):
        assert has_integer_filters(weights)
    dequantized = np.rint(floats(*SHAPE) * 40) * per_filter
    for weights in (BLUR, dequantized, np.concatenate([ONES, BLUR]), ONES * np.nan, ONES * np.inf):
        assert not has_integer_filters(weights)
