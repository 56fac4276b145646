"""Kernels that move sizes to and from memory, and that work out shapes which depend on data.

Each writes its sizes to its last operand, so that its step can bind symbols to them.
"""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base.dim import Shape, Size
from emery.base.dtypes import F64, I64, INTEGERS, U64
from emery.base.target import Target
from emery.codegen.expr import Expr, intrinsic, maximum, minimum, select
from emery.executable.abi import OVERFLOW_MESSAGE, Fault
from emery.plan.kernel import Kernel

_MAX_SIZE = 2**62
_NEGATIVE_SIZE = "a size is {}, but must not be negative"


@dataclass(frozen=True)
class WriteSizes:
    """Store sizes in the only operand. With `are_checked`, a negative one is a fault."""

    sizes: Shape
    dtype: np.dtype = I64
    are_checked: bool = False

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype])
        for position, size in enumerate(map(code.argument, self.sizes)):
            if self.are_checked:
                code.fail_if(size < 0, _NEGATIVE_SIZE, size)
            code.operands[0][position] = size.to(self.dtype)
        return code.kernel("write_sizes", 1, 1)


@dataclass(frozen=True)
class ReadSizes:
    """Widen `count` integers to sizes. They must add up to `total`, if there is one."""

    dtype: np.dtype
    count: int
    are_signed: bool = False
    total: Size | None = None

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I64])
        (given, sizes), total = code.operands, code.variable(0)
        for position in code.loop(code.argument(self.count)):
            sizes[position] = size = given[position].to(I64)
            if not self.are_signed:
                code.fail_if(size < 0, _NEGATIVE_SIZE, size)
            total.value = intrinsic("sadd.sat", total.value, size)
        if self.total is not None:
            whole = code.argument(self.total)
            code.fail_if(total.value.ne(whole), "the parts make up {}, not {}", total.value, whole)
        return code.kernel("read_sizes", 1, 1)


@dataclass(frozen=True)
class SliceSizes:
    """Resolve a Slice of a tensor of `shape`, by ONNX's clamping rules.

    Operands: `count` starts, ends, axes and steps, and the result, which has each axis's length,
    then each one's start, and then each one's step.
    """

    shape: Shape
    count: Size
    dtypes: tuple[np.dtype, ...]

    def generate(self, target: Target) -> Kernel:
        code, rank = KernelBuilder(target, [*self.dtypes, I64]), len(self.shape)
        *given, lengths = code.operands
        starts, steps, seen = lengths + rank, lengths + 2 * rank, code.variable(0)
        for number, whole in enumerate(self.shape):
            lengths[number], starts[number], steps[number] = code.argument(whole), 0, 1
        for position in code.loop(code.size(self.count)):
            start, end, axis, step = (operand[position].to(I64) for operand in given)
            message = "axis {} is outside a tensor of {} axes"
            code.fail_if(~(axis + rank).in_range(2 * rank), message, axis, rank)
            axis = select(axis < 0, axis + rank, axis)
            code.fail_if((seen.value >> axis & 1).ne(0), "axis {} is repeated", axis)
            code.fail_if(step.eq(0), "a step is zero")
            seen.value |= code.index(1) << axis
            size, is_forward = lengths[axis], step > 0
            last = select(is_forward, size, size - 1)
            first, stop = (
                minimum(maximum(select(index < 0, index + size, index), low), last)
                for index, low in ((start, 0), (end, select(is_forward, 0, -1)))
            )
            step = minimum(maximum(step, -size - 1), size + 1)  # So that no stride overflows.
            span = maximum(select(is_forward, stop - first, first - stop), 0)
            stride = maximum(step, -step)
            lengths[axis] = (span + stride - 1) // stride
            starts[axis], steps[axis] = select(span > 0, first, 0), step
        return code.kernel("slice_sizes", 1, 1)


