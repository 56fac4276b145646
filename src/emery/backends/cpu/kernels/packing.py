"""Pack a GEMM's B at run time into panels, [panel][K][NR]."""

import math
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import Lanes, StridedLoop, axis_strides, vector_block_loop
from emery.backends.cpu.kernels.shuffles import transpose_vectors
from emery.backends.cpu.microkernels.protocols import RegisterTile, k_per_word
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I8, I32, U8, dtype_named
from emery.base.target import Target
from emery.codegen.dot_products import to_bf16_ftz, u8_offset
from emery.codegen.expr import Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel
from emery.plan.strides import contiguous_strides


def pack_panel(
    code: KernelBuilder,
    source: Pointer,
    strides: Shape,
    k: Size,
    columns: Index,
    panel: Pointer,
    nr: int,
) -> None:
    """Emit the copy of `columns` columns of B into one panel. `strides` are along K and N."""
    k_stride, n_stride = strides
    lanes = math.gcd(code.target.lanes, nr)
    if k_stride == 1 and n_stride != 1:
        for first in code.loop(nr, step=lanes):
            # Columns past the end repeat the last one; their results are never stored.
            indices = (minimum(first + lane, columns - 1) for lane in range(lanes))
            rows = [source + index * code.size(n_stride) for index in indices]
            _pack_transposed(code, rows, code.size(k), panel + first, nr)
        return
    for k_index in code.loop(code.size(k)):
        for first in range(0, nr, lanes):
            is_whole = isinstance(columns, int) and first + lanes <= columns
            remaining = code.index(columns - first).to(I32)
            part = Lanes(
                code, first, lanes, None if is_whole else code.iota(lanes, I32) < remaining
            )
            values = part.load(source + k_index * code.size(k_stride), n_stride)
            (panel + (k_index * nr + first)).store(values)


def _pack_transposed(
    code: KernelBuilder, columns: list[Pointer], k: Index, panel: Pointer, nr: int
) -> None:
    """Pack columns that are contiguous along K, by transposing squares in registers."""
    for (lanes,) in vector_block_loop(code, k, width=len(columns)):
        square = transpose_vectors([lanes.load(column) for column in columns])
        for k_index, row in enumerate(square):
            if lanes.mask is None:
                (panel + (lanes.start + k_index) * nr).store(row)
            else:
                with code.if_(code.index(lanes.start + k_index) < k):
                    (panel + (lanes.start + k_index) * nr).store(row)


@dataclass(frozen=True)
class PackPanels:
    """Pack a K x N matrix. Operands: the matrix and its panels. A unit is one panel."""

    k: Size
    n: Size
    strides: Shape
    nr: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32])
        source, panels = code.operands
        for panel_index in code.loop(code.end, code.begin):
            first = panel_index * self.nr
            pack_panel(
                code,
                source=source + first * code.size(self.strides[1]),
                strides=self.strides,
                k=self.k,
                columns=panel_columns(code, self.n, first, self.nr),
                panel=panels + first * code.size(self.k),
                nr=self.nr,
            )
        units = dim.ceil_divide(self.n, self.nr)
        return code.kernel("pack_panels", units, self.k * self.nr // 2)


def panel_columns(code: KernelBuilder, n: Size, first: Index, nr: int) -> Index:
    """How many of the `n` columns are in the panel that starts at column `first`."""
    if isinstance(n, int) and n % nr == 0:
        return nr
    return minimum(code.size(n) - first, nr)


@dataclass(frozen=True)
class PackBf16Pairs:
    """Convert f32 panels to bf16, with each pair along K in one word.

    Operands: the f32 panels and the converted ones. A unit is one panel.
    """

    panels: Size
    k: Size
    nr: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, I32])
        lanes = math.gcd(target.lanes, self.nr)
        panels, pairs = code.operands
        k, pair_count = code.size(self.k), code.size((self.k + 1) // 2)
        interleaving = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
        for panel_index in code.loop(code.end, code.begin):
            source = panels + panel_index * k * self.nr
            for pair in code.loop(pair_count):
                has_partner = code.index(2 * pair + 1) < k
                rows = 2 * pair, minimum(2 * pair + 1, k - 1)
                for first in range(0, self.nr, lanes):
                    even, odd = ((source + (row * self.nr + first)).load(lanes) for row in rows)
                    low, high = (
                        to_bf16_ftz(x, dtype_named("bf16"))
                        for x in (even, select(has_partner, odd, 0))
                    )
                    destination = pairs + ((panel_index * pair_count + pair) * self.nr + first)
                    destination.store(low.shuffle(interleaving, high).bitcast_lanes(I32))
        return code.kernel("pack_bf16_pairs", self.panels, self.k * self.nr // 8)


@dataclass(frozen=True)
class PackInt8Panels:
    """Pack i8 matrices with contiguous rows. A unit is one panel of one matrix.

    Operands: the matrices, A's zero point, the panels, and what that zero point adds to each
    column of the product, padded to whole panels. `strides` are along `batch` and K.
    """

    batch: Shape
    k: Size
    n: Size
    strides: Shape
    tile: RegisterTile

    def generate(self, target: Target) -> Kernel:
        weights, nr, width = self.tile.format, self.tile.nr, self.tile.lanes
        code = KernelBuilder(target, [I8, U8, weights.panel_dtype, I32])
        matrices, zero_point, panels, corrections = code.operands
        k, per_word, rows = code.size(self.k), k_per_word(weights), weights.panel_rows(self.k)
        shape = (*self.batch, dim.ceil_divide(self.n, nr))
        strides = [(*self.strides[:-1], 0), axis_strides(len(self.batch), len(shape), nr)]
        units = StridedLoop(code, shape, [*strides, contiguous_strides(shape, nr)])
        shifted = zero_point[0].to(I32) - u8_offset(target)
        for matrix, first, position in units.iterate(code.begin, code.end):
            columns = panel_columns(code, self.n, first, nr)
            for (lanes,) in vector_block_loop(code, columns, width=width):
                source, sums = (
                    matrices + (matrix + first),
                    code.variable(code.constant(0, I32, width)),
                )
                for row in code.loop(code.size(rows)):
                    word = code.constant(0, I32, width)
                    for byte in range(per_word):
                        index = code.index(row * per_word + byte)
                        start = source + minimum(index, k - 1) * code.size(self.strides[-1])
                        x = select(index < k, lanes.load(start).to(I32), 0)
                        sums.value += x
                        word |= (x & 255) << 8 * byte
                    panel = panels + (position * code.size(rows) + row * nr)
                    (panel + lanes.start).store(word.to(weights.panel_dtype))
                (corrections + (position + lanes.start)).store(sums.value * shifted)
        return code.kernel("pack_int8_panels", units.count, 2 * self.k * self.tile.vectors)
