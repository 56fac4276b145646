"""The kernels for lookups, tokens and n-grams."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import emery
from emery.backends.cpu.kernels import hash_table
from tests.support.net import Net, assert_matches_onnxruntime, checker, floats
from tests.support.text import TEXTS, numpy_steps, re2_tokens, tokenize, vectorize


def encoder(dtype, keys):
    net = Net(ml_opset=4)
    tensors = {"keys_tensor": keys, "values_tensor": np.arange(len(keys)) * 10}
    tensors["default_tensor"] = np.array([-7])
    attributes = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    return checker(net.model(net.ml_LabelEncoder(net.input("x", ["n"], dtype), **attributes)))


def test_integer_keys():
    keys = np.array([*range(-500, 500), *(i << 32 for i in range(1, 500)), -(2**63), 2**63 - 1, 3])
    check = encoder(np.int64, keys)
    assert check(np.array([3, -(2**63), -501, 2**32 + 1])).tolist() == [15010, 14990, -7, -7]
    check(np.concatenate([keys, keys + 1] * 9))
    check(keys[:0])


def test_float_keys():
    check = encoder(np.float32, np.float32([np.nan, -0.0, 0.1, np.inf]))
    x = np.float32([-np.nan, 0.0, -0.0, 0.1, np.inf, -np.inf, 1])
    assert check(x).tolist() == [0, 10, 10, 20, 30, -7, -7]


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_key_that_the_input_cannot_hold_matches_nothing(dtype):
    check = encoder(dtype, np.array([0.5, 2.0**32 + 1, 2.0, np.nan]))
    assert check(np.array([0, 1, 2], dtype)).tolist() == [-7, -7, 20]


def test_a_missing_category_is_named():
    net = Net()
    model = net.load(
        net.ml_OneHotEncoder(net.input("x", ["n"], np.int64), cats_int64s=[4], zeros=0)
    )
    with pytest.raises(emery.ExecutionError, match="-9 is not one of its categories"):
        model(np.array([4, -9]))


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b[a-z][a-z]{1,4}\b", "mark": 1},
        {"tokenexp": r"\S{2,3}"},
        {"tokenexp": "."},
        {"separators": [" ", r"\.", "[,;]+"], "mincharnum": 2},
    ],
)
def test_tokens_are_counted_without_strings(attributes):
    rows = [re2_tokens(text, **attributes) for text in TEXTS]
    words = sorted({"#", *itertools.chain(*rows)})
    pairs = sorted({("#", "#"), *(pair for row in rows for pair in itertools.pairwise(row))})
    net = Net()
    tokens = tokenize(net, net.input("x", ["n"], object), **attributes)
    proto = net.model(vectorize(net, tokens, [[[word] for word in words[::2]], pairs[::2]]))
    model = assert_matches_onnxruntime(proto, {"x": TEXTS}, {"x": TEXTS[1:2]}, tolerance=0)
    assert numpy_steps(model) == ["EncodeText"]
    reference, threaded = emery.load(proto, backend="reference"), emery.load(proto, threads=3)
    # The third fills the padded text to its last word.
    for texts in ([], [""], ["a" * 4086 + " a"], [*TEXTS] * 300, [t.encode() for t in TEXTS]):
        x = np.array(texts, object)
        np.testing.assert_array_equal(threaded(x), reference(x))


def test_marks_are_counted_unless_no_text_has_a_token():
    net = Net()
    tokens = tokenize(net, net.input("x", ["n"], object), tokenexp="[a-z]+", mark=1)
    proto = net.model(vectorize(net, tokens, [[["\x02"], ["cat"]], [("end", "\x03")]]))
    assert_matches_onnxruntime(proto, {"x": TEXTS}, {"x": TEXTS[2:4]}, tolerance=0)


def test_tokens_with_equal_digests_are_told_apart(monkeypatch):
    monkeypatch.setattr(hash_table, "_MULTIPLIER", 0)
    words = ["a", "b", "a\0", "12345678a", "12345678b", "x2345678a"]
    net = Net()
    tokens = tokenize(net, net.input("x", ["n"], object), tokenexp=r"\S+")
    model = net.load(vectorize(net, tokens, [[[word] for word in words]]))
    counts = model(["b a\0 c 12345678b 12345678c y2345678a b x2345678a"])
    assert counts.tolist() == [[0, 2, 1, 0, 1, 1]]


@pytest.mark.parametrize(("shortest", "skips"), [(1, 0), (2, 3)])
def test_ngrams_of_integers(shortest, skips):
    grams = [list(itertools.product(range(4), repeat=n))[::n] for n in (1, 2, 3)]
    net = Net()
    x = net.input("x", ["n", "length"], np.int32)
    proto = net.model(vectorize(net, x, grams, min_gram_length=shortest, max_skip_count=skips))
    x = np.random.default_rng(0).integers(-1, 5, (200, 40), np.int32)
    assert_matches_onnxruntime(proto, {"x": x}, tolerance=0)
    check = checker(proto)
    for part in (x, x[:0], x[:1, :1], x[:2, :2], x[:3, :0]):
        check(part)


@pytest.mark.parametrize(
    ("frequency", "norm", "products"),
    [("count", "L2", 1), ("log", "L1", 3), ("binary", "L2", 83), ("count", "L2", None)],
)
def test_weights_norms_and_products_are_merged(frequency, norm, products):
    net = Net()
    y = vectorize(net, net.input("x", ["n", 9], np.int64), [[[i] for i in range(21)]])
    if frequency == "log":
        y = net.Log(net.Add(y, np.ones(21, np.float32)))
    elif frequency == "binary":
        y = net.Cast(net.Cast(y, to=9), to=1)
    y = net.ml_Normalizer(net.Mul(y, np.abs(floats(21))), norm=norm)
    check = checker(net.model(net.MatMul(y, floats(21, products)) if products else y))
    assert [step.name for step in check.model.steps] == ["Lookup", "CountNGrams"]
    x = np.random.default_rng(0).integers(0, 30, (500, 9))
    x[7] = 99
    assert not check(x)[7].any()
