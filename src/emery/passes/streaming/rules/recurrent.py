"""Streaming rules for operators that carry state forward in time, from one call to the next."""

from emery.base.dim import Size
from emery.base.types import TensorType
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import rewrite
from emery.ops.checks import shape_with_size
from emery.passes.simplification.constant_folding import fold_known
from emery.passes.streaming.builder import StreamBuilder, StreamedTensor, not_streamable
from emery.passes.streaming.rules.per_frame import check_length_unused
from emery.passes.streaming.rules.registry import (
    Results,
    RuleContext,
    require_unmerged,
    streaming_rule,
)

_BACKWARDS = "it runs backwards, so it needs the end of the signal first"


@streaming_rule("Recurrence")
def _recurrence(builder: StreamBuilder, context: RuleContext) -> Results | None:
    """Stream an RNN, GRU or LSTM by starting each call from the previous call's final state."""
    node, tensor = context.node, context.only_streamed
    if not tensor or tensor.axis != 0:
        return None
    if node.attributes["cell"].is_reverse:
        raise not_streamable(_BACKWARDS)
    # The inputs are gates, weights, two initial states, and the optional `extra` and `lengths`.
    lengths = node.optional_input(5)
    if lengths and not _is_filled_with(lengths, node.operands[0].shape[0]):
        raise not_streamable("it takes the lengths of whole sequences")
    _, weights, *initial = context.values[:4]
    states, names = zip(*(builder.load_state(value) for value in initial if value), strict=True)
    inputs = [require_unmerged(tensor).value, weights, *states, *context.values[4:5]]
    sequence, *last = builder.apply("Recurrence", inputs, node.attributes)
    for name, value in zip(names, last, strict=True):
        builder.store_state(name, value)
    return [tensor.with_value(sequence), *last]


def _is_filled_with(value: Value, size: Size) -> bool:
    while value.known is None and value.producer and value.producer.op.name in ("Cast", "Expand"):
        value = value.producer.operands[0]
    return set(value.sizes or ()) == {size}


@streaming_rule("CumSum", "CumProd")
def _cumulative(builder: StreamBuilder, context: RuleContext) -> Results | None:
    """Stream a CumSum or CumProd by carrying the total so far."""
    node, tensor = context.node, context.only_streamed
    axis = node.operands[1].scalar
    if not tensor or axis not in (tensor.axis, tensor.axis - tensor.value.rank):
        return None
    if node.attributes["reverse"]:
        raise not_streamable(_BACKWARDS)
    x, is_product = require_unmerged(tensor).value, node.op.name == "CumProd"
    combine, reduce = ("Mul", "ReduceProd") if is_product else ("Add", "ReduceSum")
    total, name = builder.load_state(
        builder.full(is_product, x.dtype, shape_with_size(x, tensor.axis, 1))
    )
    builder.store_state(name, builder.op(combine, total, builder.op(reduce, x, [tensor.axis])))
    within_chunk = builder.op(node.op.name, x, node.operands[1], **node.attributes)
    return [tensor.with_value(builder.op(combine, total, within_chunk))]


@streaming_rule("WhileLoop")
def _scan(builder: StreamBuilder, context: RuleContext) -> Results | None:
    """Stream a loop that reads one frame of each signal in each iteration, as a Scan does."""
    node, body = context.node, context.node.bodies["body"]
    # The node's inputs are the trip count, the condition, the loop-carried values and the captures.
    # The body's are the iteration number, and then the same loop-carried values and captures.
    trip_count, condition = node.operands[:2]
    carried = len(node.inputs) - 2 - node.attributes["captures"]
    if any(isinstance(item, StreamedTensor) for item in context.inputs[: 2 + carried]):
        raise not_streamable("it carries a whole signal from one iteration to the next")
    rewrite(body, [fold_known])
    pairs = zip(body.inputs[1 + carried :], context.inputs[2 + carried :], strict=True)
    signals = {
        inner: require_unmerged(item) for inner, item in pairs if isinstance(item, StreamedTensor)
    }
    never_breaks = condition.scalar and next(iter(body.outputs.values())).scalar
    if (
        not signals
        or not trip_count.sizes
        or not never_breaks
        or not _reads_one_frame_per_iteration(body, signals)
    ):
        raise not_streamable("it is not a loop that takes one frame in each iteration")
    if node.new_symbols or any(value.boxed for value in node.outputs):
        raise not_streamable("its carried values change size between iterations")
    tensors = builder.align(list(signals.values()))
    first = tensors[0]
    builder.require_length(first, trip_count.sizes[0])
    for inner, tensor in zip(signals, tensors, strict=True):
        inner.shape = tensor.value.shape
    check_length_unused(builder, body)
    states = [builder.load_state(value) for value in context.values[2 : 2 + carried] if value]
    aligned = iter(tensors)
    captures = (
        next(aligned).value if isinstance(x, StreamedTensor) else x
        for x in context.inputs[2 + carried :]
    )
    types = [value.type for value in node.outputs[:carried]]
    types += [
        TensorType(v.dtype, shape_with_size(v, 0, first.count)) for v in node.outputs[carried:]
    ]
    inputs = [builder.size(first.count), condition, *(value for value, _ in states), *captures]
    results = builder.apply("WhileLoop", inputs, node.attributes | {"types": types})
    for (_, name), value in zip(states, results, strict=False):
        builder.store_state(name, value)
    return [
        *results[:carried],
        *(StreamedTensor(v, 0, first.schedule, first.count) for v in results[carried:]),
    ]


def _reads_one_frame_per_iteration(body: Graph, signals: dict[Value, StreamedTensor]) -> bool:
    """Whether the signals and the iteration index are used only in `Gather(signal, index)`."""
    iteration, users = body.inputs[0], body.users()

    def reads_frame(node: Node) -> bool:
        x = node.operands[0]
        is_lookup = node.op.name == "Gather" and x in signals and node.operands[1] is iteration
        return is_lookup and node.attributes["axis"] % x.rank == signals[x].axis

    return all(
        value not in body.outputs.values() and all(map(reads_frame, users.get(value, ())))
        for value in (iteration, *signals)
    )
