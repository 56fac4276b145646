"""Reductions, softmax and layer normalisation."""

from emery.base import dim
from emery.ir.graph import Node
from emery.kernels.normalize import Softmax, Standardise
from emery.kernels.operations import ARITHMETIC, REALS
from emery.kernels.reduce import REDUCERS, Reduce
from emery.kernels.running import Running
from emery.ops.checks import resolve_axis
from emery.ops.reduction import reduced_axes
from emery.plan.epilogue import Epilogue
from emery.plan.lowering.table import is_f32, lowers
from emery.plan.steps import Steps

_MOST_REPEATS = 2**32


def _has_kernel(node: Node) -> bool:
    return node.output.dtype in (REALS if node.op.name == "ReduceMean" else ARITHMETIC)


@lowers(*REDUCERS, when=_has_kernel, epilogue=True)
def _reduce(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    x = node.operands[0]
    skip_empty = node.attributes["noop_with_empty_axes"]
    axes = sorted(reduced_axes(x, node.optional_input(1), skip_empty) or ())
    others = [axis for axis in range(x.rank) if axis not in axes]
    source = steps.view(x).transposed([*others, *axes])
    kept, reduced = source.shape[: len(others)], source.shape[len(others) :]
    repeats = (n for n, step in zip(reduced, source.strides[len(kept) :], strict=True) if step == 0)
    if not dim.always_at_most(dim.product(repeats), _MOST_REPEATS):
        # What memory can hold can also be counted, and summed in time.
        source = steps.dense(source)
    formula, operands = epilogue.finish(lambda view: view.regrouped(kept))
    spec = Reduce(node.op.name, kept, reduced, source.access, formula)
    steps.run(spec, [source, *operands])


@lowers("Softmax", "LogSoftmax", when=is_f32)
def _softmax(steps: Steps, node: Node) -> None:
    axis = node.attributes["axis"] % node.output.rank
    order = [*(other for other in range(node.output.rank) if other != axis), axis]
    source = steps.dense_rows(steps.view(node.operands[0]).transposed(order))
    output = steps.result(node.output, order).transposed(order)
    logarithmic = node.op.name == "LogSoftmax"
    spec = Softmax(source.shape, source.strides[:-1], output.strides[:-1], logarithmic)
    steps.run(spec, [source, output])


@lowers("LayerNormalization", "DivideByRms", when=is_f32, epilogue=True)
def _layer_normalization(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    x, axis = node.operands[0], node.attributes["axis"]
    shape = (*x.shape[:axis], dim.product(x.shape[axis:]))
    source = steps.dense_rows(steps.reshape(steps.view(x), shape))
    epilogue.first("Mul", node.optional_input(1))
    epilogue.first("Add", node.optional_input(2))
    formula, operands = epilogue.finish(lambda view: steps.reshape(view, shape), range(x.rank))
    is_centred = node.op.name == "LayerNormalization"
    spec = Standardise(shape, source.strides[:-1], node.attributes["epsilon"], formula, is_centred)
    steps.run(spec, [source, *operands])


def _has_known_axis(node: Node) -> bool:
    axis, rank = node.operands[1].scalar, node.output.rank
    return node.output.dtype in ARITHMETIC and axis is not None and -rank <= axis < rank


@lowers("CumSum", "CumProd", when=_has_known_axis)
def _running(steps: Steps, node: Node) -> None:
    axis = resolve_axis(int(node.operands[1].scalar or 0), node.output.rank)
    views = [
        view.moved(axis, -1) for view in (steps.view(node.operands[0]), steps.result(node.output))
    ]
    length = node.output.shape[axis]
    source, output = (
        v.cut(-1, length - 1, length, -1) if node.attributes["reverse"] else v for v in views
    )
    multiplies, exclusive = node.op.name == "CumProd", bool(node.attributes["exclusive"])
    steps.run(
        Running(source.shape, source.access, output.access, multiplies, exclusive), [source, output]
    )
