"""Operators that go forward through time, and resume from what the last call left."""

from emery.base.dim import Size
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import rewrite
from emery.ir.types import TensorType
from emery.ops.checks import with_size
from emery.passes.simplification.constant_folding import fold_known
from emery.passes.streaming.flows import Flow, Flows, refusal
from emery.passes.streaming.mentions import sizes_in
from emery.passes.streaming.rules.registry import Call, Results, streams, unmerged

_BACKWARDS = "it runs backwards, so it needs the end of the signal first"


@streams("Recurrence")
def _recurrence(build: Flows, call: Call) -> Results | None:
    node, flow = call.node, call.signal
    if not flow or flow.axis != 0:
        return None
    if node.attributes["cell"].is_reverse:
        raise refusal(_BACKWARDS)
    lengths = node.optional_input(5)
    if lengths and not _is_filled_with(lengths, node.operands[0].shape[0]):
        raise refusal("it takes the lengths of whole sequences")
    _, weights, *initial = call.values[:4]
    states, names = zip(*(build.resumed(value) for value in initial if value), strict=True)
    inputs = [unmerged(flow).value, weights, *states, *call.values[4:5]]
    history, *last = build.apply("Recurrence", inputs, node.attributes)
    for name, value in zip(names, last, strict=True):
        build.leave(name, value)
    return [flow.holding(history), *last]


def _is_filled_with(value: Value, size: Size) -> bool:
    while value.known is None and value.producer and value.producer.op.name in ("Cast", "Expand"):
        value = value.producer.operands[0]
    return set(value.sizes or ()) == {size}


@streams("CumSum", "CumProd")
def _running(build: Flows, call: Call) -> Results | None:
    node, flow = call.node, call.signal
    axis = node.operands[1].scalar
    if not flow or axis not in (flow.axis, flow.axis - flow.value.rank):
        return None
    if node.attributes["reverse"]:
        raise refusal(_BACKWARDS)
    x, multiplies = unmerged(flow).value, node.op.name == "CumProd"
    combine, reduce = ("Mul", "ReduceProd") if multiplies else ("Add", "ReduceSum")
    total, name = build.resumed(build.full(multiplies, x.dtype, with_size(x, flow.axis, 1)))
    build.leave(name, build.op(combine, total, build.op(reduce, x, [flow.axis])))
    running = build.op(node.op.name, x, node.operands[1], **node.attributes)
    return [flow.holding(build.op(combine, total, running))]


@streams("Repeat")
def _scan(build: Flows, call: Call) -> Results | None:
    """A loop that takes one frame of each signal in each turn, as a Scan does."""
    node, body = call.node, call.node.bodies["body"]
    most, condition = node.operands[:2]
    carried = len(node.inputs) - 2 - node.attributes["captures"]
    if any(isinstance(item, Flow) for item in call.inputs[: 2 + carried]):
        raise refusal("it carries a whole signal from one turn to the next")
    rewrite(body, [fold_known])
    pairs = zip(body.inputs[1 + carried :], call.inputs[2 + carried :], strict=True)
    signals = {inner: unmerged(item) for inner, item in pairs if isinstance(item, Flow)}
    runs_out = condition.scalar and next(iter(body.outputs.values())).scalar
    if not signals or not most.sizes or not runs_out or not _reads_a_frame_a_turn(body, signals):
        raise refusal("it is not a loop that takes one frame in each turn")
    if node.new_symbols or any(value.boxed for value in node.outputs):
        raise refusal("what it carries changes its size from turn to turn")
    flows = build.aligned(list(signals.values()))
    build.require_length(first := flows[0], most.sizes[0])
    for inner, flow in zip(signals, flows, strict=True):
        inner.shape = flow.value.shape
    if any(map(build.clock.is_timed, sizes_in(body))):
        raise refusal("it uses the length of the whole signal")
    resumed = [build.resumed(value) for value in call.values[2 : 2 + carried] if value]
    rest = iter(flows)
    captures = (next(rest).value if isinstance(x, Flow) else x for x in call.inputs[2 + carried :])
    types = [value.type for value in node.outputs[:carried]]
    types += [TensorType(v.dtype, with_size(v, 0, first.count)) for v in node.outputs[carried:]]
    inputs = [build.size(first.count), condition, *(value for value, _ in resumed), *captures]
    results = build.apply("Repeat", inputs, node.attributes | {"types": types})
    for (_, name), value in zip(resumed, results, strict=False):
        build.leave(name, value)
    return [*results[:carried], *(Flow(v, 0, first.pace, first.count) for v in results[carried:])]


def _reads_a_frame_a_turn(body: Graph, signals: dict[Value, Flow]) -> bool:
    turn, users = body.inputs[0], body.users()

    def reads_frame(node: Node) -> bool:
        x = node.operands[0]
        is_lookup = node.op.name == "Gather" and x in signals and node.operands[1] is turn
        return is_lookup and node.attributes["axis"] % x.rank == signals[x].axis

    return all(
        value not in body.outputs.values() and all(map(reads_frame, users.get(value, ())))
        for value in (turn, *signals)
    )
