"""The FFT of many signals, each in one lane of the vectors."""

from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.fft_passes import (
    Complex,
    fft_passes,
    load_complex,
    store_complex,
    vector_width,
)
from emery.backends.cpu.kernels.loops import StridedLoop, known_divisor, vector_block_loop
from emery.backends.cpu.kernels.shuffles import interleave_vectors, transpose_vectors
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import BOOL, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, minimum, select
from emery.codegen.masks import any_lane
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel


@dataclass(frozen=True)
class Signals:
    """The layout of signals of `count` elements, each of one real part or two adjacent `parts`."""

    row_strides: Shape
    count: Size
    stride: Size
    parts: int


@dataclass(frozen=True)
class FFT:
    """Transform each of `rows` signals, padded with zeros to `length`, and keep the first bins.

    The operands are the signals, the result, the `length` roots of unity, and any window. A result
    of one part is the real one. The time grows with the largest prime factor of the length.

        for vector of rows:                     # one unit
            scratch = transpose(signals[rows]) * window
            fft_passes(scratch)
            result[rows] = transpose(scratch)

    A real signal of even length is transformed as a complex one of half that length. The
    inverse is the conjugate of the forward transform of the conjugate.
    """

    dtype: np.dtype
    rows: Shape
    length: Size
    source: Signals
    result: Signals
    is_inverse: bool
    has_window: bool

    @property
    def _is_halved(self) -> bool:
        return self.source.parts == 1 and known_divisor(self.length) % 2 == 0

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype] * (3 + self.has_window))
        source, result, roots, *window = code.operands
        width, root_step = vector_width(target, self.dtype), 2 if self._is_halved else 1
        points = self.length // root_step
        # A transposed square may reach past the end of the signals.
        capacity = (dim.maximum(2 * points, self.result.count * self.result.parts) + width) * width
        first = code.scratch.to(self.dtype)
        second = first + code.argument(capacity)
        rows = StridedLoop(
            code, self.rows, [self.source.row_strides, self.result.row_strides], True
        )
        offsets = [code.stack_array(I64, width) for _ in range(2)]
        for unit in code.loop(code.end, code.begin):
            for lane in code.loop(width):  # Lanes past the last row repeat it.
                row = minimum(unit * width + lane, code.argument(rows.count - 1))
                for array, offset in zip(offsets, rows.offsets(row), strict=True):
                    array[lane] = offset
            _Tile(code, source, offsets[0], self.source).load(first)
            signals, spare = self._prepare(code, first, second, window)
            arguments = signals, spare, code.argument(points), roots, root_step
            address = code.call(fft_passes(target, self.dtype), *arguments, returns=I64)
            bins = code.pointer(first.address ^ second.address ^ address, self.dtype)
            self._finish(code, code.pointer(address, self.dtype), roots, bins)
            _Tile(code, result, offsets[1], self.result).store(bins)
        units, scratch_bytes = (
            dim.ceil_divide(rows.count, width),
            2 * capacity * self.dtype.itemsize,
        )
        return code.kernel("fft", units, 30 * points + 200, scratch_bytes)

    def _prepare(
        self, code: KernelBuilder, loaded: Pointer, spare: Pointer, windows: list[Pointer]
    ) -> tuple[Pointer, Pointer]:
        """Window and pad the signals. Return the buffer that has them as complex, and the other."""
        width, parts = vector_width(code.target, self.dtype), self.source.parts
        count, length = code.argument(self.source.count), code.argument(self.length)
        zero = code.constant(0, self.dtype, width)
        for window in windows:
            for position in code.loop(count * parts):
                vector = loaded + position * width
                vector.store(vector.load(width) * window[position // parts])
        for position in code.loop(length * parts, count * parts):
            (loaded + position * width).store(zero)
        if parts == 2 and self.is_inverse:
            for position in code.loop(count):
                store_complex(loaded, position, load_complex(loaded, position, width).conjugate())
        if parts == 2 or self._is_halved:
            return loaded, spare
        for position in code.loop(length):
            store_complex(spare, position, Complex((loaded + position * width).load(width), zero))
        return spare, loaded

    def _finish(self, code: KernelBuilder, spectra: Pointer, roots: Pointer, bins: Pointer) -> None:
        """Write the result's bins."""
        width, length = vector_width(code.target, self.dtype), code.argument(self.length)
        scale = 0.5 if self._is_halved else 1.0
        factor = scale / length.to(self.dtype) if self.is_inverse else scale
        zero = code.constant(0, self.dtype, width)
        for k in map(code.index, code.loop(code.argument(self.result.count))):
            if self._is_halved:
                # The even and the odd samples were the real and the imaginary parts.
                half = length // 2
                wrapped = select(k < half, k, k - half)
                term = load_complex(spectra, wrapped, width)
                opposite = select(wrapped.eq(0), 0, half - wrapped)
                mirror = load_complex(spectra, opposite, width).conjugate()
                value = term + mirror + (mirror - term).times_i() * load_complex(roots, k)
            else:
                value = load_complex(spectra, k, width)
            # Adding zero leaves no -0, which would turn a phase of π into -π.
            value = (value.conjugate() if self.is_inverse else value).scaled(
                factor, Complex(zero, zero)
            )
            if self.result.parts == 2:
                store_complex(bins, k, value)
            else:
                (bins + k * width).store(value.real)


class _Tile:
    """Moves signals between memory, where they start at `offsets`, and the lanes of a buffer.

    Contiguous signals are transposed in registers. Others are gathered and scattered, unless they
    are adjacent columns.
    """

    def __init__(
        self, code: KernelBuilder, memory: Pointer, offsets: Pointer, layout: Signals
    ) -> None:
        self.code, self.memory, self.offsets, self.layout = code, memory, offsets, layout
        self.width = vector_width(code.target, memory.dtype)
        self.count, self.stride = code.argument(layout.count), code.argument(layout.stride)
        self.every_lane = code.constant(1, BOOL, self.width)

    def load(self, buffer: Pointer) -> None:
        code, width, parts = self.code, self.width, self.layout.parts
        if self.layout.stride == parts:
            rows = self._rows()
            for (lanes,) in vector_block_loop(code, self.count * parts, width=width):
                square = transpose_vectors([lanes.load(row) for row in rows])
                for index, vector in enumerate(square):
                    (buffer + (lanes.start + index) * width).store(vector)
            return
        offsets, is_scattered = self.offsets.load(width), self._is_scattered()
        for position in code.loop(self.count):
            first, vectors = self.memory + position * self.stride, buffer + position * parts * width
            with code.if_(is_scattered):
                for part in range(parts):
                    (vectors + part * width).store((first + part).gather(offsets, self.every_lane))
            with code.if_(~is_scattered):
                run = (first + self.offsets[0]).load(parts * width)
                for part in range(parts):
                    (vectors + part * width).store(run.shuffle(range(part, run.lanes, parts)))

    def store(self, buffer: Pointer) -> None:
        code, width, parts = self.code, self.width, self.layout.parts
        if self.layout.stride == parts:
            rows = self._rows()
            for (lanes,) in vector_block_loop(code, self.count * parts, width=width):
                square = [(buffer + (lanes.start + i) * width).load(width) for i in range(width)]
                for row, vector in zip(rows, transpose_vectors(square), strict=True):
                    lanes.store(row, vector)
            return
        offsets, is_scattered = self.offsets.load(width), self._is_scattered()
        for position in code.loop(self.count):
            first = self.memory + position * self.stride
            vectors = [(buffer + (position * parts + i) * width).load(width) for i in range(parts)]
            with code.if_(is_scattered):
                for part, vector in enumerate(vectors):
                    (first + part).scatter(offsets, vector, self.every_lane)
            with code.if_(~is_scattered):
                for index, vector in enumerate(interleave_vectors(vectors)):
                    (first + self.offsets[0] + index * width).store(vector)

    def _rows(self) -> list[Pointer]:
        return [self.memory + self.offsets[lane] for lane in range(self.width)]

    def _is_scattered(self) -> Expr:
        adjacent = self.code.iota(self.width) * self.layout.parts + self.offsets[0]
        return any_lane(self.offsets.load(self.width).ne(adjacent))
