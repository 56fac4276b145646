"""Only the positions that are read are computed, and bad positions fail as they would have."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, checker, floats

WIDTH, HEADS = 8, 2


def linear(net, x, seed, is_flat=False):
    weights, bias = floats(WIDTH, WIDTH, seed=seed) / 3, floats(WIDTH, seed=seed)
    if is_flat:
        return net.Reshape(
            net.Gemm(net.Flatten(x, axis=2), weights, bias), net.Shape(x), allowzero=1
        )
    return net.Add(net.MatMul(x, weights), bias)


def layer(net, is_flat=False):
    """One causal transformer layer. Only its keys and values need every position."""
    x = net.input("x", ["n", "t", WIDTH])
    q, k, v = (linear(net, x, seed, is_flat) for seed in range(3))
    mixed = net.Attention(q, k, v, q_num_heads=HEADS, kv_num_heads=HEADS, is_causal=1)
    x = net.LayerNormalization(net.Add(linear(net, mixed, 3, is_flat), x), floats(WIDTH))
    return net.Add(net.Gelu(linear(net, x, 4, is_flat)), x)


def flops(model, length):
    profile = model.profile({"x": floats(1, length, WIDTH)}, seconds=0)
    return sum(step.flops for step in profile.steps)


@pytest.mark.parametrize(
    ("select", "count", "is_flat"),
    [
        (lambda net, x: net.Gather(x, 0, axis=1), 1, False),
        (lambda net, x: net.Gather(x, [-1], axis=-2), 1, True),
        (lambda net, x: net.Slice(x, [-2], [2**62], [1]), 2, False),
    ],
)
def test_a_layer_computes_only_the_positions_that_are_read(select, count, is_flat):
    net = Net(23)
    check = checker(net.model(select(net, layer(net, is_flat))))
    for batch, length in [(1, 1), (3, 2), (2, 19), (0, 4)]:
        check(floats(batch, length, WIDTH))
    products, attention = (2 * 50 + 3 * count) * WIDTH**2, count * 2 * 50 * WIDTH
    assert flops(check.model, 50) == 2 * (products + attention)


def test_a_slice_of_an_empty_sequence_is_empty():
    net = Net(23)
    model = net.load(net.Slice(layer(net), [0], [1], [1]))
    assert model(floats(2, 0, WIDTH)).shape == (2, 0, WIDTH)


@pytest.mark.parametrize(("index", "length"), [(0, 0), (-4, 3)])
def test_a_position_outside_the_sequence_fails(index, length):
    net = Net(23)
    model = net.load(net.Gather(layer(net), index, axis=1, name="pool"))
    message = f"index {index} is outside an axis of size {length}"
    with pytest.raises(emery.ExecutionError, match=message) as raised:
        model(floats(2, length, WIDTH))
    assert "pool" in str(raised.value)


def project(net, x):
    return net.MatMul(x, floats(WIDTH, WIDTH))


@pytest.mark.parametrize(
    "outputs",
    [
        lambda net, y: [net.Gather(y, 0, axis=1), y],
        lambda net, y: [net.Gather(y, 0, axis=1), net.Gather(y, 1, axis=1)],
        lambda net, y: [net.Gather(net.Softmax(y, axis=1), 0, axis=1)],
        lambda net, y: [net.Gather(net.Sub(y, net.ReduceMax(y, [1])), 0, axis=1)],
        lambda net, y: [net.Gather(net.Reshape(y, [0, WIDTH, -1]), 0, axis=1)],
        lambda net, y: [net.Gather(y, 0, axis=2)],
    ],
)
def test_positions_that_something_needs_are_computed(outputs):
    net = Net()
    check = checker(net.model(*outputs(net, project(net, net.input("x", ["n", "t", WIDTH])))))
    check(floats(2, 5, WIDTH))
    assert flops(check.model, 5) == 2 * 5 * WIDTH**2


def test_an_operand_that_may_broadcast_is_not_selected():
    net = Net()
    x, other = net.input("x", ["n", "t", WIDTH]), net.input("other", ["n", "u", WIDTH])
    check = checker(net.model(net.Gather(project(net, net.Add(x, other)), 2, axis=1)))
    for length in (1, 3):
        check(floats(2, 3, WIDTH), floats(2, length, WIDTH, seed=1))


def test_a_division_by_zero_at_a_skipped_position_fails():
    net = Net()
    quotients = net.Div(7, net.input("x", ["n", "t", WIDTH], np.int64))
    model = net.load(net.Gather(project(net, net.Cast(quotients, to=1)), 0, axis=1))
    with pytest.raises(emery.ExecutionError, match="division by zero"):
        model(np.int64([[[1] * WIDTH, [0] * WIDTH]]))
