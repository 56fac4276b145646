"""Gathers, scatters, and the operators that find or select elements."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]


def _integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, limit, shape)


def _inputs(net: Net, *arrays: np.ndarray) -> dict[str, np.ndarray]:
    return {net.input(f"x{i}", x.shape, x.dtype): x for i, x in enumerate(arrays)}


def _node(op_type: str, *arrays: np.ndarray, opset: int = 21, **attributes: object) -> Case:
    net = Net(opset)
    feeds = _inputs(net, *arrays)
    return net.model(getattr(net, op_type)(*feeds, **attributes)), feeds


def _scatter_rows(reduction: str, count: int, rows: int, width: int) -> Case:
    """PyTorch's `scatter_add` and its like, which expand a column of indices."""
    net = Net()
    feeds = _inputs(net, floats(rows, width), _integers(rows, count, 1), floats(count, width))
    table, column, updates = feeds
    indices = net.Expand(column, [count, width])
    return net.model(net.ScatterElements(table, indices, updates, reduction=reduction)), feeds


def _pass_messages(edges: int, nodes: int, width: int) -> Case:
    """A graph convolution's sum over each node's weighted neighbors."""
    net, (sources, targets) = Net(), _integers(nodes, 2, edges)
    feeds = _inputs(net, floats(nodes, width), sources, targets[:, None], floats(edges, 1))
    x, rows, column, weights = feeds
    messages = net.Mul(net.Gather(x, rows), weights)
    return net.model(net.ScatterND(x, column, messages, reduction="add")), feeds


def _scatter_elements(reduction: str, axis: int, side: int) -> Case:
    arrays = floats(side, side), _integers(side, side, side), floats(side, side, seed=1)
    return _node("ScatterElements", *arrays, axis=axis, reduction=reduction)


def _scatter_nd(reduction: str, count: int, rows: int, *row: int) -> Case:
    # Which of two updates of one element wins is not specified.
    distinct = np.random.default_rng(0).permutation(rows)[:count, None]
    indices = distinct if reduction == "none" else _integers(rows, count, 1)
    return _node("ScatterND", floats(rows, *row), indices, floats(count, *row), reduction=reduction)


def _tensor_scatter(batch: int, heads: int, length: int, count: int) -> Case:
    cache, update = floats(batch, heads, length, 64), floats(batch, heads, count, 64)
    return _node("TensorScatter", cache, update, _integers(length - count, batch), opset=24)


def _reverse(steps: int, batch: int, *row: int) -> Case:
    return _node("ReverseSequence", floats(steps, batch, *row), _integers(steps, batch) + 1)


def _mask(percent: int, *shape: int) -> np.ndarray:
    return _integers(100, *shape) < percent


def _nonzero(percent: int, *shape: int) -> Case:
    return _node("NonZero", _mask(percent, *shape))


def _compress(percent: int, count: int, *row: int) -> Case:
    return _node("Compress", floats(count, *row), _mask(percent, count), axis=0)


def _gather(count: int, rows: int, *row: int) -> Case:
    return _node("Gather", floats(rows, *row), _integers(rows, count))


def _gather_elements(axis: int, side: int) -> Case:
    return _node("GatherElements", floats(side, side), _integers(side, side, side), axis=axis)


def _gather_nd(count: int, side: int) -> Case:
    return _node("GatherND", floats(side, side), _integers(side, count, 2))


CASES: dict[str, Callable[[], Case]] = {
    "ScatterElements add, 200 rows of 16": partial(_scatter_rows, "add", 200, 50, 16),
    "ScatterElements add, 16000 rows of 64": partial(_scatter_rows, "add", 16_000, 2000, 64),
    "ScatterElements max, 4000 rows of 256": partial(_scatter_rows, "max", 4000, 1000, 256),
    "ScatterElements, last axis of 32×32": partial(_scatter_elements, "none", 1, 32),
    "ScatterElements add, last axis of 700×700": partial(_scatter_elements, "add", 1, 700),
    "ScatterElements mul, first axis of 700×700": partial(_scatter_elements, "mul", 0, 700),
    "ScatterND, 100 elements of 3000": partial(_scatter_nd, "none", 100, 3000),
    "ScatterND, 5000 rows of 128": partial(_scatter_nd, "none", 5000, 10_000, 128),
    "ScatterND add, 50000 rows of 64": partial(_scatter_nd, "add", 50_000, 5000, 64),
    "ScatterND min, 200000 elements": partial(_scatter_nd, "min", 200_000, 5000),
    "ScatterND add, 16000 gathered rows of 64": partial(_pass_messages, 16_000, 2000, 64),
    "ScatterND add, 50000 gathered rows of 256": partial(_pass_messages, 50_000, 5000, 256),
    "TensorScatter, 1 position of 1×4×64×64": partial(_tensor_scatter, 1, 4, 64, 1),
    "TensorScatter, 128 positions of 4×8×1024×64": partial(_tensor_scatter, 4, 8, 1024, 128),
    "ReverseSequence, 20×4×32": partial(_reverse, 20, 4, 32),
    "ReverseSequence, 200×32×256": partial(_reverse, 200, 32, 256),
    "ReverseSequence, 1000×200": partial(_reverse, 1000, 200),
    "NonZero, 5% of 3000": partial(_nonzero, 5, 3000),
    "NonZero, 1% of 1000×1000": partial(_nonzero, 1, 1000, 1000),
    "NonZero, 90% of 1000×1000": partial(_nonzero, 90, 1000, 1000),
    "Compress, 5% of 3000 rows of 4": partial(_compress, 5, 3000, 4),
    "Compress, 50% of 1000000": partial(_compress, 50, 1_000_000),
    "Compress, 50% of 10000 rows of 128": partial(_compress, 50, 10_000, 128),
    "Gather, 300 elements of 3000": partial(_gather, 300, 3000),
    "Gather, 200000 elements of 20000": partial(_gather, 200_000, 20_000),
    "Gather, 50000 rows of 4": partial(_gather, 50_000, 20_000, 4),
    "Gather, 50000 rows of 64": partial(_gather, 50_000, 10_000, 64),
    "GatherElements, last axis of 32×32": partial(_gather_elements, 1, 32),
    "GatherElements, last axis of 500×500": partial(_gather_elements, 1, 500),
    "GatherElements, first axis of 500×500": partial(_gather_elements, 0, 500),
    "GatherND, 100000 elements of 300×300": partial(_gather_nd, 100_000, 300),
}
