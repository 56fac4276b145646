"""Lookups, text features, ZipMap, f64 products and SVMs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from tests.support.net import Net, floats
from tests.support.text import tokenize, vectorize

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]

_WORDS = np.array([f"w{number**2:x}" for number in range(5000)], object)


def _label_encoder(kind: str, count: int) -> Case:
    keys = {"strings": _WORDS, "int64s": np.arange(5000) ** 2, "floats": floats(5000)}[kind]
    net, x = Net(), np.random.default_rng(0).choice(keys, count)
    attributes = {f"keys_{kind}": keys[:4000].tolist(), "values_int64s": range(4000)}
    return net.model(net.ml_LabelEncoder(net.input("x", ["n"], x.dtype), **attributes)), {"x": x}


def _one_hot(count: int) -> Case:
    net, x = Net(), np.random.default_rng(0).choice(_WORDS[:100], count)
    y = net.ml_OneHotEncoder(net.input("x", ["n"], object), cats_strings=_WORDS[:100].tolist())
    return net.model(y), {"x": x}


def _text(count: int, is_counted: bool) -> Case:
    net, words = Net(), np.random.default_rng(0).choice(_WORDS, (count, 40))
    y = tokenize(net, net.input("x", ["n"], object), tokenexp="[a-zA-Z0-9_]+")
    if is_counted:
        y = vectorize(net, y, [_WORDS[:, None].tolist(), words[:, :2].tolist()])
    return net.model(y), {"x": np.array(list(map(" ".join, words)), object)}


def _zip_map(rows: int) -> Case:
    net = Net()
    y = net.ml_ZipMap(net.input("x", ["n", 3]), classlabels_int64s=[0, 1, 2])
    return net.model(y), {"x": floats(rows, 3)}


def _matmul(m: int, k: int, n: int, is_constant: bool = True) -> Case:
    net, b = Net(), floats(k, n).astype(np.float64)
    feeds = {"a": floats(m, k).astype(np.float64)} | ({} if is_constant else {"b": b})
    a, *fed = (net.input(name, array.shape, array.dtype) for name, array in feeds.items())
    return net.model(net.MatMul(a, *fed or [b])), feeds


def _distances(rows: int) -> Case:
    net = Net()
    y = net.ms_CDist(net.input("x", ["n", 30]), floats(1000, 30, seed=1), metric="euclidean")
    return net.model(y), {"x": floats(rows, 30)}


def _svm(rows: int, kernel: str, is_classifier: bool) -> Case:
    net = Net()
    x = net.input("x", ["n", 30])
    kernels = {"kernel_type": kernel, "kernel_params": [0.03, 0.0, 3.0]}
    kernels["support_vectors"] = floats(600 * 30)
    if not is_classifier:
        y = net.ml_SVMRegressor(x, coefficients=floats(600), n_supports=600, rho=[0.1], **kernels)
        return net.model(y), {"x": floats(rows, 30)}
    outputs = net.ml_SVMClassifier(
        x,
        classlabels_ints=[0, 1, 2],
        coefficients=floats(1200),
        prob_a=[-1.0] * 3,
        prob_b=[0.0] * 3,
        rho=floats(3),
        vectors_per_class=[200] * 3,
        outputs=2,
        **kernels,
    )
    return net.model(*outputs), {"x": floats(rows, 30)}


CASES: dict[str, Callable[[], Case]] = {
    "MatMul, f64, 1×64 by 64×64": partial(_matmul, 1, 64, 64),
    "MatMul, f64, 1000×1000 by 1000×1": partial(_matmul, 1000, 1000, 1),
    "MatMul, f64, 512×512 by 512×512": partial(_matmul, 512, 512, 512),
    "MatMul, f64, 512×512 by a computed 512×512": partial(_matmul, 512, 512, 512, False),
}
for _rows, _items in ((1, 1), (1000, 100_000)):
    CASES |= {
        f"LabelEncoder, {_items} of {kind}": partial(_label_encoder, kind, _items)
        for kind in ("strings", "int64s", "floats")
    }
    CASES |= {
        f"OneHotEncoder, {_rows} of 100 strings": partial(_one_hot, _rows),
        f"Tokenizer, {_rows}×40 words": partial(_text, _rows, False),
        f"Tokenizer and TfIdfVectorizer, {_rows}×40 words": partial(_text, _rows, True),
        f"ZipMap, {_rows}×3": partial(_zip_map, _rows),
        f"CDist, {_rows}×30 to 1000×30": partial(_distances, _rows),
        f"SVMClassifier, RBF, {_rows}×30": partial(_svm, _rows, "RBF", True),
        f"SVMRegressor, RBF, {_rows}×30": partial(_svm, _rows, "RBF", False),
        f"SVMRegressor, polynomial, {_rows}×30": partial(_svm, _rows, "POLY", False),
    }
