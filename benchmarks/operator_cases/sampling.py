"""GridSample, DeformConv, dilated convolutions, and the rarer kinds of pooling and unpooling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]


def _node(op_type: str, fed: list[np.ndarray], *constants: Any, **attributes: Any) -> Case:
    net, feeds = Net(), {f"x{i}": x for i, x in enumerate(fed)}
    names = [net.input(name, x.shape, x.dtype) for name, x in feeds.items()]
    results = getattr(net, op_type)(*names, *constants, **attributes)
    return net.model(*([results] if isinstance(results, str) else results)), feeds


def _warp(shape: tuple[int, ...], **attributes: Any) -> Case:
    """Sample near each pixel, as an optical flow does."""
    axes = np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape[2:]), indexing="ij")
    grid = np.stack(axes[::-1], -1) + floats(shape[0], *shape[2:], len(axes)) / 50
    return _node("GridSample", [floats(*shape), grid], **attributes)


def _sample_points(shape: tuple[int, ...], *points: int) -> Case:
    return _node("GridSample", [floats(*shape), floats(shape[0], *points, 2) / 2])


def _deform_conv(channels: int, side: int, offset_group: int) -> Case:
    net, taps = Net(22), 9 * offset_group
    depths = {"x": channels, "offsets": 2 * taps, "mask": taps}
    feeds = {name: floats(1, depth, side, side) for name, depth in depths.items()}
    x, offsets, mask = (net.input(name, array.shape) for name, array in feeds.items())
    weights = floats(channels, channels, 3, 3)
    y = net.DeformConv(x, weights, offsets, None, mask, pads=[1] * 4, offset_group=offset_group)
    return net.model(y), feeds


def _atrous(channels: int, side: int, dilation: int, is_symbolic: bool = False) -> Case:
    net, x = Net(), floats(1, channels, side, side)
    image = net.input("x", [1, channels, "h", "w"] if is_symbolic else x.shape)
    y = net.Conv(image, floats(256, channels, 3, 3), dilations=[dilation] * 2, pads=[dilation] * 4)
    return net.model(y), {"x": x}


def _pool(op_type: str, shape: tuple[int, ...], **attributes: Any) -> Case:
    return _node(op_type, [floats(*shape)], **attributes)


def _unpool(channels: int, side: int) -> Case:
    corners = np.arange(channels * 4 * side**2).reshape(1, channels, 2 * side, -1)[..., ::2, ::2]
    shifts = np.random.default_rng(0).choice([0, 1, 2 * side, 2 * side + 1], corners.shape)
    return _node("MaxUnpool", [floats(*corners.shape), corners + shifts], **_HALVING)


def _col2im(channels: int, side: int, block: int, stride: int) -> Case:
    blocks = (side - block) // stride + 1
    columns = floats(1, channels * block**2, blocks**2)
    return _node("Col2Im", [columns], [side] * 2, [block] * 2, strides=[stride] * 2)


_HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
_SMALL, _LARGE = (1, 8, 16, 16), (1, 64, 128, 128)
CASES: dict[str, Callable[[], Case]] = {
    "GridSample, 1×3×16×16": partial(_warp, (1, 3, 16, 16)),
    "GridSample, 1×3×512×512": partial(_warp, (1, 3, 512, 512)),
    "GridSample, 1×16×256×256": partial(_warp, (1, 16, 256, 256)),
    "GridSample, nearest, 1×16×128×128": partial(_warp, (1, 16, 128, 128), mode="nearest"),
    "GridSample, cubic, 1×3×128×128": partial(_warp, (1, 3, 128, 128), mode="cubic"),
    "GridSample, reflection, 1×4×16×32×32": partial(
        _warp, (1, 4, 16, 32, 32), padding_mode="reflection"
    ),
    "GridSample, 300×4 points of 8×32×40×40": partial(_sample_points, (8, 32, 40, 40), 300, 4),
    "GridSample, 100 points of 1×256×64×64": partial(_sample_points, (1, 256, 64, 64), 1, 100),
    "DeformConv, 1×8×16×16": partial(_deform_conv, 8, 16, 1),
    "DeformConv, 1×128×48×48": partial(_deform_conv, 128, 48, 1),
    "DeformConv, 8 offset groups of 1×64×64×64": partial(_deform_conv, 64, 64, 8),
    "Conv, dilation 12 on 1×960×24×24": partial(_atrous, 960, 24, 12),
    "Conv, dilation 24 on 1×960×24×24": partial(_atrous, 960, 24, 24),
    "Conv, dilation 12 on symbolic 1×960×24×24": partial(_atrous, 960, 24, 12, True),
    "Conv, dilation 36 on symbolic 1×960×24×24": partial(_atrous, 960, 24, 36, True),
    "Conv, dilation 6 on 1×320×33×33": partial(_atrous, 320, 33, 6),
    "Conv, dilation 18 on 1×320×33×33": partial(_atrous, 320, 33, 18),
    "LpPool, 1×8×16×16": partial(_pool, "LpPool", _SMALL, **_HALVING),
    "LpPool, 1×64×128×128": partial(_pool, "LpPool", _LARGE, **_HALVING),
    "LpPool, p=3, 1×3×128×128": partial(_pool, "LpPool", (1, 3, 128, 128), p=3, **_HALVING),
    "GlobalLpPool, 1×8×16×16": partial(_pool, "GlobalLpPool", _SMALL),
    "GlobalLpPool, p=3, 1×2048×7×7": partial(_pool, "GlobalLpPool", (1, 2048, 7, 7), p=3),
    "MaxPool with indices, 1×8×16×16": partial(_pool, "MaxPool", _SMALL, outputs=2, **_HALVING),
    "MaxPool with indices, 1×64×128×128": partial(_pool, "MaxPool", _LARGE, outputs=2, **_HALVING),
    "MaxUnpool, 1×8×8×8": partial(_unpool, 8, 8),
    "MaxUnpool, 1×64×64×64": partial(_unpool, 64, 64),
    "Col2Im, 3×3 blocks of 1×4×16×16": partial(_col2im, 4, 16, 3, 1),
    "Col2Im, 3×3 blocks of 1×32×64×64": partial(_col2im, 32, 64, 3, 1),
    "Col2Im, 7×7 blocks at stride 3 of 1×40×61×61": partial(_col2im, 40, 61, 7, 3),
    "Col2Im, 16×16 patches of 1×3×224×224": partial(_col2im, 3, 224, 16, 16),
}
