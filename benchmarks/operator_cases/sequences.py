"""Bags of embeddings, and loops that fill or read a sequence."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from tests.support.bags import listed_bags, sliced_bags, untyped_body
from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]


def _bags(
    form: Callable[..., str], kind: str, count: int, length: int, rows: int, width: int
) -> Case:
    net, rng = Net(), np.random.default_rng(0)
    ids, offsets = net.input("ids", ["n"], np.int64), net.input("offsets", ["bags"], np.int64)
    pooled = form(net, net.constant(floats(rows, width)), ids, offsets, kind)
    lengths = rng.integers(1, 2 * length, count)
    feeds = {"ids": rng.integers(0, rows, lengths.sum()), "offsets": lengths.cumsum() - lengths}
    return net.model(pooled), feeds


def _map_parts(count: int, width: int, is_ragged: bool, is_listed: bool = False) -> Case:
    """`torch.cat([part.tanh() for part in x.split(lengths)])`, or the list itself."""
    net = Net()
    lengths = np.random.default_rng(0).integers(1, 8, count) if is_ragged else np.ones(count, int)
    split = net.input("lengths", ["parts"], np.int64) if is_ragged else None
    parts = net.SplitToSequence(net.input("x", ["n", width]), split)

    def iterate(body: Net, i: str, items: str) -> tuple[None, str]:
        return None, body.SequenceInsert(items, body.Tanh(body.SequenceAt(parts, i)))

    body = untyped_body("a", 1, iterate)
    items = net.Loop(net.SequenceLength(parts), np.array(True), net.SequenceEmpty(), body=body)
    feeds = {"x": floats(int(lengths.sum()), width)} | ({"lengths": lengths} if is_ragged else {})
    return net.model(items if is_listed else net.ConcatFromSequence(items, axis=0)), feeds


_FORMS = {
    "TorchScript": sliced_bags,
    "dynamo": listed_bags,
    "dynamo with padding": partial(listed_bags, padding=0),
}
CASES = {
    f"EmbeddingBag ({name}), {kind[6:].lower()} of {count} bags of {length}×{width}": partial(
        _bags, form, kind, count, length, rows, width
    )
    for name, form in _FORMS.items()
    for kind, count, length, rows, width in [
        ("ReduceSum", 1, 10, 1000, 16),
        ("ReduceMean", 512, 20, 100_000, 64),
    ]
} | {
    f"Loop over {count} {name} of {width} columns": partial(_map_parts, count, width, *options)
    for name, options in {
        "rows": [False],
        "ragged parts": [True],
        "ragged parts, listed": [True, True],
    }.items()
    for count, width in [(8, 16), (1000, 256)]
}
