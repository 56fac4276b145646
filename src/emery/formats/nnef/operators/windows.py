"""Convolutions, pooling and resizing, all on NCHW (channels first) data."""

import math
from collections.abc import Sequence
from typing import Any

from emery.base import dim
from emery.base.dtypes import F32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import images
from emery.formats.nnef.operators.movement import pad_with_border
from emery.formats.nnef.operators.registry import Sizes, converts
from emery.formats.nnef.syntax import Invocation
from emery.ops.checks import check_choice, check_rank, require_static
from emery.ops.terms import Term
from emery.ops.windows import per_axis_attribute, sliding_window

Ints = Sequence[int]
_COORDINATE_MODES = {
    "symmetric": "half_pixel",
    "asymmetric": "asymmetric",
    "aligned": "align_corners",
}


def _prepare_window(
    x: Term, kernel_shape: Sizes, padding: Sizes, stride: Ints, dilation: Ints, border: str | None
) -> tuple[Term, dict[str, Any]]:
    """Return the input, padded if need be, and the window attributes for the IR's operator.

    If `border` is None and no pad is symbolic, the operator does its own padding.
    """
    pads = [*padding[::2], *padding[1::2]]
    window: dict[str, Any] = {"strides": stride or None, "dilations": dilation or None}
    pad_attributes: dict[str, Any] = {
        "pads": pads or None,
        "auto_pad": "NOTSET" if pads else "SAME_UPPER",
    }
    if border is None and not dim.symbols_of(pads):
        return x, window | pad_attributes
    if not padding:
        resolved = sliding_window(x.shape[2:], kernel_shape=kernel_shape, **window | pad_attributes)
        padding = [
            n for pair in zip(resolved.pads_before, resolved.pads_after, strict=True) for n in pair
        ]
    return pad_with_border(x, [0, 0, 0, 0, *padding], border or "constant"), window


def _add_bias(x: Term, bias: Term | None) -> Term:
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
    stride: Ints = (),
    dilation: Ints = (),
    groups: int = 1,
) -> Term:
    check_rank(input.value, 3)
    explicit_border = None if border in ("constant", "ignore") else border
    x, window = _prepare_window(input, filter.shape[2:], padding, stride, dilation, explicit_border)
    result = x.op(
        "Conv", filter.cast(x.value.dtype), group=groups or require_static(x.shape[1]), **window
    )
    return _add_bias(result, bias)


