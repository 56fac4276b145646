"""The factors that FFTs are combined with, and the choice of an FFT for a symbolic length."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_block_loop
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F64, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, fma, intrinsic, minimum, select
from emery.codegen.vector_math import cos_sin_of_turns
from emery.executable.abi import Fault
from emery.plan.kernel import Kernel

_MAX_LENGTH = 2**40  # No memory holds a longer signal, and sizes derived from it cannot overflow.


class Phase(Enum):
    """The power of the root of unity at row i and column j of a table."""

    LINEAR = auto()  # j
    PRODUCT = auto()  # i·j
    CHIRP = auto()  # j², where the columns of the second half count back from the end.


@dataclass(frozen=True)
class Phasors:
    """Fill a table of complex numbers with powers of exp(sign·2πi / period)."""

    dtype: np.dtype
    shape: tuple[Size, Size]
    phase: Phase
    period: Size
    sign: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype])
        columns, period = code.argument(self.shape[1]), code.argument(self.period)
        chunks, width = _RowChunks(code, self.shape, [(1,)]), target.lanes // 2
        for (row,), lanes in chunks.iterate():
            column = code.iota(width, I32).to(F64) + code.index(lanes.start // 2).to(F64)
            if self.phase is Phase.CHIRP:
                power = _square_modulo(minimum(column, columns.to(F64) - column), period)
            else:
                power = column * code.index(row).to(F64) if self.phase is Phase.PRODUCT else column
            cosine, sine = cos_sin_of_turns(power / (period * self.sign).to(F64))
            order = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
            pairs = cosine.to(self.dtype).shuffle(order, sine.to(self.dtype))
            lanes.store(code.operands[0] + row * columns * 2, pairs)
        return code.kernel("phasors", chunks.units, 3 * chunks.unit_length)


def _square_modulo(x: Expr, period: Expr) -> Expr:
    """A small number congruent to x². Integers that wrap keep the bits that f64 would round."""
    multiple = intrinsic("floor", x * x / period.to(F64)).to_exact_int(I64)
    whole = x.to_exact_int(I64)
    return (whole * whole - multiple * period).to(F64)


@dataclass(frozen=True)
class ComplexProduct:
    """Multiply contiguous signals, real or complex, by one row of factors or by its conjugate.

    The operands are the signals, the factors and the products. `shape` counts elements.
    """

    dtype: np.dtype
    shape: Shape
    parts: int
    source_strides: Shape
    result_strides: Shape
    conjugates: bool

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype] * 3)
        source, factors, result = code.operands
        chunks = _RowChunks(code, self.shape, [self.source_strides, self.result_strides])
        width = target.lanes
        is_imaginary = code.vector([lane % 2 for lane in range(width)], I32).ne(0)
        real_lanes, imaginary_lanes = ([lane & ~1 | i for lane in range(width)] for i in (0, 1))
        for (source_offset, result_offset), lanes in chunks.iterate():
            factor = lanes.load(factors)
            factor = select(is_imaginary, -factor, factor) if self.conjugates else factor
            if self.parts == 1:
                mask = None if lanes.mask is None else lanes.mask.shuffle(range(0, width, 2))
                x = (source + source_offset + lanes.start // 2).load(width // 2, mask)
                product = x.shuffle([lane // 2 for lane in range(width)]) * factor
            else:
                x = lanes.load(source + source_offset)
                crossed = x.shuffle(imaginary_lanes) * factor.shuffle([i ^ 1 for i in range(width)])
                product = fma(
                    x.shuffle(real_lanes), factor, select(is_imaginary, crossed, -crossed)
                )
            lanes.store(result + result_offset, product)
        return code.kernel("complex_product", chunks.units, chunks.unit_length + 10)


class _RowChunks:
    """A loop over rows of complex numbers, whose units are chunks of a row.

    Unlike a `RowLoop`, it never merges rows. The lanes count real and imaginary parts.
    """

    def __init__(self, code: KernelBuilder, shape: Shape, row_strides: list[Shape]) -> None:
        self._code, self._parts = code, code.argument(2 * shape[-1])
        space = (*shape[:-1], dim.ceil_divide(2 * shape[-1], tuning.ROW_CHUNK))
        starts = axis_strides(len(space) - 1, len(space), tuning.ROW_CHUNK)
        self._loop = StridedLoop(code, space, [*((*s, 0) for s in row_strides), starts], True)
        self.units, self.unit_length = (
            self._loop.count,
            dim.minimum(shape[-1], tuning.ROW_CHUNK // 2),
        )

    def iterate(self) -> Iterator[tuple[list[Index], Lanes]]:
        for *offsets, start in self._loop.iterate(self._code.begin, self._code.end):
            count = minimum(self._parts - start, tuning.ROW_CHUNK)
            for (lanes,) in vector_block_loop(self._code, count, start):
                yield offsets, lanes


@dataclass(frozen=True)
class BinWeights:
    """How often each of the first `count` bins occurs in the spectrum of a real signal."""

    dtype: np.dtype
    count: Size
    length: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype])
        for k in map(code.index, code.loop(code.end, code.begin)):
            is_own_mirror = k.eq(0) | (k * 2).eq(code.argument(self.length))
            code.operands[0][k] = select(is_own_mirror, 1, 2).to(self.dtype)
        return code.kernel("bin_weights", self.count, 1)


@dataclass(frozen=True)
class ChooseFFT:
    """Write five sizes, which are 0 except for those of the way that suits the length.

    They are 1 for a single `FFT` kernel; two factors of the length for the four-step algorithm; and
    two powers of two, whose product is the padded length of Bluestein's algorithm.
    """

    length: Size
    max_length: int  # Of a single kernel.
    max_radix: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [I64])
        length = code.argument(self.length)
        code.fail_if(length < 1, "its length is {}, but must be positive", length)
        message = "a transform of length {} would not fit in memory"
        code.fail_if(length > _MAX_LENGTH, message, length, fault=Fault.LIMIT)
        factors, padded = self._small_factors(length), _powers_of_two(length * 2 - 1)
        is_factored = (factors[0] * factors[1]).eq(length)
        is_direct = is_factored & (length <= self.max_length)
        (sizes,) = code.operands
        sizes[0] = is_direct.to(I64)
        sizes[1], sizes[2] = (select(is_factored & ~is_direct, size, 0) for size in factors)
        sizes[3], sizes[4] = (select(is_factored, 0, size) for size in padded)
        return code.kernel("choose_fft", 1, 500)

    def _small_factors(self, length: Expr) -> tuple[Expr, Expr]:
        """Deal the length's prime factors up to `max_radix` in turn to two products."""
        code = length.code
        rest, radix = code.variable(length), code.variable(2)
        first, second = code.variable(1), code.variable(1)
        with code.while_true() as search:
            search.break_if(rest.value.eq(1) | (radix.value > self.max_radix))
            divides = (rest.value % radix.value).eq(0)
            with code.if_(divides):
                rest.value //= radix.value
                first.value, second.value = second.value * radix.value, first.value
            radix.value += (~divides).to(I64)
        return first.value, second.value


def _powers_of_two(least: Expr) -> tuple[Expr, Expr]:
    """Two powers of two, as equal as possible, whose product is at least `least`."""
    first, second = least.code.variable(1), least.code.variable(1)
    with least.code.while_true() as doublings:
        doublings.break_if(first.value * second.value >= least)
        first.value, second.value = second.value * 2, first.value
    return first.value, second.value
