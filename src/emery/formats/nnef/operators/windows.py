"""Convolutions, pooling and resizing. Images have their channels first."""

import math
from collections.abc import Sequence
from typing import Any

from emery.base import dim
from emery.base.dtypes import F32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import images
from emery.formats.nnef.operators.movement import extended
from emery.formats.nnef.operators.registry import Sizes, converts
from emery.formats.nnef.syntax import Call
from emery.ops.checks import check_choice, check_rank, static
from emery.ops.terms import Term
from emery.ops.windows import per_axis, sliding_window

Steps = Sequence[int]
_METHODS = {"symmetric": "half_pixel", "asymmetric": "asymmetric", "aligned": "align_corners"}


def _windowed(
    x: Term, taps: Sizes, padding: Sizes, stride: Steps, dilation: Steps, border: str | None
) -> tuple[Term, dict[str, Any]]:
    """The input and a window's attributes. With no `border`, the operator's own padding serves."""
    pads = [*padding[::2], *padding[1::2]]
    window: dict[str, Any] = {"strides": stride or None, "dilations": dilation or None}
    padded: dict[str, Any] = {"pads": pads or None, "auto_pad": "NOTSET" if pads else "SAME_UPPER"}
    if border is None and not dim.symbols_of(pads):
        return x, window | padded
    if not padding:
        found = sliding_window(x.shape[2:], kernel_shape=taps, **window | padded)
        padding = [
            n for pair in zip(found.pads_before, found.pads_after, strict=True) for n in pair
        ]
    return extended(x, [0, 0, 0, 0, *padding], border or "constant"), window


def _with_bias(x: Term, bias: Term | None) -> Term:
    if bias is None or bias.value.scalar == 0:
        return x
    return x + bias.cast(x.value.dtype).reshape(bias.value.size, *[1] * (x.value.rank - 2))


@converts("conv")
def _convolution(
    input: Term,
    filter: Term,
    bias: Term | None = None,
    border: str = "constant",
    padding: Sizes = (),
    stride: Steps = (),
    dilation: Steps = (),
    groups: int = 1,
) -> Term:
    check_rank(input.value, 3)
    unusual = None if border in ("constant", "ignore") else border
    x, window = _windowed(input, filter.shape[2:], padding, stride, dilation, unusual)
    result = x.op("Conv", filter.cast(x.value.dtype), group=groups or static(x.shape[1]), **window)
    return _with_bias(result, bias)


