"""Depthwise convolution and max pooling, for a run of neighboring pixels at once.

Each vector that is loaded serves every window that holds it. Pixels are found through a table of
addresses, in which those of the padding lead to a row that has no effect.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max
from emery.backends.cpu.kernels.formula import Formula
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_loop
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, I64, lowest
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, fma, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.plan.kernel import Kernel

MOST_ROW_TAPS = 31  # They are unrolled.
_RUN = 8
_MOST_PREFETCHES = 32
_TABLE_LANES = 4


@dataclass(frozen=True)
class DepthwiseRow:
    """Operands: the source, a row of padding, weights as [taps][channels] if `weighted`, and the
    epilogue's. `source` holds the strides of the batch and spatial axes."""

    is_weighted: bool
    batch: Size
    channels: int
    window: Window
    source_strides: Shape
    epilogue: Formula
    dtype: np.dtype = (
        F32  # Of the source. Weighted sums of bytes are exact in f32, and given as i32.
    )

    def generate(self, target: Target) -> Kernel:
        return _DepthwiseRowGenerator(self, target).generate()


class _DepthwiseRowGenerator:
    def __init__(self, spec: DepthwiseRow, target: Target) -> None:
        self.spec, self.window = spec, spec.window
        self.code = KernelBuilder(
            target, [spec.dtype] * 2 + [F32] * spec.is_weighted + spec.epilogue.dtypes
        )
        width = self.window.output_shape[-1]
        self.run = -(-width // -(-width // _RUN)) if isinstance(width, int) else _RUN
        # For each column that the run reads: the pixels that use it, and with which tap.
        self.uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for pixel in range(self.run):
            for tap in range(self.window.kernel_shape[-1]):
                column = pixel * self.window.strides[-1] + tap * self.window.dilations[-1]
                self.uses[column].append((pixel, tap))
        self.columns = sorted(self.uses)
        self.table_row = -(-len(self.columns) // _TABLE_LANES) * _TABLE_LANES
        self.tap_rows = math.prod(self.window.kernel_shape[:-1])
        self.table = self.code.scratch.to(I64)

    def generate(self) -> Kernel:
        spec, code, window = self.spec, self.code, self.window
        *outer, width = window.output_shape
        space, rank = (spec.batch, *outer, dim.ceil_divide(width, self.run)), 1 + window.rank
        outputs = [(*strides[:-1], strides[-1] * self.run) for strides in spec.epilogue.row_strides]
        runs = StridedLoop(code, space, [*(axis_strides(axis, rank) for axis in range(rank)), *outputs])
        for found in runs.iterate(code.begin, code.end):
            (image, *position, run), offsets = found[:rank], found[rank:]
            self._fill_table(image, position, run * self.run)
            for lanes in vector_loop(code, spec.channels):
                self._prefetch(lanes)
                self._store(lanes, self._totals(lanes), offsets, run * self.run)
        each_vector = self.run * (window.tap_count // 2 + spec.epilogue.cycles)
        cycles = (spec.channels // code.target.lanes + 1) * each_vector
        return code.kernel(
            "sliding", runs.count, cycles, self.tap_rows * self.table_row * I64.itemsize
        )

    def _fill_table(self, image: Index, position: list[Index], first_pixel: Index) -> None:
        code, window, (source, padding, *_) = self.code, self.window, self.code.operands
        left = first_pixel * window.strides[-1] - code.size(window.pads_before[-1])
        pitch = code.size(self.spec.source_strides[-1] * self.spec.dtype.itemsize)
        padded = [*self.columns, *[0] * _TABLE_LANES]
        groups = []
        for first in range(0, self.table_row, _TABLE_LANES):
            steps = code.vector(padded[first : first + _TABLE_LANES], I64)
            groups.append(
                (first, steps * pitch, (steps + left).in_range(code.size(window.input_shape[-1])))
            )
        start = source + (
            image * code.size(self.spec.source_strides[0]) + left * code.size(self.spec.source_strides[-1])
        )
        for number, offset, exists in self._tap_rows(position):
            for first, steps, inside in groups:
                chosen = inside if exists is None else inside & exists
                addresses = select(chosen, steps + (start + offset).address, padding.address)
                (self.table + (number * self.table_row + first)).store(addresses)

    def _tap_rows(self, position: list[Index]) -> Iterator[tuple[Index, Index, Expr | None]]:
        """Loop over the taps of all axes but the last: each one's number, offset and presence."""
        code, window, axis = self.code, self.window, len(position) - 1
        if not position:
            yield 0, 0, None
            return
        origin = position[axis] * window.strides[axis] - code.size(window.pads_before[axis])
        for number, offset, exists in self._tap_rows(position[:-1]):
            for tap in code.loop(window.kernel_shape[axis]):
                at = code.index(origin + tap * window.dilations[axis])
                fits = at.in_range(code.size(window.input_shape[axis]))
                further = offset + at * code.size(self.spec.source_strides[1 + axis])
                yield (
                    number * window.kernel_shape[axis] + tap,
                    further,
                    fits if exists is None else exists & fits,
                )

    def _totals(self, lanes: Lanes) -> list[Expr]:
        spec, code, taps = self.spec, self.code, self.window.kernel_shape[-1]
        dtype = F32 if spec.is_weighted else spec.dtype
        start = code.constant(0 if spec.is_weighted else lowest(dtype), dtype, lanes.width)
        totals = [code.variable(start) for _ in range(self.run)]
        for row in code.loop(self.tap_rows):
            weights: Pointer = code.operands[2] + row * (taps * spec.channels)
            factors: dict[int, Expr] = {}
            for at, column in enumerate(self.columns):
                x = lanes.load(code.pointer((self.table + row * self.table_row)[at], spec.dtype))
                x = x.to(I32).to(F32) if x.dtype != dtype else x
                for pixel, tap in self.uses[column]:
                    if not spec.is_weighted:
                        totals[pixel].value = nan_propagating_max(totals[pixel].value, x)
                        continue
                    if tap not in factors:
                        factors[tap] = lanes.load(weights + tap * spec.channels)
                    totals[pixel].value = fma(x, factors[tap], totals[pixel].value)
        return [
            total.value if dtype == spec.dtype else total.value.to_exact_int(I32)
            for total in totals
        ]

    def _prefetch(self, lanes: Lanes) -> None:
        """The pixels that the run after the next is the first to read."""
        code, advance = self.code, self.run * self.window.strides[-1]
        new_rows = min(self.tap_rows, math.prod(self.window.strides[:-1]))
        if new_rows * advance > _MOST_PREFETCHES:
            return
        for row in range(self.tap_rows - new_rows, self.tap_rows):
            last = code.pointer(
                self.table[row * self.table_row + len(self.columns) - 1], self.spec.dtype
            )
            for pixel in range(advance + 1, 2 * advance + 1):
                (last + lanes.start + code.size(self.spec.source_strides[-1] * pixel)).prefetch()

    def _store(self, lanes: Lanes, totals: list[Expr], offsets: list[Index], first: Index) -> None:
        code, epilogue = self.code, self.spec.epilogue
        left = code.index(code.size(self.window.output_shape[-1]) - first)
        steps = [code.size(strides[-1]) for strides in epilogue.row_strides]
        for pixel, total in enumerate(totals):
            with code.if_(left > pixel):
                places = [o + s * pixel for o, s in zip(offsets, steps, strict=True)]
                epilogue.store(lanes, places, total)
                epilogue.prefetch(lanes, places, 2 * self.run)
