"""Choose the layers that run in block-scaled int16, and convert A for an i16 multiplier."""

from collections.abc import Callable
from functools import partial

import numpy as np

from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.int16_rows import ConvertRows, row_length
from emery.backends.cpu.lowering.low_precision import allocate_with_slack
from emery.backends.cpu.microkernels.protocols import WeightFormat
from emery.backends.cpu.microkernels.weight_formats.block_scaled import INT16_WEIGHTS
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I16
from emery.ir.graph import Node, Value
from emery.passes.exactness import looks_trained
from emery.plan.views import Buffer, View

Allocator = Callable[[np.dtype, Shape], View]


def in_arena(dtype: np.dtype, shape: Shape) -> View:
    return Buffer(dtype, shape).view


def gains_from_int16(builder: PlanBuilder, node: Node, k: int, n: int) -> bool:
    """Whether an f32 layer with constant weights is to run in int16. `k` is that of one tap.

    The rows have no say, so that a row's result does not depend on its batch.
    """
    if builder.precision != "int16":
        return False
    if node.output in builder.exact_values and not looks_trained(node.operands[1].array):
        return False
    added = tuning.INT16_QUANTIZING_COST * k + tuning.INT16_SCALING_COST * n
    return k * n / INT16_WEIGHTS.multiplier.speedup(builder.target) + added < k * n


def is_int16_matmul(builder: PlanBuilder, node: Node) -> bool:
    a, b = node.operands
    if a.dtype != F32 or b.array is None or b.rank < 2:
        return False
    return gains_from_int16(builder, node, *b.array.shape[-2:])


def needs_conversion(a: View, weights: WeightFormat) -> bool:
    return a.dtype != weights.multiplier.a_dtype


def gemm_can_convert(weights: WeightFormat, k: Size, n: Size) -> bool:
    """Whether B is so small that a GEMM can convert each row of A and pass it over all of B."""
    nbytes = weights.panel_rows(k) * n * weights.panel_dtype.itemsize
    return dim.always_at_most(nbytes, tuning.MAX_CONVERTING_GEMM_BYTES)


def converted_rows(builder: PlanBuilder, a: View, allocate: Allocator | None = None) -> View:
    """Add a step that quantizes or widens rows to i16. In the arena, later callers share it."""
    if allocate is None:
        return builder.shared_copy(a, ConvertRows, partial(converted_rows, builder, a, in_arena))
    a, rows = builder.contiguous_rows(a), _allocate_rows(a, allocate)
    spec = ConvertRows(a.dtype, a.shape[:-1], a.shape[-1], a.strides[:-1])
    builder.add_kernel(spec, [a, rows], "to int16")
    return rows


def reserve_quantized_rows(builder: PlanBuilder, value: Value, view: View) -> list[View]:
    """Allocate the int16 rows of a contiguous value, if a MatMul would add a step to make them.

    The value's producer must then write them too.
    """

    def needs_step(user: Node) -> bool:
        if user.op.name not in ("MatMul", "LowPrecisionMatMul") or user.operands[0] is not value:
            return False
        return is_int16_matmul(builder, user) and not gemm_can_convert(
            INT16_WEIGHTS, *user.operands[1].shape[-2:]
        )

    if view.shape != value.shape or not any(map(needs_step, builder.users.get(value, ()))):
        return []
    return [builder.shared_copy(view, ConvertRows, partial(_allocate_rows, view, in_arena))]


def _allocate_rows(a: View, allocate: Allocator) -> View:
    *outer, k = a.shape
    return allocate(I16, (*outer, row_length(a.dtype, k))).slice(-1, 0, k)


def widened(builder: PlanBuilder, source: View) -> View:
    """Add a step that makes a contiguous copy of u8 in i16, with slack. Later callers share it."""

    def widen() -> View:
        copy = allocate_with_slack(I16, source.shape)
        cast = Instruction("Cast", I16, (0,), (("to", I16),))
        instructions = Instruction(Leaf.OPERAND, source.dtype, payload=0), cast
        spec = Elementwise(source.shape, Formula(instructions, (source.access, copy.access)))
        builder.add_kernel(spec, [source, copy], "to int16")
        return copy

    return builder.shared_copy(source, I16, widen)
