"""The loops that kernels are made of: over strided index spaces, and along vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL, I32
from emery.codegen.expr import Expr, Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.strides import coalesce

# Long rows are cut into units of this many elements, so that threads can share one row.
_CHUNK = 1024
# Independent accumulators, enough to hide the latency of a vector addition.
UNROLL = 4
MAX_F32_SUM_TERMS = 4096  # One of more terms drifts.


def axis_strides(axis: int, rank: int, step: Size = 1) -> Shape:
    """Strides whose offset is the position on one axis, times `step`."""
    return tuple(step if other == axis else 0 for other in range(rank))


class StridedLoop:
    """From positions in row-major order to an offset for each set of strides."""

    def __init__(self, code: KernelBuilder, shape: Shape, strides: Sequence[Shape]) -> None:
        self._code = code
        self._shape, self._strides = coalesce(shape, strides)
        self.count = dim.product(shape)

    def offsets(self, position: Index) -> list[Index]:
        return self._offsets(self._coordinates(position))

    def iterate(self, begin: Index = 0, end: Index | None = None) -> Iterator[list[Index]]:
        """Loop over a range of positions, dividing only once for each run along the last axis."""
        code = self._code
        end = code.size(self.count) if end is None else end
        if len(self._shape) == 1:
            for position in code.loop(end, begin):
                yield self._offsets([position])
            return
        next_run = code.variable(begin)
        with code.while_true() as runs:
            runs.break_if(next_run.value >= end)
            *outer, first = self._coordinates(next_run.value)
            last = minimum(first + (end - next_run.value), code.size(self._shape[-1]))
            next_run.value += last - first
            for position in code.loop(last, first):
                yield self._offsets([*outer, position])

    def _coordinates(self, position: Index) -> list[Index]:
        coordinates = []
        for size in reversed(self._shape[1:]):
            divisor = self._code.size(size if size != 0 else 1)
            outer = position // divisor
            coordinates.append(position - outer * divisor)
            position = outer
        return [position, *reversed(coordinates)]

    def _offsets(self, coordinates: Sequence[Index]) -> list[Index]:
        return [strided_offset(self._code, coordinates, strides) for strides in self._strides]


def strided_offset(code: KernelBuilder, coordinates: Sequence[Index], strides: Shape) -> Index:
    pairs = zip(coordinates, strides, strict=True)
    return sum(coordinate * code.size(stride) for coordinate, stride in pairs if stride != 0)


@dataclass(frozen=True)
class Lanes:
    """`width` neighboring positions of a row from `start`. At its end, `mask` says which exist."""

    code: KernelBuilder
    start: Index
    width: int
    mask: Expr | None = None

    def load(self, row: Pointer, stride: Size = 1) -> Expr:
        if stride == 0:
            return row.load().splat(self.width)
        step = self.code.size(stride)
        first = row + self.start * step
        if stride == 1 or self.width == 1:
            return first.load(self.width, self.mask)
        if isinstance(step, int):
            return first.gather(*self._offsets_and_mask(step))
        # A symbolic stride is mostly one that may broadcast, and then mostly 1.
        result = self.code.variable(self.code.constant(0, row.dtype, self.width))
        with self.code.if_(step.eq(1)):
            result.value = first.load(self.width, self.mask)
        with self.code.if_(step.ne(1)):
            result.value = first.gather(*self._offsets_and_mask(step))
        return result.value

    def store(self, row: Pointer, value: Expr, stride: Size = 1) -> None:
        step = self.code.size(stride)
        first, value = row + self.start * step, value.splat(self.width)
        if stride == 1 or self.width == 1:
            first.store(value, self.mask)
        else:
            offsets, mask = self._offsets_and_mask(step)
            first.scatter(offsets, value, mask)

    def fill_masked(self, value: Expr, fill: float) -> Expr:
        """`value`, with `fill` in the lanes past the end of the row."""
        return value if self.mask is None else select(self.mask, value, fill)

    def _offsets_and_mask(self, step: Index) -> tuple[Expr, Expr]:
        mask = self.code.constant(1, BOOL, self.width) if self.mask is None else self.mask
        return self.code.iota(self.width) * step, mask


def vector_block_loop(
    code: KernelBuilder, count: Index, start: Index = 0, unroll: int = 1, width: int | None = None
) -> Iterator[list[Lanes]]:
    """Cover `count` positions with blocks of `unroll` vectors, single vectors, and a masked one."""
    width = width or code.target.lanes
    done: Index = 0
    for block in dict.fromkeys((unroll, 1)):
        span = block * width
        whole = count // span * span
        for position in code.loop(whole, done, span):
            yield [Lanes(code, start + position + i * width, width) for i in range(block)]
        done = whole
    if width > 1:
        left = count - done
        for _ in code.loop(minimum(left, 1)):
            mask = code.iota(width, I32) < code.index(left).to(I32)
            yield [Lanes(code, start + done, width, mask)]


def vector_loop(code: KernelBuilder, count: Index, start: Index = 0) -> Iterator[Lanes]:
    return (lanes for (lanes,) in vector_block_loop(code, count, start))


class RowLoop:
    """An index space as units of work, each a row along the last axis or a chunk of one."""

    def __init__(
        self, code: KernelBuilder, shape: Shape, strides: Sequence[Shape], chunk: int = _CHUNK
    ) -> None:
        (*outer, self.length), strides = coalesce(shape, strides)
        self.inner_strides = [operand[-1] for operand in strides]
        self._code, self._chunk = code, chunk
        space = (*outer, dim.ceil_divide(self.length, chunk))
        row_strides = [(*operand[:-1], 0) for operand in strides]
        self._walk = StridedLoop(code, space, [*row_strides, axis_strides(len(outer), len(space), chunk)])
        self.units = self._walk.count
        self.unit_length = dim.minimum(self.length, chunk)

    def iterate(
        self, unroll: int = 1, width: int | None = None
    ) -> Iterator[tuple[list[Index], list[Lanes]]]:
        """Each block of vectors in this call's units, with the offsets of its row."""
        code, length = self._code, self._code.size(self.length)
        if isinstance(length, int) and length < 4:
            width = 1  # Masking would cost more than the lanes gain.
        for *offsets, start in self._walk.iterate(code.begin, code.end):
            for block in vector_block_loop(
                code, minimum(length - start, self._chunk), start, unroll, width
            ):
                yield offsets, block


class RowReducer:
    """Combines the vectors of one or more rows into a scalar."""

    def __init__(self, identity: Expr, combine: Callable[[Expr, Expr], Expr]) -> None:
        code = identity.code
        self._identity, self._combine = identity, combine
        self._parts = [code.variable(identity.splat(code.target.lanes)) for _ in range(UNROLL)]

    def add_row(
        self, code: KernelBuilder, length: Index, term: Callable[[Lanes], Expr], start: Index = 0
    ) -> "RowReducer":
        for block in vector_block_loop(code, length, start, UNROLL):
            for part, lanes in zip(self._parts, block, strict=False):
                value = term(lanes).to(self._identity.dtype)
                if lanes.mask is not None:
                    value = select(lanes.mask, value, self._identity)
                part.value = self._combine(part.value, value)
        return self

    def result(self) -> Expr:
        parts = [part.value for part in self._parts]
        while len(parts) > 1:
            parts = list(map(self._combine, parts[::2], parts[1::2]))
        return reduce_lanes(parts[0], self._combine)


def reduce_lanes(vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
