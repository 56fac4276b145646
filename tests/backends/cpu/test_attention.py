"""Fused attention (MatMul, Softmax, MatMul), in prefill and in decode."""

import numpy as np
import pytest

from emery.tools.inspection import arena_bytes
from tests.support.net import Net, checker, floats

HEADS, SIZE = 3, 20


def inputs(net, kv_heads=HEADS):
    keys = ["n", kv_heads, "kv_length", SIZE]
    return net.input("q", ["n", HEADS, "length", SIZE]), net.input("k", keys), net.input("v", keys)


def scores(net, q, k):
    return net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))


def unmasked(net, q, k, v):
    return net.MatMul(net.Softmax(scores(net, q, k)), v)


def masked_with_merged_heads(net, q, k, v):
    mask = net.Unsqueeze(net.ReduceMax(k, [1, 3], keepdims=0), [1, 2])
    probabilities = net.Softmax(net.Add(net.Div(scores(net, q, k), 3.0), mask))
    return net.Transpose(net.MatMul(probabilities, v), perm=[0, 2, 1, 3])


def masked_rows_cleared(net, q, k, v):
    hidden = net.Greater(net.ReduceMean(q, [3]), 0.2)
    probabilities = net.Softmax(net.Where(hidden, -np.inf, scores(net, q, k)))
    return net.MatMul(net.Where(net.IsNaN(probabilities), 0.0, probabilities), v)


def repeated_heads(net, q, k, v):
    k, v = (
        net.Reshape(
            net.Tile(net.Unsqueeze(x, [2]), [1, 1, HEADS, 1, 1]),
            net.Concat(net.Shape(x, end=1), [HEADS], net.Shape(x, start=2), axis=0),
        )
        for x in (k, v)
    )
    return net.MatMul(net.Softmax(net.Add(scores(net, q, k), floats(HEADS, 1, 1))), v)


def causal_operator(net, q, k, v):
    return net.Attention(q, k, v, is_causal=1)


@pytest.mark.parametrize(
    ("pattern", "kv_heads"),
    [
        (unmasked, HEADS),
        (unmasked, 1),
        (masked_with_merged_heads, HEADS),
        (masked_rows_cleared, HEADS),
        (causal_operator, HEADS),
        (causal_operator, 1),
        (repeated_heads, 1),
    ],
)
def test_is_fused_with_linear_memory(pattern, kv_heads):
    net = Net(23)
    check = checker(net.model(pattern(net, *inputs(net, kv_heads))))
    assert all("Softmax" in step.name for step in check.model.steps if "MatMul" in step.name)
    decode_sizes = [
        (1, 1, 1),
        (2, 1, 63),
        (1, 2, 64),
        (1, 4, 65),
        (2, 1, 700),
        (0, 3, 3),
        (1, 0, 5),
    ]
    for batch, length, kv_length in [*decode_sizes, (1, 5, 9), (2, 7, 33), (1, 130, 17)]:
        keys = (floats(batch, kv_heads, kv_length, SIZE, seed=seed) for seed in (1, 2))
        check(floats(batch, HEADS, length, SIZE), *keys)
    short, long = (
        arena_bytes(check.model, {"n": 1, "length": n, "kv_length": n}) for n in (2000, 20000)
    )
    assert long <= 11 * short


def test_probabilities_with_other_consumers_are_kept():
    net = Net()
    q, k, v = inputs(net)
    probabilities = net.Softmax(scores(net, q, k))
    check = checker(net.model(net.MatMul(probabilities, v), probabilities))
    check(*(floats(2, HEADS, 9, SIZE, seed=seed) for seed in range(3)))


@pytest.mark.parametrize(("key_size", "value_size"), [(2, 2), (15, 17), (64, 64), (33, 150)])
def test_one_query_of_any_head_size(key_size, value_size):
    net = Net()
    shapes = {
        "q": ["n", 1, key_size],
        "k": ["n", "kv_length", key_size],
        "v": ["n", "kv_length", value_size],
    }
    q, k, v = (net.input(*item) for item in shapes.items())
    probabilities = net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])))
    check = checker(net.model(net.Relu(net.MatMul(probabilities, v))))
    suffixes = [step.name.partition(" ")[2] for step in check.model.steps]
    assert suffixes == ["(decode scores)", "(softmax)", "(decode values)", "(decode sum)"]
    for kv_length in (0, 1, 17, 129):
        check(
            floats(2, 1, key_size),
            floats(2, kv_length, key_size),
            floats(2, kv_length, value_size, seed=1),
        )


def attention_with_bias(key_size, value_size, bias_rows=1, clears_rows=False):
    net = Net()
    q = net.input("q", ["n", "length", key_size])
    k = net.input("k", ["n", "kv_length", key_size])
    v = net.input("v", ["n", "kv_length", value_size])
    bias = net.input("bias", ["n", bias_rows, "kv_length"])
    products = net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))
    probabilities = net.Softmax(net.Add(net.Mul(products, key_size**-0.5), bias))
    if clears_rows:
        probabilities = net.Where(net.IsNaN(probabilities), 0.0, probabilities)
    return checker(net.model(net.MatMul(probabilities, v)))


@pytest.mark.parametrize(
    ("key_size", "value_size", "has_matrix_bias"), [(1, 33, False), (32, 7, False), (8, 8, True)]
)
def test_prefill_around_every_tile_and_block(target, key_size, value_size, has_matrix_bias):
    check = attention_with_bias(key_size, value_size, "length" if has_matrix_bias else 1)
    for length, kv_length in [(5, 0), (7, 1), (16, 71), (33, 72), (49, 73), (64, 7), (113, 150)]:
        check(
            floats(2, length, key_size),
            floats(2, kv_length, key_size, seed=1),
            floats(2, kv_length, value_size, seed=2),
            floats(2, length if has_matrix_bias else 1, kv_length, seed=3),
        )


@pytest.mark.parametrize("clears_rows", [False, True])
def test_prefill_of_special_values(target, clears_rows):
    q, k, v = (floats(7, 80, 8, seed=seed) for seed in range(3))
    bias = np.zeros((7, 1, 80), np.float32)
    bias[0, :, :75], bias[1], bias[2] = -np.inf, -np.inf, np.finfo(np.float32).min
    bias[3, :, 77], q[4, 9, 0], v[5, 3, 2] = np.inf, np.nan, np.nan
    bias[5, :, 3], bias[6, :, 79] = -np.inf, 1e4
    result = attention_with_bias(8, 8, clears_rows=clears_rows)(q, k, v, bias)
    undefined = np.concatenate([result[1], result[3], result[4, 9:10]])
    np.testing.assert_array_equal(undefined, 0 if clears_rows else np.nan)
    np.testing.assert_allclose(result[2], np.tile(v[2].mean(0), (80, 1)), atol=1e-6)
    assert np.isnan(result[5]).sum(0).tolist() == [0, 0, 80, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(result[6], np.tile(v[6, 79], (80, 1)))
