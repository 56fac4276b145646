"""Lower reductions, scans, softmax and layer normalization."""

from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.cumulative import CumulativeScan
from emery.backends.cpu.kernels.dynamic_quantization import MinMax
from emery.backends.cpu.kernels.elementwise_ops import ARITHMETIC, NATIVE_FLOATS
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.loops import known_divisor
from emery.backends.cpu.kernels.normalize import LayerNorm, Softmax
from emery.backends.cpu.kernels.reduce import REDUCERS, Partials, Reduce, accumulator_dtype
from emery.backends.cpu.lowering.int16 import reserve_quantized_rows
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dtypes import F32
from emery.ir.graph import Node
from emery.ops.checks import resolve_axis
from emery.ops.reduction import reduced_axes
from emery.plan.strides import coalesce
from emery.plan.views import Buffer, View

_MAX_REPEATS = 2**32


def _has_kernel(node: Node) -> bool:
    return node.output.dtype in (NATIVE_FLOATS if node.op.name == "ReduceMean" else ARITHMETIC)


def _is_native_float(node: Node) -> bool:
    return node.output.dtype in NATIVE_FLOATS


@lowers(*REDUCERS, when=_has_kernel, epilogue=True)
def _reduce(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    x = node.operands[0]
    noop_with_empty_axes = node.attributes["noop_with_empty_axes"]
    axes = sorted(reduced_axes(x, node.optional_input(1), noop_with_empty_axes) or ())
    others = [axis for axis in range(x.rank) if axis not in axes]
    source = builder.view(x).transpose([*others, *axes])
    kept, reduced = source.shape[: len(others)], source.shape[len(others) :]
    repeats = (
        n for n, stride in zip(reduced, source.strides[len(kept) :], strict=True) if stride == 0
    )
    if not dim.always_at_most(dim.product(repeats), _MAX_REPEATS):
        # A broadcast could take forever to reduce. A copy bounds the work by the size of memory.
        source = builder.contiguous(source)
    formula, operands = epilogue.build(lambda view: view.reshape(kept))
    partials = None
    if split := _split_long_axis(source, len(kept)):
        parts, source, partials = split
        results = Buffer(accumulator_dtype(node.op.name, x.dtype), parts.shape[:-1]).view
        store = Formula((Instruction(Leaf.RESULT, results.dtype),), (results.access,))
        first = Reduce(
            node.op.name, results.shape, parts.shape[-1:], parts.access, store, is_partial=True
        )
        builder.add_kernel(first, [parts, results], "partial")
        operands.append(results)
    spec = Reduce(node.op.name, kept, source.shape[len(kept) :], source.access, formula, partials)
    builder.add_kernel(spec, [source, *operands])


def _split_long_axis(source: View, kept_rank: int) -> tuple[View, View, Partials] | None:
    """Split a reduction that may have too few units into whole parts and a rest.

    The views are [part][kept axes][element] and [kept axes][element]. The parts depend only on the
    shape, so results do not depend on the threads. A short axis has none, and costs no more.
    """
    kept, kept_strides = source.shape[:kept_rank], source.strides[:kept_rank]
    (*outer, count), (strides,) = coalesce(source.shape[kept_rank:], [source.strides[kept_rank:]])
    stride, results = strides[-1], dim.product(kept)
    if stride == 1:  # A unit is one result, and a symbolic number of those is taken to be enough.
        length = tuning.REDUCE_PART_ELEMENTS
        has_units = not dim.always_at_most(results, tuning.MIN_REDUCE_UNITS - 1)
    else:
        length = tuning.REDUCE_PART_ROWS
        has_units = known_divisor(results) >= tuning.MIN_REDUCE_COLUMNS
    # The partial results of a broadcast could take far more memory than it does.
    is_broadcast = any(s == 0 and n != 1 for n, s in zip(source.shape, source.strides, strict=True))
    if outer or has_units or is_broadcast or dim.always_at_most(count, 2 * length):
        return None
    parts = dim.maximum(count - 1, 0) // length
    whole = replace(
        source, shape=(parts, *kept, length), strides=(length * stride, *kept_strides, stride)
    )
    flat = replace(source, shape=(*kept, count), strides=(*kept_strides, stride))
    return whole, flat.slice(-1, parts * length, count - parts * length), Partials(parts, length)


@lowers("MinMax")
def _min_max(builder: PlanBuilder, node: Node) -> None:
    view, batch_dims = builder.view(node.operands[0]), node.attributes["batch_dims"]
    if not batch_dims and 1 in view.strides:  # The order does not matter, so a copy may be saved.
        transposed = view.moveaxis(view.strides.index(1), -1)
        view = transposed if transposed.is_contiguous else view
    source = builder.contiguous(view)
    chunk = tuning.MINMAX_CHUNK
    rows, length = dim.product(view.shape[:batch_dims]), dim.product(view.shape[batch_dims:])
    if not dim.always_at_most(length, chunk):
        # Each chunk gives a minimum and a maximum, which the second step reduces.
        count = 2 * dim.maximum(dim.ceil_divide(length, chunk), 1)
        partial = Buffer(F32, (rows, count)).view
        builder.add_kernel(MinMax(rows, length, chunk), [source, partial], "partial")
        source, length = partial, count
    spec = MinMax(rows, length, dim.maximum(length, 1))
    builder.add_kernel(spec, [source, builder.allocate(node.output)])


@lowers("Softmax", "LogSoftmax", when=_is_native_float)
def _softmax(builder: PlanBuilder, node: Node) -> None:
    axis = node.attributes["axis"] % node.output.rank
    order = [*(other for other in range(node.output.rank) if other != axis), axis]
    source = builder.contiguous_rows(builder.view(node.operands[0]).transpose(order))
    output = builder.allocate(node.output, order).transpose(order)
    is_log = node.op.name == "LogSoftmax"
    spec = Softmax(source.dtype, source.shape, source.strides[:-1], output.strides[:-1], is_log)
    builder.add_kernel(spec, [source, output])


@lowers("LayerNormalization", "RMSNorm", when=_is_native_float, epilogue=True)
def _layer_normalization(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    x, axis = node.operands[0], node.attributes["axis"]
    shape = (*x.shape[:axis], dim.product(x.shape[axis:]))
    source = builder.contiguous_rows(builder.reshape(builder.view(x), shape))
    epilogue.prepend("Mul", node.optional_input(1))
    epilogue.prepend("Add", node.optional_input(2))
    formula, operands = epilogue.build(lambda view: builder.reshape(view, shape), range(x.rank))
    is_centered = node.op.name == "LayerNormalization"
    epsilon = node.attributes["epsilon"]
    quantized = reserve_quantized_rows(builder, epilogue.output, operands[-1])
    spec = LayerNorm(
        x.dtype, shape, source.strides[:-1], epsilon, formula, is_centered, bool(quantized)
    )
    builder.add_kernel(spec, [source, *operands, *quantized])


def _has_known_axis(node: Node) -> bool:
    axis, rank = node.operands[1].scalar, node.output.rank
    return node.output.dtype in ARITHMETIC and axis is not None and -rank <= axis < rank


@lowers("CumSum", "CumProd", when=_has_known_axis)
def _cumulative(builder: PlanBuilder, node: Node) -> None:
    axis = resolve_axis(int(node.operands[1].scalar or 0), node.output.rank)
    views = [
        view.moveaxis(axis, -1)
        for view in (builder.view(node.operands[0]), builder.allocate(node.output))
    ]
    length = node.output.shape[axis]
    source, output = (
        v.slice(-1, length - 1, length, -1) if node.attributes["reverse"] else v for v in views
    )
    is_product, is_exclusive = node.op.name == "CumProd", bool(node.attributes["exclusive"])
    builder.add_kernel(
        CumulativeScan(source.shape, source.access, output.access, is_product, is_exclusive),
        [source, output],
    )
