"""onnxruntime's grouped-query and linear attention, for one token and for a prompt."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]


def one_node(op_type: str, inputs: list[Any], outputs: int, **attributes: Any) -> Case:
    net = Net()
    feeds = {f"x{position}": x for position, x in enumerate(inputs) if x is not None}
    for name, x in feeds.items():
        net.input(name, x.shape, x.dtype)
    names = [None if x is None else f"x{position}" for position, x in enumerate(inputs)]
    return net.model(*getattr(net, f"ms_{op_type}")(*names, outputs=outputs, **attributes)), feeds


def grouped(queries: int, past: int) -> Case:
    inputs = [floats(1, queries, heads * 64, seed=i) for i, heads in enumerate((16, 4, 4))]
    inputs += [floats(1, 4, past, 64, seed=seed) for seed in (0, 1)]
    inputs += [np.array([past + queries - 1], np.int32), np.array(past + queries, np.int32)]
    return one_node("GroupQueryAttention", inputs, 3, num_heads=16, kv_num_heads=4)


def linear(op_type: str, length: int) -> Case:
    q, k, v = (floats(1, length, n, 128, seed=i) / 12 for i, n in enumerate((16, 16, 32)))
    state, gate = floats(1, 32, 128, 128), np.cos(floats(1, length, 32)) ** 2
    if op_type == "GatedDeltaNet":
        return one_node(op_type, [q, k, v, None, -gate, gate, state], 2, qk_l2_norm=1)
    merged = [x.reshape(1, length, -1) for x in (q, k, v)]
    return one_node(op_type, [*merged, state, -gate, gate], 2, q_num_heads=16, kv_num_heads=32)


CASES: dict[str, Callable[[], Case]] = {
    "GroupQueryAttention, 1 token after 32": partial(grouped, 1, 32),
    "GroupQueryAttention, 1 token after 1,000": partial(grouped, 1, 1000),
    "GroupQueryAttention, a prompt of 256": partial(grouped, 256, 0),
    **{
        f"{op_type}, 32 heads of 128, {label}": partial(linear, op_type, length)
        for op_type in ("LinearAttention", "GatedDeltaNet")
        for label, length in (("1 token", 1), ("a prompt of 128", 128))
    },
}
