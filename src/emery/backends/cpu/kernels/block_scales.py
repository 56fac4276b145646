"""Choose the scales of activations in block-scaled int16, for a block in each lane of a vector.

Each is a power of two, so that scaling adds no rounding error and small integers stay exact.
"""

import functools
import math
import operator
from collections.abc import Callable

from emery.backends.cpu.microkernels.weight_formats.block_scaled import MAX_NORM, MAX_VALUE
from emery.base import tuning
from emery.base.dtypes import F32, I32, ROUNDING_MAGIC
from emery.codegen.expr import Expr, Index, fma, maximum, select
from emery.codegen.masks import any_lane
from emery.codegen.pointer import Pointer

_MANTISSA_BITS, _EXPONENT_BIAS, _MIN_EXPONENT = 23, 127, -126
# A sum of squares outside this range may have overflowed, or lost terms to underflow. The block is
# then measured again, times or divided by two to this power.
_SAFE_SQUARES, _RESCALING_EXPONENT = (2.0**-70, 2.0**120), 80

# Given a factor for each block, or None, it emits the sum of each one's squares and a bound on the
# largest of them.
Measure = Callable[[Expr | None], tuple[Expr, Expr]]


def block_scales(measure: Measure) -> tuple[Expr, Expr]:
    """The scales and their inverses. A block that is not finite gets a scale of NaN."""
    total, largest = measure(None)
    code = total.code
    squared_scale = code.variable(_squared_scale(total, largest))
    shift = code.variable(code.constant(0, I32, total.lanes))
    is_safe = (total > _SAFE_SQUARES[0]) & (total < _SAFE_SQUARES[1])
    with code.if_(any_lane(~is_safe)):
        up = code.constant(_RESCALING_EXPONENT, I32)
        shift.value = select(is_safe, 0, select(total < 1, up, -up))
        squared_scale.value = _squared_scale(*measure(_power_of_two(shift.value)))
    # The square is below two to the power of its exponent plus one, half of which is rounded up.
    above = (squared_scale.value.bitcast(I32) >> _MANTISSA_BITS) - (_EXPONENT_BIAS - 1)
    exponent = maximum((above + 1 >> 1) - shift.value, _MIN_EXPONENT)
    scale = select(squared_scale.value < math.inf, _power_of_two(exponent), math.nan)
    return scale, _power_of_two(-exponent)


def round_scaled(x: Expr, inverse_scale: Expr) -> Expr:
    """Scale and round to even. The i16 is in the low half of each i32."""
    return fma(x, inverse_scale, ROUNDING_MAGIC).bitcast(I32)


def quantize_columns(source: Pointer, stride: int, rows: Index, words: Pointer, pairs: int) -> None:
    """Quantize a vector of columns, each of which is one block of `rows` elements.

    `words` gets a row for each pair of rows, and the scales in row `pairs`. Both have `stride`.
    """
    code, lanes = source.code, source.code.target.lanes

    def measure(factor: Expr | None) -> tuple[Expr, Expr]:
        # Several sums hide the latency. The largest of them bounds each square.
        sums = [code.variable(code.constant(0, F32, lanes)) for _ in range(tuning.VECTOR_UNROLL)]
        whole = rows // len(sums) * len(sums)
        for totals, loop in (
            (sums, code.loop(whole, step=len(sums))),
            (sums[:1], code.loop(rows, whole)),
        ):
            for first in loop:
                for row, total in enumerate(totals):
                    x = (source + (first + row) * stride).load(lanes)
                    x = x if factor is None else x * factor
                    total.value = fma(x, x, total.value)
        values = [total.value for total in sums]
        return functools.reduce(operator.add, values), functools.reduce(maximum, values)

    def rounded(row: Index) -> Expr:
        return round_scaled((source + row * stride).load(lanes), inverse)

    scale, inverse = block_scales(measure)
    (words + pairs * stride).store(scale.bitcast(I32))
    for pair in code.loop(rows // 2):
        (words + pair * stride).store(rounded(2 * pair) & 0xFFFF | rounded(2 * pair + 1) << 16)
    for _ in code.loop(rows % 2):
        (words + rows // 2 * stride).store(rounded(rows - 1) & 0xFFFF)


def _squared_scale(total: Expr, largest: Expr) -> Expr:
    return maximum(total * MAX_NORM**-2, largest * MAX_VALUE**-2)


def _power_of_two(exponent: Expr) -> Expr:
    return (exponent + _EXPONENT_BIAS << _MANTISSA_BITS).bitcast(F32)
