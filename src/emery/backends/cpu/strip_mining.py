"""Strip-mining: replace several steps by one that runs them all on one strip at a time."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.strips import InnerKernel, OperandAddress, StripMined
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.target import CACHE_LINE
from emery.plan.steps import NativeStep
from emery.plan.views import Buffer, View


class Span(NamedTuple):
    """The part of an axis that the current strip covers."""

    start: Size
    length: Size


class Strip:
    """A symbolic strip, from which the steps inside `in_strips` take their operands."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.temporaries: list[Buffer] = []
        self.hoisted_count = 0  # Leading steps that do not depend on the last axis.

    def temporary(self, dtype: np.dtype, shape: Shape) -> View:
        """Allocate memory that lasts for one strip, in the thread's scratch memory."""
        self.temporaries.append(Buffer(dtype, shape))
        return self.temporaries[-1].view

    def slice(self, view: View, axes: int | None = None) -> View:
        """Slice a view to this strip along its leading axes, or only the first `axes` of them."""
        for axis, (start, length) in enumerate(self.spans[:axes]):
            view = view.slice(axis, start, length)
        return view


def _span(symbol: str, size: Size, length: Size) -> Span:
    """The span of the strip whose index is `symbol`. The last strip of an axis may be shorter."""
    start = 0 if length == size else dim.symbol(symbol) * length
    return Span(start, length if length in (1, size) else dim.minimum(length, size - start))


def _strip_count(size: Size, length: Size) -> Size:
    return 1 if length == size else dim.ceil_divide(size, length)


def _scratch_offsets(symbols: tuple[str, ...], *temporaries: tuple[np.dtype, Shape]) -> Shape:
    """The offset of each temporary in the scratch memory, and then their total size."""
    first_strip = dict.fromkeys(symbols, 0)  # No strip is larger.
    largest = (dim.substitute(Buffer(*type_).nbytes, first_strip) for type_ in temporaries)
    rounded = (dim.ceil_divide(size, CACHE_LINE) * CACHE_LINE for size in largest)
    return tuple(itertools.accumulate(rounded, initial=0))


@contextmanager
def in_strips(
    builder: PlanBuilder, shape: Shape, lengths: Shape, flops: Size, suffix: str
) -> Iterator[Strip]:
    """Fuse the steps added in this block into one, which runs them for each strip.

    `shape` is split into strips, with `lengths` along its axes. Only native steps can be fused.
    """
    symbols = tuple(f"_strip{axis}" for axis in range(len(shape)))
    spans = [builder.memoize(_span, *axis) for axis in zip(symbols, shape, lengths, strict=True)]
    strip = Strip(spans)
    first, threads, builder.threads = len(builder.steps), builder.threads, 1
    yield strip
    builder.threads = threads
    inner: list[NativeStep] = []
    for step in builder.steps[first:]:
        assert isinstance(step, NativeStep), f"the NumPy step {step.name} cannot run in strips"
        inner.append(step)
    del builder.steps[first:]
    *starts, total = builder.memoize(
        _scratch_offsets, symbols, *((b.dtype, b.shape) for b in strip.temporaries)
    )
    scratch_offsets = dict(zip(strip.temporaries, starts, strict=True))
    shared = [*dict.fromkeys(b for step in inner for b in step.buffers if b not in scratch_offsets)]

    def address_of(view: View) -> OperandAddress:
        offset = view.offset * view.dtype.itemsize
        if view.buffer in scratch_offsets:
            return OperandAddress(None, scratch_offsets[view.buffer] + offset)
        return OperandAddress(shared.index(view.buffer), offset)

    kernels = tuple(
        InnerKernel(step.kernel, tuple(map(address_of, step.operands))) for step in inner
    )
    counts = tuple(
        builder.memoize(_strip_count, *axis) for axis in zip(shape, lengths, strict=True)
    )
    spec = StripMined(symbols, counts, len(shared), total, kernels, strip.hoisted_count)
    builder.add_kernel(spec, [buffer.view for buffer in shared], suffix, flops)
