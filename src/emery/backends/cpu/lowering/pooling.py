"""Lower LpPool, the indices of MaxPool, MaxUnpool and Col2Im."""

import math
from dataclasses import replace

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
        LpPool(node.attributes["p"], *common)
        if node.op.name == "LpPoolNHWC"
        else MaxPoolIndices(bool(node.attributes["storage_order"]), *common)
    )
    builder.add_kernel(spec, [source, *operands])


@lowers("MaxUnpool", when=_is_arithmetic)
def _max_unpool(builder: PlanBuilder, node: Node) -> None:
    values, indices = (builder.contiguous(builder.view(value)) for value in node.operands[:2])
    output = builder.allocate(node.output)
    # An `output_shape` may change the batch or the channels. All is then one plane.
    outer = 2 if output.shape[:2] == values.shape[:2] else 0
    planes = dim.product(values.shape[:outer])
    sizes = (dim.product(view.shape[outer:]) for view in (values, output))
    spec = Unpool(values.dtype, indices.dtype, planes, *sizes)
    operands = [values, indices, Buffer(BOOL, (planes,)).view, output]
    builder.add_kernel(spec, operands)
    builder.add_kernel(replace(spec, is_fallback=True), operands, "fallback")


@lowers("Col2Im", when=lambda n: _is_arithmetic(n) and known_integers(n.operands[2]) is not None)
def _col2im(builder: PlanBuilder, node: Node) -> None:
    columns = builder.contiguous(builder.view(node.operands[0]))
    shape, block = node.output.shape, known_integers(node.operands[2])
    window = col2im_window(shape[2:], block, **node.attributes)
    spec = Col2Im(columns.dtype, dim.product(shape[:2]), window)
    builder.add_kernel(spec, [columns, builder.allocate(node.output)])
