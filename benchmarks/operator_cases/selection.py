"""ArgMax, ArgMin, Hardmax, TopK and Unique."""

from functools import partial

import numpy as np
import onnx

from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]
Shape = tuple[int, ...]


def _one_node(
    op_type: str, x: np.ndarray, *constants: list[int], outputs: int = 1, **attributes: int
) -> Case:
    net = Net()
    source = net.input("x", x.shape, x.dtype)
    results = getattr(net, op_type)(source, *constants, outputs=outputs, **attributes)
    return net.model(*([results] if outputs == 1 else results)), {"x": x}


def _numbers(shape: Shape, dtype: type) -> np.ndarray:
    return (floats(*shape) * 1000).astype(dtype)


def _along_axis(op_type: str, shape: Shape, axis: int, dtype: type = np.float32) -> Case:
    return _one_node(op_type, _numbers(shape, dtype), axis=axis)


def _top_k(k: int, shape: Shape, axis: int = -1, dtype: type = np.float32) -> Case:
    return _one_node("TopK", _numbers(shape, dtype), [k], outputs=2, axis=axis)


def _top_k_of_ascending(k: int, length: int) -> Case:
    return _one_node("TopK", np.arange(length, dtype=np.float32), [k], outputs=2)


def _unique(shape: Shape, dtype: type, **attributes: int) -> Case:
    return _one_node("Unique", _numbers(shape, dtype), outputs=4, **attributes)


def _segmenter_head(shape: Shape, factor: int, channel_axis: int) -> Case:
    net, x = Net(), floats(*shape)
    scales = [1.0 if axis in (0, channel_axis) else float(factor) for axis in range(4)]
    resized = net.Resize(net.input("x", shape), None, scales, mode="linear")
    return net.model(net.ArgMax(resized, axis=channel_axis)), {"x": x}


def _name(shape: Shape) -> str:
    return "×".join(map(str, shape))


_SHAPES_AND_AXES = [
    ((1, 10), 1),
    ((1, 1000), 1),
    ((10000, 3), 1),
    ((10000, 8), 1),
    ((65536, 21), 1),
    ((64, 32000), 1),
    ((1, 1000000), 1),
    ((21, 65536), 0),
    ((10000, 4), 0),
]
_TOP_KS = [
    (5, (1, 1000), 1),
    (1, (10000, 8), 1),
    (2, (10000, 8), 1),
    (1, (4096, 64), 1),
    (8, (4096, 64), 1),
    (32, (1000, 32), 1),
    (50, (1, 150000), 1),
    (1000, (1, 1000000), 1),
    (300, (21, 3234), 1),
    (1000, (1, 1000), 1),
    (100000, (1, 100000), 1),
    (1, (1000, 256), 0),
    (3, (21, 16384), 0),
    (5, (1000, 256), 0),
    (500, (1000, 256), 0),
]

CASES = {
    **{
        f"{op_type}, axis {axis} of {_name(shape)}": partial(_along_axis, op_type, shape, axis)
        for op_type in ("ArgMax", "Hardmax")
        for shape, axis in _SHAPES_AND_AXES
    },
    "ArgMin, axis 1 of 256×1000 i32": partial(_along_axis, "ArgMin", (256, 1000), 1, np.int32),
    "ArgMax after Resize, NCHW 21×48×48 by 8": partial(_segmenter_head, (1, 21, 48, 48), 8, 1),
    "ArgMax after Resize, NHWC 48×48×21 by 8": partial(_segmenter_head, (1, 48, 48, 21), 8, 3),
    **{
        f"TopK, k={k} on axis {axis} of {_name(shape)}": partial(_top_k, k, shape, axis)
        for k, shape, axis in _TOP_KS
    },
    "TopK, k=10 of 64×1000 i64": partial(_top_k, 10, (64, 1000), dtype=np.int64),
    "TopK, k=100 of 100000 ascending": partial(_top_k_of_ascending, 100, 100000),
    "Unique, 20 i64": partial(_unique, (20,), np.int64),
    "Unique, 100000 i64": partial(_unique, (100000,), np.int64),
    "Unique, 100000 i8": partial(_unique, (100000,), np.int8),
    "Unique, 100000 f32, unsorted": partial(_unique, (100000,), np.float32, sorted=0),
    "Unique, rows of 10000×3 i64": partial(_unique, (10000, 3), np.int64, axis=0),
}
