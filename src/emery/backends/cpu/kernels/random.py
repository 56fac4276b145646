"""Random numbers. Each is a function of its position, so threads can share the work.

A kernel's first operand is its draw: the key, and the counter of the first Philox block. A block
gives two samples.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import convert
from emery.backends.cpu.kernels.loops import (
    Lanes,
    RowReducer,
    StridedLoop,
    vector_block_loop,
    vector_loop,
)
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import BOOL, F32, F64, I64, U32, U64
from emery.base.philox import philox
from emery.base.target import Target
from emery.codegen import vector_math
from emery.codegen.expr import Expr, intrinsic, maximum, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_FRACTION_BITS = 52
_ONE = int(F64.type(1).view(U64))


@dataclass(frozen=True)
class ReserveBlocks:
    """Copy a generator's state to a draw, and advance it. Concurrent calls get different blocks.

    With a `flag_dtype`, it advances only if a third operand is true.
    """

    count: Size
    flag_dtype: np.dtype | None = None

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(
            target, [I64, I64, *([] if self.flag_dtype is None else [self.flag_dtype])]
        )
        (state, draw, *flags), count = code.operands, code.argument(self.count)
        for flag in flags:
            count = select(convert(flag[0], to=BOOL), count, 0)
        draw[0], draw[1] = state[0], (state + 1).fetch_add(count)
        return code.kernel("reserve_blocks", 1, 20)


def _interleave(first: Expr, second: Expr) -> Expr:
    return first.shuffle([i // 2 + i % 2 * first.lanes for i in range(2 * first.lanes)], second)


def _fraction(bits: Expr, precision: int = _FRACTION_BITS) -> Expr:
    """The f64 in [0, 1) that has the `precision` highest of 64 bits."""
    return (bits >> (64 - precision) << (_FRACTION_BITS - precision) | _ONE).bitcast(F64) - 1.0


def _uniform(first: Expr, second: Expr) -> Expr:
    return _fraction(_interleave(first, second))


def _samples(
    code: KernelBuilder,
    count: Size,
    from_blocks: Callable[[Expr, Expr], Expr],
    per_block: int = 2,
    stream: tuple[int, int] | None = None,
) -> Iterator[tuple[Lanes, Expr]]:
    """Loop over the vectors of samples in this call's units, which are chunks of `count`."""
    draw, blocks = code.operands[0], 2 * code.target.lanes // per_block
    width = blocks * per_block
    key, upper = stream or (draw[0], 0)
    counters = code.iota(blocks, U64) + draw[1]
    end = minimum(code.end * tuning.ROW_CHUNK, code.argument(count))
    for start in code.loop(end, code.begin * tuning.ROW_CHUNK, width):
        samples = from_blocks(*philox(key, counters + start // per_block, upper))
        for (lanes,) in vector_block_loop(code, minimum(end - start, width), start, width=width):
            yield lanes, samples


def _finish(code: KernelBuilder, name: str, count: Size, sample_cycles: int = 2) -> Kernel:
    units, length = dim.ceil_divide(count, tuning.ROW_CHUNK), dim.minimum(count, tuning.ROW_CHUNK)
    return code.kernel(name, units, length * sample_cycles)


@dataclass(frozen=True)
class RandomUniform:
    """Fill the result with `low + span * u`, for fractions u of `precision` bits."""

    dtype: np.dtype
    count: Size
    precision: int = _FRACTION_BITS
    low: float = 0.0
    span: float = 1.0

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U64, self.dtype])

        def from_blocks(first: Expr, second: Expr) -> Expr:
            fraction = _fraction(_interleave(first, second), self.precision)
            return convert(fraction * self.span + self.low, to=self.dtype)

        for lanes, samples in _samples(code, self.count, from_blocks):
            lanes.store(code.operands[1], samples)
        return _finish(code, "random_uniform", self.count)


@dataclass(frozen=True)
class RandomNormal:
    """Fill the result by the Box-Muller transform, which is computed in f64."""

    dtype: np.dtype
    count: Size
    mean: float
    scale: float

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U64, self.dtype])

        def from_blocks(first: Expr, second: Expr) -> Expr:
            radius = intrinsic("sqrt", vector_math.log(1.0 - _fraction(first)) * -2.0)
            cosine, sine = vector_math.cos_sin_of_turns(_fraction(second))
            standard = _interleave(radius * cosine, radius * sine)
            return convert(standard * self.scale + self.mean, to=self.dtype)

        for lanes, samples in _samples(code, self.count, from_blocks):
            lanes.store(code.operands[1], samples)
        return _finish(code, "random_normal", self.count, 5)