@converts("deconv", "tract_deconv")
def _transposed_convolution(
    input: Term,
    filter: Term,
    bias: Term | None = None,
    border: str = "constant",
    padding: Sizes = (),
    stride: Steps = (),
    dilation: Steps = (),
    output_shape: Sizes = (),
    groups: int = 1,
    *,
    call: Call | None = None,
) -> Term:
    check_rank(input.value, 3)
    check_choice("border", border, ("constant", "ignore"))
    rank, spans = input.value.rank - 2, []
    steps, gaps = (per_axis("a step", given or None, rank, 1) for given in (stride, dilation))
    for axis, (size, count) in enumerate(zip(input.shape[2:], filter.shape[2:], strict=True)):
        reach, cut = (count - 1) * gaps[axis] + 1, padding[2 * axis : 2 * axis + 2]
        length = (size - 1) * steps[axis] + reach - sum(cut) if cut else size * steps[axis]
        length = output_shape[axis - rank] if output_shape else length
        spans.append((cut[0] if cut else images.same_margin(length, reach, steps[axis]), length))
    groups = groups or static(output_shape[1] if len(output_shape) > rank else input.shape[1])
    if call and call.operator == "tract_deconv":  # Its filter has the result's channels first.
        outputs, inputs, *taps = filter.shape
        grouped = filter.reshape(groups, outputs // groups, inputs, dim.product(taps))
        filter = grouped.transpose(0, 2, 1, 3).reshape(groups * inputs, outputs // groups, *taps)
    how = {"strides": steps, "dilations": gaps, "group": groups}
    return _with_bias(images.spread(input, filter.cast(input.value.dtype), spans, **how), bias)


@converts("max_pool", "avg_pool", "box")
def _pool(
    input: Term,
    size: Steps,
    border: str = "constant",
    padding: Sizes = (),
    stride: Steps = (),
    dilation: Steps = (),
    normalize: bool = False,
    *,
    call: Call,
) -> Term:
    """The window may span any axis, and the batch and the channels then become spatial too."""
    is_flat = len(size) > 2 and {*size[:2], *stride[:2]} == {1} and not any(padding[:4])
    x, skipped = (input, 2) if is_flat else (input.op("Unsqueeze", [0, 1]), 0)
    taps, geometry = size[skipped:], (padding[2 * skipped :], stride[skipped:], dilation[skipped:])
    if call.operator == "max_pool":
        unpadded = border == "ignore" or (padding and not any(padding))
        x, window = _windowed(x, taps, *geometry, None if unpadded else border)
        x = x.op("MaxPool", kernel_shape=taps, **window)
    else:
        averages = normalize or call.operator == "avg_pool"
        x, window = _windowed(
            x, taps, *geometry, None if border in ("constant", "ignore") else border
        )
        counts_all = not averages or border != "ignore"
        x = x.op("AveragePool", kernel_shape=taps, count_include_pad=int(counts_all), **window)
        x = x if averages else x * math.prod(taps)
    if border == "ignore" and dim.symbols_of(padding):
        raise UnsupportedOperatorError("its padding depends on the inputs' sizes")
    return x if is_flat else x.op("Squeeze", [0, 1])


@converts("debox")
def _spread_evenly(
    input: Term,
    size: Steps,
    border: str = "constant",
    padding: Sizes = (),
    stride: Steps = (),
    dilation: Steps = (),
    output_shape: Sizes = (),
    normalize: bool = False,
) -> Term:
    weight = 1 / math.prod(size) if normalize else 1
    even = Term(input.build, input.build.full(weight, input.value.dtype, (1, 1, *size)))
    x = input.op("Unsqueeze", [0, 1])
    return _transposed_convolution(
        x, even, None, border, padding, stride, dilation, output_shape
    ).op("Squeeze", [0, 1])


def _upsampled(x: Term, factor: Steps, **how: str) -> Term:
    lengths = [size * times for size, times in zip(x.shape[2:], factor, strict=True)]
    return x.op("Resize", None, None, lengths, axes=range(2, x.value.rank), **how)


@converts("nearest_upsample")
def _repeat_pixels(input: Term, factor: Steps) -> Term:
    return _upsampled(input, factor)


@converts("multilinear_upsample")
def _interpolate(
    input: Term, factor: Steps, method: str = "symmetric", border: str = "replicate"
) -> Term:
    check_choice("method", method, list(_METHODS))
    how = {"mode": "linear", "coordinate_transformation_mode": _METHODS[method]}
    if border == "replicate" or method == "aligned":
        return _upsampled(input, factor, **how)
    wider = _upsampled(extended(input, [0] * 4 + [1, 1] * len(factor), border), factor, **how)
    return wider.op("Pad", [-n for n in factor] * 2, None, [*range(2, input.value.rank)])


@converts("tract_core_resize", "tract_onnx_resize")
def _resize(
    input: Term,
    scales: Term | None = None,
    sizes: Term | None = None,
    coord_transformer: str = "half_pixel",
    interpolator: str = "nearest",
    nearest_mode: str = "floor",
) -> Term:
    how = {
        "coordinate_transformation_mode": coord_transformer,
        "mode": interpolator,
        "nearest_mode": nearest_mode,
    }
    return input.op("Resize", None, scales and scales.cast(F32), sizes and sizes.cast(I64), **how)
