"""Turn steps into one that runs them strip by strip."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.strips import OperandAddress, InnerKernel, StripMined
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.codegen.target import CACHE_LINE
from emery.plan.steps import NativeStep
from emery.plan.views import Buffer, View


class Span(NamedTuple):
    """The part of an axis that the current strip covers."""

    start: Size
    length: Size


class Strip:
    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.temporaries: list[Buffer] = []
        self.hoisted_count = 0  # How many of the first steps serve all strips along the last axis.

    def temporary(self, dtype: np.dtype, shape: Shape) -> View:
        self.temporaries.append(Buffer(dtype, shape))
        return self.temporaries[-1].view

    def slice(self, view: View, axes: int | None = None) -> View:
        """This strip's part of a view whose first axes, or `axes` of them, are those cut."""
        for axis, (start, length) in enumerate(self.spans[:axes]):
            view = view.slice(axis, start, length)
        return view


def even_length(size: Size, most: Size) -> Size:
    """The length of the fewest nearly equal parts of at most `most`."""
    return dim.maximum(dim.ceil_divide(size, dim.maximum(dim.ceil_divide(size, most), 1)), 1)


def _span(symbol: str, size: Size, length: Size) -> Span:
    start = 0 if length == size else dim.symbol(symbol) * length
    return Span(start, length if length in (1, size) else dim.minimum(length, size - start))


def _strip_count(size: Size, length: Size) -> Size:
    return 1 if length == size else dim.ceil_divide(size, length)


def _scratch_offsets(symbols: tuple[str, ...], *temporaries: tuple[np.dtype, Shape]) -> Shape:
    """Where each starts in the scratch memory, and where the last ends."""
    first = dict.fromkeys(symbols, 0)
    largest = (dim.substitute(Buffer(*type_).nbytes, first) for type_ in temporaries)
    rounded = (dim.ceil_divide(size, CACHE_LINE) * CACHE_LINE for size in largest)
    return tuple(itertools.accumulate(rounded, initial=0))


@contextmanager
def in_strips(
    builder: PlanBuilder, shape: Shape, lengths: Shape, flops: Size, part: str
) -> Iterator[Strip]:
    """The steps added in this block run once for each block of `lengths` in `shape`."""
    symbols = tuple(f"_strip{axis}" for axis in range(len(shape)))
    spans = [builder.memoize(_span, *axis) for axis in zip(symbols, shape, lengths, strict=True)]
    strip, first = Strip(spans), len(builder.steps)
    yield strip
    inner = [step for step in builder.steps[first:] if isinstance(step, NativeStep)]
    del builder.steps[first:]
    *starts, total = builder.memoize(
        _scratch_offsets, symbols, *((b.dtype, b.shape) for b in strip.temporaries)
    )
    own = dict(zip(strip.temporaries, starts, strict=True))
    shared = [*dict.fromkeys(b for step in inner for b in step.buffers if b not in own)]

    def place(view: View) -> OperandAddress:
        offset = view.offset * view.dtype.itemsize
        if view.buffer in own:
            return OperandAddress(None, own[view.buffer] + offset)
        return OperandAddress(shared.index(view.buffer), offset)

    stages = tuple(InnerKernel(step.kernel, tuple(map(place, step.operands))) for step in inner)
    counts = tuple(builder.memoize(_strip_count, *axis) for axis in zip(shape, lengths, strict=True))
    spec = StripMined(symbols, counts, len(shared), total, stages, strip.hoisted_count)
    builder.add_kernel(spec, [buffer.view for buffer in shared], part, flops)