@dataclass(frozen=True)
class ReshapeSizes:
    """Resolve the 0 and -1 in a Reshape of a tensor of `shape`, and check the element count.

    Operands: the requested shape, and the result's sizes on the `reported` axes. On the others, and
    with `allows_zero` on all, 0 is a size in its own right.
    """

    shape: Shape
    rank: int
    reported: tuple[int, ...]
    allows_zero: bool
    dtype: np.dtype

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I64])
        source = [code.argument(size) for size in self.shape]
        sizes = [code.operands[0][axis].to(I64) for axis in range(self.rank)]
        for axis, size in enumerate(sizes):
            code.fail_if(size < -1, _NEGATIVE_SIZE, size)
            if self.allows_zero or axis not in self.reported:
                continue
            if axis < len(source):
                sizes[axis] = select(size.eq(0), source[axis], size)
            else:
                code.fail_if(
                    size.eq(0), "axis {} is outside a tensor of {} axes", axis, len(source)
                )
        unknown = sum(size.eq(-1).to(I64) for size in sizes)
        code.fail_if(code.index(unknown) > 1, "a shape can have only one -1")
        # Zeros cancel each other, as they do in a shape that is known when the model loads.
        (zeros, count), (other_zeros, others) = (_factors(code, s) for s in (source, sizes))
        inferred = select(zeros.eq(other_zeros), count // others, 0)
        sizes = [select(size < 0, inferred, size) for size in sizes]
        new_zeros, new_count = _factors(code, sizes)
        before, after = select(zeros > 0, 0, count), select(new_zeros > 0, 0, new_count)
        code.fail_if(
            before.ne(after), "cannot reshape {} elements into a shape of {}", before, after
        )
        for position, axis in enumerate(self.reported):
            code.operands[1][position] = sizes[axis]
        return code.kernel("reshape_sizes", 1, 1)


def _factors(code: KernelBuilder, sizes: list[Expr]) -> tuple[Expr, Expr]:
    """Count the zeros among sizes, and multiply the positive ones."""
    positive = [code.index(1), *(maximum(size, 1) for size in sizes)]
    estimate = functools.reduce(operator.mul, (size.to(F64) for size in positive))
    code.fail_if(estimate > _MAX_SIZE, OVERFLOW_MESSAGE, fault=Fault.LIMIT)
    zeros = sum(size.eq(0).to(I64) for size in sizes)
    return code.index(zeros), functools.reduce(operator.mul, positive)


@dataclass(frozen=True)
class ExpandSizes:
    """Broadcast `shape`, which has the result's rank, with `count` requested sizes.

    Operands: the requested shape, and the result's sizes on the `reported` axes.
    """

    shape: Shape
    count: int
    reported: tuple[int, ...]
    dtype: np.dtype

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I64])
        requested, result = code.operands
        for position, axis in enumerate(range(len(self.shape) - self.count, len(self.shape))):
            old, new = code.argument(self.shape[axis]), requested[position].to(I64)
            code.fail_if(new < 0, _NEGATIVE_SIZE, new)
            clashes = old.ne(new) & old.ne(1) & new.ne(1)
            code.fail_if(clashes, "an axis of size {} does not broadcast with {}", old, new)
            if axis in self.reported:
                result[self.reported.index(axis)] = select(old.eq(1), new, old)
        return code.kernel("expand_sizes", 1, 1)


@dataclass(frozen=True)
class RangeLength:
    """Count the elements of a Range. Operands: its start, limit and step, and the count."""

    dtype: np.dtype

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [*[self.dtype] * 3, I64])
        *given, result = code.operands
        start, limit, step = (operand[0] for operand in given)
        code.fail_if(step.eq(0), "its step is zero")
        if self.dtype in INTEGERS:
            # Unsigned differences are exact, even between the ends of the type's range.
            is_rising = step > 0
            low, high = select(is_rising, start, limit), select(is_rising, limit, start)
            span = high.to(U64) - low.to(U64)
            stride = select(is_rising, step.to(U64), -step.to(U64))
            count = select(low < high, (span - 1) // stride + 1, 0)
        else:
            ratio = (limit.to(F64) - start.to(F64)) / step.to(F64)
            code.fail_if((ratio - ratio).ne(0), "its length is not finite")
            whole = ratio.to(U64)
            count = intrinsic("uadd.sat", whole, (whole.to(F64) < ratio).to(U64))
        result[0] = minimum(count, _MAX_SIZE).to(I64)
        return code.kernel("range_length", 1, 1)
