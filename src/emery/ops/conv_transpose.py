"""ConvTranspose, decomposed into an ordinary Conv that multiplies no inserted zeros.

With stride s, the outputs at q*s + r for a fixed r (a phase) are a convolution of the input with
every s-th tap. One Conv computes all phases as output channels, which are then interleaved along
the spatial axes, as in a sub-pixel convolution.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import FLOATS
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_positive, check_rank, check_shape, common_dtype
from emery.ops.registry import composite
from emery.ops.terms import Term
from emery.ops.windows import AUTO_PADS, Integers, per_axis_attribute


class _TransposedAxis(NamedTuple):
    """One spatial axis. The output is `length` positions of the uncropped output, from `start`."""

    size: Size
    kernel_size: int
    stride: int
    dilation: int
    start: Size = 0
    length: Size = 0

    @property
    def extent(self) -> int:
        """The size of the dilated kernel."""
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def full_size(self) -> Size:
        """The size of the output before it is cropped by the pads."""
        return (self.size - 1) * self.stride + self.extent

    @property
    def phase_dilation(self) -> int:
        """The Conv's dilation. With a stride, zeros are inserted in the weights instead."""
        return self.dilation if self.stride == 1 else 1

    @property
    def phase_kernel_size(self) -> int:
        """The Conv's kernel size."""
        return self.kernel_size if self.stride == 1 else -(-self.extent // self.stride)


@composite("ConvTranspose")
def conv_transpose(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    output_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    check_rank(x, 3)
    check_rank(weights, x.rank, x.rank)
    check_choice("auto_pad", auto_pad, AUTO_PADS)
    check_positive(group=group)
    common_dtype([x, weights, bias], FLOATS)
    rank, out_channels = x.rank - 2, weights.shape[1] * group
    kernel = per_axis_attribute("kernel_shape", kernel_shape or weights.shape[2:], rank, 1)
    strides_and_dilations = (
        per_axis_attribute("strides", strides, rank, 1),
        per_axis_attribute("dilations", dilations, rank, 1),
    )
    axes = list(map(_TransposedAxis, x.shape[2:], kernel, *strides_and_dilations))
    extra = per_axis_attribute("output_padding", output_padding, rank, 0)
    pads = per_axis_attribute("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    lengths: Sequence[Size] | None = None
    if output_shape:
        lengths = per_axis_attribute("output_shape", output_shape[-rank:], rank, 0)
    if not lengths and auto_pad.startswith("SAME"):
        lengths = [axis.size * axis.stride for axis in axes]
    for i, axis in enumerate(axes):
        start: Size = pads[i]
        length = lengths[i] if lengths else axis.full_size + extra[i] - start - pads[rank + i]
        if lengths:
            total_pad = dim.maximum(axis.full_size + extra[i] - length, 0)
            start = (total_pad + (auto_pad != "SAME_UPPER")) // 2
        axes[i] = axis._replace(start=start, length=length)
    with build.requirements_for("ConvTranspose") as context:
        check_shape(context, weights, x.shape[1], weights.shape[1], *kernel)
        check_shape(context, bias, out_channels)
        for axis in axes:
            context.require_at_least(axis.length, 0, "a size of the result and zero")
    return _convolve_phases(Term(build, x), Term(build, weights), bias, group, axes).value


def _convolve_phases(
    x: Term, weights: Term, bias: Value | None, group: int, axes: list[_TransposedAxis]
) -> Term:
    """Compute all phases with one Conv, interleave them, and crop to the output size."""
    rank, strides = len(axes), [axis.stride for axis in axes]
    group_channels = weights.shape[1]  # The output channels per group.
    phase_bias = None
    if bias:
        group_bias = Term(x.build, bias).reshape(group, 1, group_channels)
        phase_bias = group_bias.op("Expand", [dim.product(strides), 1])
    before, after, skipped = zip(*map(_phase_padding, axes), strict=True)
    phases = x.op(
        "Conv",
        _phase_weights(weights, group, axes),
        phase_bias and phase_bias.reshape(phase_bias.value.size),
        group=group,
        pads=before + after,
        dilations=[axis.phase_dilation for axis in axes],
    ).transpose(0, *range(2, rank + 2), 1)
    batch, *counts, _ = phases.shape
    interleaved_axes = (axis for i in range(rank) for axis in (1 + i, rank + 2 + i))
    interleaved = phases.reshape(batch, *counts, group, *strides, group_channels)
    interleaved = interleaved.transpose(0, *interleaved_axes, rank + 1, 2 * rank + 2)
    result = interleaved.reshape(
        batch, *(n * s for n, s in zip(counts, strides, strict=True)), group * group_channels
    )
    for i, (axis, skip) in enumerate(zip(axes, skipped, strict=True), 1):
        pads = [skip - axis.start, axis.length + axis.start - skip - result.shape[i]]
        with x.build.requirements_for("ConvTranspose") as context:
            context.require_at_least(-pads[1], 0, "the surplus over output_shape and zero")
        # Cropping by Pad gives the length as it is written here, which Slice might not simplify to.
        result = result if pads == [0, 0] else result.op("Pad", pads, None, [i])
    return result.transpose(0, rank + 1, *range(1, rank + 1))


def _phase_padding(axis: _TransposedAxis) -> tuple[int, int, int]:
    """Return the Conv's begin and end pads, and how many leading outputs they already crop."""
    full_pad = (axis.phase_kernel_size - 1) * axis.phase_dilation
    unused = min(axis.start // axis.stride, full_pad) if isinstance(axis.start, int) else 0
    after = dim.ceil_divide(axis.start + axis.length, axis.stride) - axis.size
    max_after = dim.bounds(after)[1]
    return (
        full_pad - unused,
        full_pad + 1 if math.isinf(max_after) else max(int(max_after), 0),
        unused * axis.stride,
    )


def _phase_weights(weights: Term, group: int, axes: list[_TransposedAxis]) -> Term:
    """Rearrange ConvTranspose's weights for the Conv that computes the phases.

    They go from [in channels][out channels per group][*kernel] to [group * phases * out channels
    per group][in channels per group][*phase kernel, flipped].
    """
    for i, axis in enumerate(axes, 2):
        if axis.stride > 1:
            dilated = weights.op("Unsqueeze", [i + 1]).op(
                "Pad", [0, axis.dilation - 1], None, [i + 1]
            )
            merged = dilated.reshape(
                *weights.shape[:i], axis.kernel_size * axis.dilation, *weights.shape[i + 1 :]
            )
            missing = axis.phase_kernel_size * axis.stride - axis.kernel_size * axis.dilation
            weights = merged.op("Pad", [0, missing], None, [i])
    in_channels, out_channels = weights.shape[:2]
    rank = len(axes)
    split = (size for axis in axes for size in (axis.phase_kernel_size, axis.stride))
    grouped = weights.reshape(group, in_channels // group, out_channels, *split)
    ordered = grouped.transpose(0, *range(4, 2 * rank + 3, 2), 2, 1, *range(3, 2 * rank + 3, 2))
    stacked = ordered.reshape(dim.product(ordered.shape[: rank + 2]), *ordered.shape[rank + 2 :])
    # Flip the spatial axes.
    return stacked.op("Slice", [-1] * rank, [-(2**63)] * rank, [*range(2, rank + 2)], [-1] * rank)
