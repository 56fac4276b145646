"""NHWC depthwise convolution and max pooling, for a run of pixels in an output row at once.

Each vector that is loaded serves every window that contains it. Pixels are found through an
indirection buffer, in which the padding points to a row of values that have no effect.

    for image, output row, run of pixels:               # one unit
        fill the indirection buffer, [tap row][input column]
        for vector of channels:
            for tap row:                                # the taps of all axes but the last
                for input column:                       # unrolled
                    x = load(indirection[tap row, column])
                    for pixel, tap that read it:        # unrolled
                        accumulators[pixel] += x * weights[tap row, tap]    # or the maximum
            output[run, channels] = epilogue(accumulators)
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
from emery.backends.cpu.splitting import even_split
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, I64, lowest
from emery.base.target import Target
from emery.base.window import Window
from emery.codegen.expr import Expr, Index, fma, select
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class DepthwiseRow:
    """Reduce each channel's window. Operands: source, padding, any weights, the epilogue's.

    The padding is one row of channels. With `is_weighted`, there are weights as [tap][channel].
    `source_strides` are those of the batch and spatial axes.
    """

    is_weighted: bool
    batch: Size
    channels: int
    window: Window
    source_strides: Shape
    epilogue: Formula
    # The source's dtype. Weighted sums of int8 are exact in f32. The epilogue takes them as i32.
    dtype: np.dtype = F32

    def generate(self, target: Target) -> Kernel:
        return _DepthwiseRowGenerator(self, target).generate()


class _DepthwiseRowGenerator:
    """Emits the code of a `DepthwiseRow`. `run` is the number of pixels in a unit."""

    def __init__(self, spec: DepthwiseRow, target: Target) -> None:
        self.spec, self.window = spec, spec.window
        self.code = KernelBuilder(
            target, [spec.dtype] * 2 + [F32] * spec.is_weighted + spec.epilogue.dtypes
        )
        self.source, self.padding, *rest = self.code.operands
        # Max pooling has no weights. Any pointer can stand in, since it is never read through.
        self.weights = rest.pop(0) if spec.is_weighted else rest[0]
        self.epilogue = spec.epilogue.bind(rest)
        width, max_run = self.window.output_shape[-1], tuning.DEPTHWISE_RUN_PIXELS
        self.run = even_split(width, max_run)[1] if isinstance(width, int) else max_run
        # For each column that the run reads: the pixels that use it, and with which tap.
        self.uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for pixel in range(self.run):
            for tap in range(self.window.kernel_shape[-1]):
                column = pixel * self.window.strides[-1] + tap * self.window.dilations[-1]
                self.uses[column].append((pixel, tap))
        self.columns = sorted(self.uses)
        self.indirection_stride = dim.round_up(len(self.columns), tuning.DEPTHWISE_ADDRESS_LANES)
        self.tap_rows = math.prod(self.window.kernel_shape[:-1])
        self.indirection = self.code.scratch.to(I64)

    def generate(self) -> Kernel:
        spec, code, window = self.spec, self.code, self.window
        *outer, width = window.output_shape
        space = (spec.batch, *outer, dim.ceil_divide(width, self.run))
        rank = len(space)
        outputs = [(*strides[:-1], strides[-1] * self.run) for strides in spec.epilogue.row_strides]
        runs = StridedLoop(
            code, space, [*(axis_strides(axis, rank) for axis in range(rank)), *outputs]
        )
        for unit in runs.iterate(code.begin, code.end):
            image, *position, run_index = unit[:rank]
            offsets = unit[rank:]
            self._fill_indirection(image, position, run_index * self.run)
            for lanes in vector_loop(code, spec.channels):
                self._prefetch(lanes)
                self._store(lanes, self._accumulate(lanes), offsets, run_index * self.run)
        vector_cycles = self.run * (window.tap_count // 2 + spec.epilogue.cycles)
        cycles = (spec.channels // code.target.lanes + 1) * vector_cycles
        return code.kernel(
            "depthwise_row",
            runs.count,
            cycles,
            self.tap_rows * self.indirection_stride * I64.itemsize,
        )

    def _fill_indirection(self, image: Index, position: list[Index], first_pixel: Index) -> None:
        code, window, lanes = self.code, self.window, tuning.DEPTHWISE_ADDRESS_LANES
        first_column = first_pixel * window.strides[-1] - code.size(window.pads_before[-1])
        pixel_bytes = code.size(self.spec.source_strides[-1] * self.spec.dtype.itemsize)
        padded = [*self.columns, *[0] * lanes]
        groups = []  # Each vector of columns: its first entry, byte offsets, and in-bounds mask.
        for first in range(0, self.indirection_stride, lanes):
            columns = code.vector(padded[first : first + lanes], I64)
            column_offsets = columns * pixel_bytes
            inside = (columns + first_column).in_range(code.size(window.input_shape[-1]))
            groups.append((first, column_offsets, inside))
        start = self.source + (
            image * code.size(self.spec.source_strides[0])
            + first_column * code.size(self.spec.source_strides[-1])
        )
        for tap_row, offset, exists in self._tap_row_loop(position):
            for first, column_offsets, inside in groups:
                is_input = inside if exists is None else inside & exists
                addresses = select(
                    is_input, column_offsets + (start + offset).address, self.padding.address
                )
                (self.indirection + (tap_row * self.indirection_stride + first)).store(addresses)

    def _tap_row_loop(self, position: list[Index]) -> Iterator[tuple[Index, Index, Expr | None]]:
        """Loop over tap rows, giving each one's index, offset, and whether it is in bounds."""
        code, window, axis = self.code, self.window, len(position) - 1
        if not position:
            yield 0, 0, None
            return
        corner = position[axis] * window.strides[axis] - code.size(window.pads_before[axis])
        for tap_row, offset, exists in self._tap_row_loop(position[:-1]):
            for tap in code.loop(window.kernel_shape[axis]):
                coordinate = code.index(corner + tap * window.dilations[axis])
                fits = coordinate.in_range(code.size(window.input_shape[axis]))
                tap_offset = offset + coordinate * code.size(self.spec.source_strides[1 + axis])
                yield (
                    tap_row * window.kernel_shape[axis] + tap,
                    tap_offset,
                    fits if exists is None else exists & fits,
                )

    def _accumulate(self, lanes: Lanes) -> list[Expr]:
        """Reduce the windows of all the run's pixels, for one vector of channels."""
        spec, code, taps = self.spec, self.code, self.window.kernel_shape[-1]
        dtype = F32 if spec.is_weighted else spec.dtype
        start = code.constant(0 if spec.is_weighted else lowest(dtype), dtype, lanes.width)
        totals = [code.variable(start) for _ in range(self.run)]
        for row in code.loop(self.tap_rows):
            weights = self.weights + row * (taps * spec.channels)
            loaded_weights: dict[int, Expr] = {}
            for entry, column in enumerate(self.columns):
                address = (self.indirection + row * self.indirection_stride)[entry]
                x = lanes.load(code.pointer(address, spec.dtype))
                x = x.to(I32).to(F32) if x.dtype != dtype else x
                for pixel, tap in self.uses[column]:
                    if not spec.is_weighted:
                        totals[pixel].value = nan_propagating_max(totals[pixel].value, x)
                        continue
                    if tap not in loaded_weights:
                        loaded_weights[tap] = lanes.load(weights + tap * spec.channels)
                    totals[pixel].value = fma(x, loaded_weights[tap], totals[pixel].value)
        if dtype == spec.dtype or spec.epilogue.casts_result_to(F32):
            return [total.value for total in totals]
        return [total.value.to_exact_int(I32) for total in totals]

    def _prefetch(self, lanes: Lanes) -> None:
        """Prefetch the pixels that the run after the next will be the first to read."""
        code, advance = self.code, self.run * self.window.strides[-1]
        new_rows = min(self.tap_rows, math.prod(self.window.strides[:-1]))
        if new_rows * advance > tuning.MAX_DEPTHWISE_PREFETCHES:
            return
        for row in range(self.tap_rows - new_rows, self.tap_rows):
            last = code.pointer(
                self.indirection[row * self.indirection_stride + len(self.columns) - 1],
                self.spec.dtype,
            )
            for pixel in range(advance + 1, 2 * advance + 1):
                (last + lanes.start + code.size(self.spec.source_strides[-1] * pixel)).prefetch()

    def _store(self, lanes: Lanes, totals: list[Expr], offsets: list[Index], first: Index) -> None:
        code, epilogue = self.code, self.epilogue
        remaining = code.index(code.size(self.window.output_shape[-1]) - first)
        strides = [code.size(operand[-1]) for operand in self.spec.epilogue.row_strides]
        for pixel, total in enumerate(totals):
            with code.if_(remaining > pixel):
                pixel_offsets = [o + s * pixel for o, s in zip(offsets, strides, strict=True)]
                epilogue.store(lanes, pixel_offsets, total)
                epilogue.prefetch(lanes, pixel_offsets, 2 * self.run)
