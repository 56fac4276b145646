"""ConvTranspose, as an ordinary convolution that multiplies no inserted zeros.

With stride s, the outputs at q*s + r, for each r, are a convolution of the input with every s-th
tap. One convolution finds all of these phases as channels, which are then dealt out in space.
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
from emery.ops.windows import AUTO_PADS, Integers, per_axis


class _Axis(NamedTuple):
    """The result keeps `length` positions from `start` of all that the taps reach."""

    size: Size
    taps: int
    stride: int
    dilation: int
    start: Size = 0
    length: Size = 0

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> Size:
        return (self.size - 1) * self.stride + self.extent

    @property
    def phase_dilation(self) -> int:
        return self.dilation if self.stride == 1 else 1

    @property
    def phase_taps(self) -> int:
        return self.taps if self.stride == 1 else -(-self.extent // self.stride)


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
    rank, filters = x.rank - 2, weights.shape[1] * group
    taps = per_axis("kernel_shape", kernel_shape or weights.shape[2:], rank, 1)
    steps = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    axes = list(map(_Axis, x.shape[2:], taps, *steps))
    extra = per_axis("output_padding", output_padding, rank, 0)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    lengths: Sequence[Size] | None = output_shape and per_axis(
        "output_shape", output_shape[-rank:], rank, 0
    )
    if not lengths and auto_pad.startswith("SAME"):
        lengths = [axis.size * axis.stride for axis in axes]
    for at, axis in enumerate(axes):
        start: Size = pads[at]
        length = lengths[at] if lengths else axis.reach + extra[at] - start - pads[rank + at]
        if lengths:
            start = (
                dim.maximum(axis.reach + extra[at] - length, 0) + (auto_pad != "SAME_UPPER")
            ) // 2
        axes[at] = axis._replace(start=start, length=length)
    with build.requiring("ConvTranspose") as context:
        check_shape(context, weights, x.shape[1], weights.shape[1], *taps)
        check_shape(context, bias, filters)
        for axis in axes:
            context.require_at_least(axis.length, 0, "a size of the result and zero")
    return _by_phases(Term(build, x), Term(build, weights), bias, group, axes).value


def _by_phases(x: Term, weights: Term, bias: Value | None, group: int, axes: list[_Axis]) -> Term:
    rank, strides, filters = len(axes), [axis.stride for axis in axes], weights.shape[1]
    shifts = bias and Term(x.build, bias).reshape(group, 1, filters).op(
        "Expand", [dim.product(strides), 1]
    )
    before, after, skipped = zip(*map(_phase_padding, axes), strict=True)
    phases = x.op(
        "Conv",
        _phase_weights(weights, group, axes),
        shifts and shifts.reshape(shifts.value.size),
        group=group,
        pads=before + after,
        dilations=[axis.phase_dilation for axis in axes],
    ).transpose(0, *range(2, rank + 2), 1)
    batch, *counts, _ = phases.shape
    in_turn = (axis for at in range(rank) for axis in (1 + at, rank + 2 + at))
    dealt = phases.reshape(batch, *counts, group, *strides, filters)
    dealt = dealt.transpose(0, *in_turn, rank + 1, 2 * rank + 2)
    result = dealt.reshape(
        batch, *(n * s for n, s in zip(counts, strides, strict=True)), group * filters
    )
    for at, (axis, skip) in enumerate(zip(axes, skipped, strict=True), 1):
        margins = [skip - axis.start, axis.length + axis.start - skip - result.shape[at]]
        with x.build.requiring("ConvTranspose") as context:
            context.require_at_least(-margins[1], 0, "the room beyond output_shape and zero")
        # Cropping by Pad gives the length as it is written here, which Slice might not simplify to.
        result = result if margins == [0, 0] else result.op("Pad", margins, None, [at])
    return result.transpose(0, rank + 1, *range(1, rank + 1))


def _phase_padding(axis: _Axis) -> tuple[int, int, int]:
    """The convolution's pads, and how many positions before `start` they already leave out."""
    whole = (axis.phase_taps - 1) * axis.phase_dilation
    unused = min(axis.start // axis.stride, whole) if isinstance(axis.start, int) else 0
    after = dim.ceil_divide(axis.start + axis.length, axis.stride) - axis.size
    most = dim.bounds(after)[1]
    return (
        whole - unused,
        whole + 1 if math.isinf(most) else max(int(most), 0),
        unused * axis.stride,
    )


def _phase_weights(weights: Term, group: int, axes: list[_Axis]) -> Term:
    """From [channels][filters][taps] to [group, phases, filters][channels][taps, reversed]."""
    for at, axis in enumerate(axes, 2):
        if axis.stride > 1:
            spaced = weights.op("Unsqueeze", [at + 1]).op(
                "Pad", [0, axis.dilation - 1], None, [at + 1]
            )
            merged = spaced.reshape(
                *weights.shape[:at], axis.taps * axis.dilation, *weights.shape[at + 1 :]
            )
            missing = axis.phase_taps * axis.stride - axis.taps * axis.dilation
            weights = merged.op("Pad", [0, missing], None, [at])
    (channels, filters), rank = weights.shape[:2], len(axes)
    split = (size for axis in axes for size in (axis.phase_taps, axis.stride))
    grouped = weights.reshape(group, channels // group, filters, *split)
    ordered = grouped.transpose(0, *range(4, 2 * rank + 3, 2), 2, 1, *range(3, 2 * rank + 3, 2))
    stacked = ordered.reshape(dim.product(ordered.shape[: rank + 2]), *ordered.shape[rank + 2 :])
    return stacked.op("Slice", [-1] * rank, [-(2**63)] * rank, [*range(2, rank + 2)], [-1] * rank)
