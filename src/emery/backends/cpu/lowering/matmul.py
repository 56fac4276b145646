"""MatMul, in all its shapes."""

from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.gemm import Gemm
from emery.backends.cpu.lowering.low_precision import compensate_u8_shift, operand_types_for, pack_int8_b, pack_constant_b, copy_with_slack
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.microkernels.operand_types import F32_OPERANDS, OperandTypes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I8, I32, U8
from emery.ir.graph import Node, Value
from emery.ops.movement import permutation
from emery.plan.views import View


def preferred_order(builder: PlanBuilder, value: Value) -> tuple[int, ...] | None:
    """Write rows where a following Transpose wants them, as when attention heads are joined."""
    users = builder.users.get(value, [])
    if [user.op.name for user in users] != ["Transpose"]:
        return None
    order = permutation(users[0].attributes["perm"], value.rank)
    return order if order[-1:] == (value.rank - 1,) else None


@lowers("MatMul", when=is_f32, epilogue=True)
@lowers("LowPrecisionMatMul", epilogue=True)
def _matmul(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    a, b = node.operands
    # A vector is a matrix of one row or column.
    left_shape = a.shape if a.rank > 1 else (1, *a.shape)
    right_shape = b.shape if b.rank > 1 else (*b.shape, 1)
    height, (depth, columns) = left_shape[-2], right_shape[-2:]
    batch = node.output.shape[: max(len(left_shape), len(right_shape)) - 2]
    factors = operand_types_for(builder, a.dtype, b.dtype)
    left = builder.contiguous_rows(builder.view(a).reshape(left_shape))
    if depth != factors.k_iterations(depth) * factors.k_per_word:
        left = copy_with_slack(builder, left)
    # The shape rule has required this depth, whatever symbol the left has for it.
    left = replace(left.broadcast((*batch, *left_shape[-2:])), shape=(*batch, height, depth))
    if b.array is None:
        right = builder.view(b).reshape(right_shape)
    else:
        matrices = b.array if b.rank > 1 else b.array[:, None]
        right = pack_constant_b(builder, matrices, choose_tile(builder.target, columns, factors))
        if a.dtype == U8:
            compensate_u8_shift(builder, epilogue, lambda: matrices.sum(-2, I32, keepdims=a.rank > 1))
    order = preferred_order(builder, epilogue.output) if b.rank > 1 else None
    finished = epilogue.build(lambda view: view.reshape((*batch, height, columns)), order)
    add_gemm(builder, left, right, *finished, packed=b.array is not None, factors=factors)


@lowers("Int8MatMul", epilogue=True)
def _int8_matmul(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    """A row of the zero point is multiplied too, and taken from all the others."""
    (a, b, zero), (*batch, height, columns) = node.operands, node.output.shape
    factors, depth = OperandTypes(U8, I8), b.shape[-2]
    right = pack_int8_b(
        builder, builder.view(b), choose_tile(builder.target, columns, factors).nr
    )

    def rows(view: View, count: Size) -> View:
        return replace(
            copy_with_slack(builder, view).broadcast((*batch, *view.shape[-2:])),
            shape=(*batch, count, depth),
        )

    owed = Value("zero's products", I32, (*batch, 1, columns))
    level, sums = rows(builder.view(zero).broadcast((1, depth)), 1), builder.allocate(owed)
    add_gemm(
        builder,
        level,
        right,
        Formula((Instruction(Leaf.RESULT, I32),), (sums.access,)),
        [sums],
        True,
        factors,
    )
    epilogue.prepend("Sub", owed)
    add_gemm(builder, rows(builder.view(a), height), right, *epilogue.build(), True, factors)


def add_gemm(
    builder: PlanBuilder,
    left: View,
    right: View,
    epilogue: Formula,
    operands: list[View],
    packed: bool = False,
    factors: OperandTypes = F32_OPERANDS,
    stated_depth: Size | None = None,
) -> None:
    """`left` has dense rows and all the result's batch axes."""
    shape, depth, matrix_rank = operands[-1].shape, left.shape[-1], 3 if packed else 2
    own_batch = replace(
        right, shape=right.shape[:-matrix_rank], strides=right.strides[:-matrix_rank]
    )
    batch_strides = own_batch.broadcast(shape[:-2]).strides
    # Trailing batch axes that share one right matrix are just more rows.
    split = max((axis + 1 for axis, stride in enumerate(batch_strides) if stride != 0), default=0)
    spec = Gemm(
        batch=shape[:split],
        m=shape[split:-1],
        k=depth,
        n=shape[-1],
        a_strides=left.strides[:-1],
        b_strides=batch_strides[:split] + (() if packed else right.strides[-2:]),
        is_b_packed=packed,
        tile=choose_tile(builder.target, shape[-1], factors),
        epilogue=epilogue,
    )
    builder.add_kernel(
        spec, [left, right, *operands], flops=2 * dim.product(shape) * (stated_depth or depth)
    )
