"""MatMul, in all its shapes."""

from dataclasses import replace

from emery.base import dim
from emery.ir.graph import Node, Value
from emery.kernels.formula import Formula
from emery.kernels.panels import panel_order
from emery.kernels.product import Product
from emery.kernels.tile import choose_tile
from emery.ops.movement import permutation
from emery.plan.epilogue import Epilogue
from emery.plan.lowering.table import is_f32, lowers
from emery.plan.steps import Steps
from emery.plan.views import View


def preferred_order(steps: Steps, value: Value) -> tuple[int, ...] | None:
    """Write rows where a following Transpose wants them, as when attention heads are joined."""
    users = steps.users.get(value, [])
    if [user.op.name for user in users] != ["Transpose"]:
        return None
    order = permutation(users[0].attributes["perm"], value.rank)
    return order if order[-1:] == (value.rank - 1,) else None


@lowers("MatMul", when=is_f32, epilogue=True)
def _matmul(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    a, b = node.operands
    # A vector is a matrix of one row or column.
    left_shape = a.shape if a.rank > 1 else (1, *a.shape)
    right_shape = b.shape if b.rank > 1 else (*b.shape, 1)
    height, (depth, columns) = left_shape[-2], right_shape[-2:]
    batch = node.output.shape[: max(len(left_shape), len(right_shape)) - 2]
    left = steps.dense_rows(steps.view(a).regrouped(left_shape))
    # The shape rule has required this depth, whatever symbol the left has for it.
    left = replace(left.broadcast((*batch, *left_shape[-2:])), shape=(*batch, height, depth))
    if b.array is None:
        right = steps.view(b).regrouped(right_shape)
    else:
        matrices = b.array if b.rank > 1 else b.array[:, None]
        tile = choose_tile(steps.target, columns)
        right = steps.constant(panel_order(matrices, tile.columns))
    order = preferred_order(steps, epilogue.output) if b.rank > 1 else None
    finished = epilogue.finish(lambda view: view.regrouped((*batch, height, columns)), order)
    multiply(steps, left, right, *finished, packed=b.array is not None)


def multiply(
    steps: Steps,
    left: View,
    right: View,
    epilogue: Formula,
    operands: list[View],
    packed: bool = False,
) -> None:
    """`left` has dense rows and all the result's batch axes."""
    shape, depth, matrix_rank = operands[-1].shape, left.shape[-1], 3 if packed else 2
    own_batch = replace(
        right, shape=right.shape[:-matrix_rank], strides=right.strides[:-matrix_rank]
    )
    batch_strides = own_batch.broadcast(shape[:-2]).strides
    # Trailing batch axes that share one right matrix are just more rows.
    split = max((axis + 1 for axis, stride in enumerate(batch_strides) if stride != 0), default=0)
    spec = Product(
        batch=shape[:split],
        rows=shape[split:-1],
        depth=depth,
        columns=shape[-1],
        left=left.strides[:-1],
        right=batch_strides[:split] + (() if packed else right.strides[-2:]),
        packed=packed,
        tile=choose_tile(steps.target, shape[-1]),
        epilogue=epilogue,
    )
    steps.run(spec, [left, right, *operands], flops=2 * dim.product(shape) * depth)
