"""The right matrix of a product as panels: [panel][depth][tile width], padded with zeros."""

import math
from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.loops import Lanes, vector_block_loop
from emery.backends.cpu.kernels.shuffles import transpose_vectors
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I32, dtype_named
from emery.codegen.dot_products import to_bf16_flushing
from emery.codegen.expr import Index, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.plan.kernel import Kernel


def pack_panel(
    code: KernelBuilder,
    source: Pointer,
    strides: Shape,
    depth: Size,
    columns: Index,
    panel: Pointer,
    width: int,
) -> None:
    """Generate the copy of one panel of a matrix that is known only at run time."""
    depth_stride, column_stride = strides
    lanes = math.gcd(code.target.lanes, width)
    if depth_stride == 1 and column_stride != 1:
        for first in code.loop(width, step=lanes):
            # Columns past the end repeat the last one; their sums are never stored.
            picks = (minimum(first + lane, columns - 1) for lane in range(lanes))
            rows = [source + pick * code.size(column_stride) for pick in picks]
            _pack_transposed(code, rows, code.size(depth), panel + first, width)
        return
    for k in code.loop(code.size(depth)):
        for first in range(0, width, lanes):
            is_whole = isinstance(columns, int) and first + lanes <= columns
            left = code.index(columns - first).to(I32)
            part = Lanes(code, first, lanes, None if is_whole else code.iota(lanes, I32) < left)
            values = part.load(source + k * code.size(depth_stride), column_stride)
            (panel + (k * width + first)).store(values)


def _pack_transposed(
    code: KernelBuilder, columns: list[Pointer], depth: Index, panel: Pointer, width: int
) -> None:
    for (lanes,) in vector_block_loop(code, depth, width=len(columns)):
        square = transpose_vectors([lanes.load(column) for column in columns])
        for k, row in enumerate(square):
            if lanes.mask is None:
                (panel + (lanes.start + k) * width).store(row)
            else:
                with code.if_(code.index(lanes.start + k) < depth):
                    (panel + (lanes.start + k) * width).store(row)


@dataclass(frozen=True)
class PackPanels:
    """Operands: a matrix with these strides, and its panels. A unit is a panel."""

    k: Size
    n: Size
    strides: Shape
    nr: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F32, F32])
        source, panels = code.operands
        for number in code.loop(code.end, code.begin):
            first = number * self.nr
            pack_panel(
                code,
                source=source + first * code.size(self.strides[1]),
                strides=self.strides,
                depth=self.k,
                columns=panel_columns(code, self.n, first, self.nr),
                panel=panels + first * code.size(self.k),
                width=self.nr,
            )
        units = dim.ceil_divide(self.n, self.nr)
        return code.kernel("packing", units, self.k * self.nr // 2)


def panel_columns(code: KernelBuilder, columns: Size, first: Index, width: int) -> Index:
    """How many of `columns` lie in the panel that starts at `first`."""
    if isinstance(columns, int) and columns % width == 0:
        return width
    return minimum(code.size(columns) - first, width)


@dataclass(frozen=True)
class PackBf16Pairs:
    """Operands: panels of f32, and the same in words of two bf16. A unit is a panel."""

    panels: Size
    k: Size
    nr: int

    def generate(self, target: Target) -> Kernel:
        code, lanes = KernelBuilder(target, [F32, I32]), math.gcd(target.lanes, self.nr)
        depth, steps = code.size(self.k), code.size((self.k + 1) // 2)
        in_turn = [lane // 2 + lanes * (lane % 2) for lane in range(2 * lanes)]
        for number in code.loop(code.end, code.begin):
            source = code.operands[0] + number * depth * self.nr
            for step in code.loop(steps):
                has_partner = code.index(2 * step + 1) < depth
                rows = 2 * step, minimum(2 * step + 1, depth - 1)
                for first in range(0, self.nr, lanes):
                    even, odd = ((source + (row * self.nr + first)).load(lanes) for row in rows)
                    low, high = (
                        to_bf16_flushing(x, dtype_named("bf16"))
                        for x in (even, select(has_partner, odd, 0))
                    )
                    place = code.operands[1] + ((number * steps + step) * self.nr + first)
                    place.store(low.shuffle(in_turn, high).bitcast_lanes(I32))
        return code.kernel("pairing", self.panels, self.k * self.nr // 8)