@dataclass(frozen=True)
class RandomWords:
    """Fill the result with 32-bit words, as i64. A `stream` is a key, and the counters' top."""

    count: Size
    stream: tuple[int, int] | None

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U64, I64])

        def from_blocks(first: Expr, second: Expr) -> Expr:
            return _interleave(first, second).bitcast_lanes(U32).to(I64)

        for lanes, words in _samples(code, self.count, from_blocks, 4, self.stream):
            lanes.store(code.operands[1], words)
        return _finish(code, "random_words", self.count)


@dataclass(frozen=True)
class Bernoulli:
    """The operands are the draw, the probabilities and the result."""

    source: np.dtype
    result: np.dtype
    count: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [U64, self.source, self.result])
        _, probabilities, result = code.operands
        for lanes, fractions in _samples(code, self.count, _uniform):
            is_chosen = fractions < convert(lanes.load(probabilities), to=F64)
            lanes.store(result, convert(is_chosen, to=self.result))
        return _finish(code, "bernoulli", self.count)


@dataclass(frozen=True)
class Dropout:
    """The operands are the draw, the input, the ratio, the training flag, the result and a mask."""

    dtype: np.dtype
    ratio_dtype: np.dtype
    flag_dtype: np.dtype
    count: Size

    def generate(self, target: Target) -> Kernel:
        dtypes = [U64, self.dtype, self.ratio_dtype, self.flag_dtype, self.dtype, BOOL]
        code = KernelBuilder(target, dtypes)
        _, source, ratios, flags, result, mask = code.operands
        ratio = select(convert(flags[0], to=BOOL), convert(ratios[0], to=F64), 0)
        code.fail_if(~((ratio >= 0) & (ratio < 1)), "its ratio must be from 0 up to 1")
        wide = F64 if self.dtype == F64 else F32
        scale = (1.0 / (1.0 - ratio)).to(wide)
        for lanes, fractions in _samples(code, self.count, _uniform):
            is_kept = fractions >= ratio
            kept = convert(lanes.load(source), to=wide) * select(is_kept, scale, 0)
            lanes.store(result, convert(kept, to=self.dtype))
            lanes.store(mask, is_kept)
        return _finish(code, "dropout", self.count)


@dataclass(frozen=True)
class CumulativeWeights:
    """Write the running sums of exp(x - max(x)) along each row, in f64. NaN counts as -infinity."""

    dtype: np.dtype
    rows: Size
    classes: Size

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, F64])
        classes, wide = code.argument(self.classes), F64 if self.dtype == F64 else F32
        for row in code.loop(code.end, code.begin):
            logits, sums = (operand + row * classes for operand in code.operands)

            def load(lanes: Lanes, logits: Pointer = logits) -> Expr:
                x = convert(lanes.load(logits), to=wide)
                return select(x.eq(x), x, -math.inf)

            reducer = RowReducer(code.constant(-math.inf, wide), maximum)
            largest = reducer.add_row(code, classes, load).result().to(F64)
            for lanes in vector_loop(code, classes):
                x = load(lanes).to(F64)
                lanes.store(sums, vector_math.exp(select(x.eq(largest), 0, x - largest)))
            total = code.variable(code.constant(0, F64))
            for index in code.loop(classes):
                total.value += sums[index]
                sums[index] = total.value
        return code.kernel("cumulative_weights", self.rows, 5 * self.classes + 50)


@dataclass(frozen=True)
class ChooseClasses:
    """For each fraction, find by binary search the first running sum above that part of its total.

    The operands are the rows of running sums, the rows of fractions and the result.
    """

    dtype: np.dtype
    rows: Size
    classes: Size
    samples: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F64, F64, self.dtype])
        (all_sums, fractions, result), classes = code.operands, code.argument(self.classes)
        strides = [(self.classes, 0), (self.samples, 1)]
        loop = StridedLoop(code, (self.rows, self.samples), strides, is_general=True)
        for row_offset, position in loop.iterate(code.begin, code.end):
            sums = all_sums + row_offset
            threshold = fractions[position] * sums[classes - 1]
            first, candidates = code.variable(0), code.variable(classes)
            with code.while_true() as search:
                search.break_if(candidates.value <= 1)
                half = candidates.value >> 1
                # A product, since LLVM would turn a select into an unpredictable branch.
                first.value += half * (sums[first.value + half - 1] <= threshold).to(I64)
                candidates.value -= half
            result[position] = first.value.to(self.dtype)
        return code.kernel("choose_classes", loop.count, 40)
