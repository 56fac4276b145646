"""Lower LpPool, the indices of MaxPool, MaxUnpool and Col2Im."""

import itertools
import math
import operator
from dataclasses import replace

from emery.backends.cpu.computed_sizes import bind_shape, read_sizes
from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.elementwise_ops import ARITHMETIC
from emery.backends.cpu.kernels.pooling import LpPool, MaxPoolIndices
from emery.backends.cpu.kernels.unpooling import Col2Im, Unpool
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dtypes import BOOL
from emery.ir.graph import Node
from emery.ops.checks import known_integers
from emery.ops.depth_space import col2im_window
from emery.ops.windows import sliding_window
from emery.plan.views import Buffer


def _is_arithmetic(node: Node) -> bool:
    return node.operands[0].dtype in ARITHMETIC


@lowers("LpPoolNHWC", when=lambda n: is_f32(n) and 0 < n.attributes["p"] < math.inf, epilogue=True)
@lowers("MaxPoolIndicesNHWC", when=_is_arithmetic, epilogue=True)
def _pool(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source = builder.contiguous_rows(builder.view(node.operands[0]))
    batch, *spatial, channels = source.shape
    window = sliding_window((*spatial,), **node.attributes)
    formula, operands = epilogue.build()
    common = batch, channels, window, source.access, formula
    spec = (
        LpPool(*common, node.attributes["p"])
        if node.op.name == "LpPoolNHWC"
        else MaxPoolIndices(*common, bool(node.attributes["storage_order"]))
    )
    builder.add_kernel(spec, [source, *operands])


@lowers("MaxUnpool", when=_is_arithmetic, binds_symbols=True)
def _max_unpool(builder: PlanBuilder, node: Node) -> None:
    if node.new_symbols:
        bind_shape(builder, node, read_sizes(builder, node.operands[2]))
    values, indices = (builder.contiguous(builder.view(value)) for value in node.operands[:2])
    output = builder.allocate(node.output)
    # An `output_shape` may change the batch or the channels. All is then one plane.
    outer = 2 if output.shape[:2] == values.shape[:2] else 0
    planes = dim.product(values.shape[:outer])
    count, size = (dim.product(view.shape[outer:]) for view in (values, output))
    spec = Unpool(values.dtype, indices.dtype, planes, count, size)
    operands = [values, indices, Buffer(BOOL, (planes,)).view, output]
    builder.add_kernel(spec, operands)
    builder.add_kernel(replace(spec, is_fallback=True), operands, "fallback")


def _has_constant_block(node: Node) -> bool:
    return _is_arithmetic(node) and node.operands[2].array is not None


@lowers("Col2Im", when=_has_constant_block, binds_symbols=True)
def _col2im(builder: PlanBuilder, node: Node) -> None:
    if node.new_symbols:
        bind_shape(builder, node, [*node.output.shape[:2], *read_sizes(builder, node.operands[1])])
    columns, output = builder.view(node.operands[0]), builder.allocate(node.output)
    shape, block = node.output.shape, known_integers(node.operands[2])
    window = col2im_window(shape[2:], block, **node.attributes)
    taps, blocks = window.kernel_shape, window.output_shape
    is_tiled = taps == window.strides and max(window.dilations) == 1 and not window.is_padded
    if is_tiled and tuple(map(operator.mul, blocks, taps)) == shape[2:]:
        # Blocks that cover the image exactly once need only be rearranged.
        pixels = output.reshape((*shape[:2], *itertools.chain(*zip(blocks, taps, strict=True))))
        end = 2 + 2 * window.rank
        by_tap = pixels.transpose((0, 1, *range(3, end, 2), *range(2, end, 2)))
        builder.copy(builder.reshape(columns, by_tap.shape), by_tap)
        return
    spec = Col2Im(columns.dtype, dim.product(shape[:2]), window)
    builder.add_kernel(spec, [builder.contiguous(columns), output])