@converts("deconv", "tract_deconv")
def _transposed_convolution(
    input: Term,
    filter: Term,
    bias: Term | None = None,
    border: str = "constant",
    padding: Sizes = (),
    stride: Ints = (),
    dilation: Ints = (),
    output_shape: Sizes = (),
    groups: int = 1,
    *,
    invocation: Invocation | None = None,
) -> Term:
    check_rank(input.value, 3)
    check_choice("border", border, ("constant", "ignore"))
    rank = input.value.rank - 2
    strides, dilations = (
        per_axis_attribute("a stride or dilation", given or None, rank, 1)
        for given in (stride, dilation)
    )
    spans = []
    for axis, (size, taps) in enumerate(zip(input.shape[2:], filter.shape[2:], strict=True)):
        extent = (taps - 1) * dilations[axis] + 1
        pads = padding[2 * axis : 2 * axis + 2]
        length = (size - 1) * strides[axis] + extent - sum(pads) if pads else size * strides[axis]
        length = output_shape[axis - rank] if output_shape else length
        spans.append(
            (pads[0] if pads else images.same_pad_before(length, extent, strides[axis]), length)
        )
    groups = groups or require_static(
        output_shape[1] if len(output_shape) > rank else input.shape[1]
    )
    if invocation and invocation.operator == "tract_deconv":  # Its filter is OIHW, not IOHW.
        outputs, inputs, *kernel_shape = filter.shape
        grouped = filter.reshape(groups, outputs // groups, inputs, dim.product(kernel_shape))
        grouped = grouped.transpose(0, 2, 1, 3)
        filter = grouped.reshape(groups * inputs, outputs // groups, *kernel_shape)
    attributes = {"strides": strides, "dilations": dilations, "group": groups}
    return _add_bias(
        images.conv_transpose(input, filter.cast(input.value.dtype), spans, **attributes), bias
    )


@converts("max_pool", "tract_max_pool", "avg_pool", "box")
def _pool(
    input: Term,
    size: Ints,
    border: str = "constant",
    padding: Sizes = (),
    stride: Ints = (),
    dilation: Ints = (),
    normalize: bool = False,
    *,
    invocation: Invocation,
) -> Term:
    """Convert pooling. If the window spans the batch or channels, they become spatial axes too."""
    is_spatial_only = len(size) > 2 and {*size[:2], *stride[:2]} == {1} and not any(padding[:4])
    x, skipped = (input, 2) if is_spatial_only else (input.op("Unsqueeze", [0, 1]), 0)
    kernel_shape = size[skipped:]
    geometry = padding[2 * skipped :], stride[skipped:], dilation[skipped:]
    if invocation.operator == "tract_max_pool" and border == "constant":
        border = "ignore"
    if invocation.operator.endswith("max_pool"):
        unpadded = border == "ignore" or (padding and not any(padding))
        x, window = _prepare_window(x, kernel_shape, *geometry, None if unpadded else border)
        x = x.op("MaxPool", kernel_shape=kernel_shape, **window)
    else:
        averages = normalize or invocation.operator == "avg_pool"
        x, window = _prepare_window(
            x, kernel_shape, *geometry, None if border in ("constant", "ignore") else border
        )
        counts_padding = not averages or border != "ignore"
        x = x.op(
            "AveragePool",
            kernel_shape=kernel_shape,
            count_include_pad=int(counts_padding),
            **window,
        )
        x = x if averages else x * math.prod(kernel_shape)
    if border == "ignore" and dim.symbols_of(padding):
        raise UnsupportedOperatorError("its padding depends on the inputs' sizes")
    return x if is_spatial_only else x.op("Squeeze", [0, 1])


@converts("debox")
def _debox(
    input: Term,
    size: Ints,
    border: str = "constant",
    padding: Sizes = (),
    stride: Ints = (),
    dilation: Ints = (),
    output_shape: Sizes = (),
    normalize: bool = False,
) -> Term:
    """Convert `debox`, a transposed convolution with a uniform kernel over all axes."""
    weight = 1 / math.prod(size) if normalize else 1
    weights = Term(input.build, input.build.full(weight, input.value.dtype, (1, 1, *size)))
    x = input.op("Unsqueeze", [0, 1])
    y = _transposed_convolution(x, weights, None, border, padding, stride, dilation, output_shape)
    return y.op("Squeeze", [0, 1])


def _upsample(x: Term, factor: Ints, **attributes: str) -> Term:
    lengths = [size * times for size, times in zip(x.shape[2:], factor, strict=True)]
    return x.op("Resize", None, None, lengths, axes=range(2, x.value.rank), **attributes)


@converts("nearest_upsample")
def _nearest_upsample(input: Term, factor: Ints) -> Term:
    return _upsample(input, factor)


@converts("multilinear_upsample")
def _multilinear_upsample(
    input: Term, factor: Ints, method: str = "symmetric", border: str = "replicate"
) -> Term:
    check_choice("method", method, list(_COORDINATE_MODES))
    attributes = {"mode": "linear", "coordinate_transformation_mode": _COORDINATE_MODES[method]}
    if border == "replicate" or method == "aligned":
        return _upsample(input, factor, **attributes)
    wider = _upsample(
        pad_with_border(input, [0] * 4 + [1, 1] * len(factor), border), factor, **attributes
    )
    return wider.op("Pad", [-n for n in factor] * 2, None, [*range(2, input.value.rank)])


@converts("tract_core_resize", "tract_onnx_resize")
def _resize(
    input: Term,
    scales: Term | None = None,
    sizes: Term | None = None,
    coord_transformer: str = "half_pixel",
    interpolator: str = "nearest",
    nearest_mode: str = "floor",
    roi: Term | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0.0,
) -> Term:
    return input.op(
        "Resize",
        roi,
        scales and scales.cast(F32),
        sizes and sizes.cast(I64),
        coordinate_transformation_mode=coord_transformer,
        mode=interpolator,
        nearest_mode=nearest_mode,
        cubic_coeff_a=cubic_coeff_a,
        exclude_outside=exclude_outside,
        antialias=antialias,
        extrapolation_value=extrapolation_value,
    )


@converts("tract_core_grid_sample", "tract_onnx_grid_sample")
def _grid_sample(
    input: Term,
    grid: Term,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Term:
    attributes = {"padding_mode": padding_mode, "align_corners": align_corners}
    return input.op("GridSample", grid, mode=mode.removeprefix("bi"), **attributes)
