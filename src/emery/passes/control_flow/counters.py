"""Give a loop such as `while i < n: ...; i += 1` a trip count, and its `x[i:i + 1]` a size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ops.checks import INDEX_DTYPES
from emery.ops.control_flow import UNLIMITED_TRIP_COUNT
from emery.passes.control_flow.retracing import Loop, Retracer, retrace


def source_of(value: Value) -> Value:
    """Follow a value back through the nodes that keep its elements."""
    while (node := value.producer) and (
        Trait.RESHAPE in node.op.traits
        or (node.op.name == "Cast" and node.operands[0].dtype == value.dtype)
    ):
        value = node.operands[0]
    return value


def split_offset(value: Value) -> tuple[Value, int]:
    """Write an integer tensor as the elements of another plus a constant."""
    offset = 0
    while (node := (value := source_of(value)).producer) and node.op.name == "Add":
        rest, constant = sorted(node.operands, key=lambda operand: operand.scalar is not None)
        if constant.scalar is None:
            break
        value, offset = rest, offset + int(constant.scalar)
    return value, offset


def fits(count: Size, room: Size) -> bool:
    """Whether `count` is provably zero or at most `room`."""
    is_clamped = count in (dim.maximum(room, 0), dim.maximum(room - 1, 0))
    return is_clamped or dim.always_at_most(count, room)


def _is_same(first: Value, second: Value) -> bool:
    return source_of(first) is source_of(second) or (
        first.size == 1 and first.sizes is not None and first.sizes == second.sizes
    )


class Counter(NamedTuple):
    """A loop-carried integer that goes up by one, for as long as it is below an outer `limit`.

    `is_tested_first` if the initial condition is the same test.
    """

    position: int
    limit: Value
    is_tested_first: bool


def find_counter(loop: Loop) -> Counter | None:
    """Find the counter that a loop's condition tests."""
    test = source_of(loop.next_condition).producer
    if not test or test.op.name != "Less" or not (limit := loop.outer(test.operands[1])):
        return None
    for position, (now, then) in enumerate(zip(loop.state, loop.next_state, strict=True)):
        if now.dtype not in INDEX_DTYPES or now.size != 1 or limit.size != 1:
            continue
        if split_offset(then) == split_offset(test.operands[0]) == (now, 1):
            first, pair = source_of(loop.condition).producer, (loop.initial[position], limit)
            is_tested_first = bool(
                first and first.op.name == "Less" and all(map(_is_same, first.operands, pair))
            )
            return Counter(position, limit, is_tested_first)
    return None


def fixed_trip_count(loop: Loop) -> Size | None:
    """The number of iterations of a loop that has no condition, unless it depends on data."""
    sizes = loop.trip_count.sizes
    if not sizes or not loop.condition.scalar or not loop.next_condition.scalar:
        return None
    return None if sizes[0] == UNLIMITED_TRIP_COUNT else dim.maximum(sizes[0], 0)


def _counted_trips(loop: Loop) -> tuple[Size, int] | None:
    """The number of iterations that a counter allows, and the counter's position."""
    if not (counter := find_counter(loop)) or not (
        counter.is_tested_first or loop.condition.scalar
    ):
        return None
    start, limit, most = loop.initial[counter.position], counter.limit, loop.trip_count
    if not start.sizes or not limit.sizes or not most.sizes:
        return None
    count = dim.maximum(limit.sizes[0] - start.sizes[0], 0 if counter.is_tested_first else 1)
    if most.sizes[0] != UNLIMITED_TRIP_COUNT:
        count = dim.minimum(count, dim.maximum(most.sizes[0], 0))
    return count, counter.position


def _slices_one_item(node: Node) -> tuple[Value, int, int] | None:
    """Return i, c and the axis if a node is `x[i + c : i + c + 1]`, for a c of at least zero."""
    if node.op.name != "Slice" or not node.new_symbols or node.operands[1].size != 1:
        return None
    axes, steps = node.optional_input(3), node.optional_input(4)
    (base, start), end = map(split_offset, node.operands[1:3])
    axis = axes.scalar if axes else 0
    if axis is None or (steps and steps.scalar != 1) or start < 0 or end != (base, start + 1):
        return None
    return base, start, int(axis)


class _LoopCounter(Retracer):
    def __init__(self, build: GraphBuilder, outer: "_LoopCounter | None" = None) -> None:
        super().__init__(build, outer)
        self._trip_counts: dict[Value, Size] = outer._trip_counts if outer else {}  # By iteration.

    @staticmethod
    def wants(node: Node) -> bool:
        if node.op.name != "WhileLoop":
            return False
        loop = Loop.of(node)
        if fixed_trip_count(loop) is None:
            return _counted_trips(loop) is not None
        return any(map(_slices_one_item, loop.body.nodes))

    def convert(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op.name == "WhileLoop" and self.wants(node):
            return self._count(node, inputs)
        if item := _slices_one_item(Node(node.op, inputs, {}, (), [], node.new_symbols)):
            (iteration, offset, axis), (x, start, *_) = item, inputs
            count = self._trip_counts.get(iteration)
            if count is not None and fits(count, x.shape[axis] - offset):
                return [self.build.op("Gather", x, self.build.reshape(start, [1]), axis=axis)]
        return super().convert(node, inputs)

    def _count(self, node: Node, inputs: list[Any]) -> list[Value]:
        """Rebuild a loop with a trip count, and its counter as the iteration number."""
        loop, build = Loop.of(node), self.build
        old_count, position = _counted_trips(loop) or (fixed_trip_count(loop) or 0, None)
        count, carried = self.size(old_count), len(loop.initial)
        initial, captures = inputs[2 : 2 + carried], inputs[2 + carried :]
        start = None if position is None else initial.pop(position)

        def with_counter(
            builder: GraphBuilder, values: Sequence[Value], trips: Value
        ) -> list[Value]:
            if position is None or start is None:
                return list(values)
            counter = builder.op("Add", builder.cast(trips, start.dtype), start)
            is_same = start.scalar == 0 and start.dtype == I64 and not start.rank
            return [*values[:position], trips if is_same else counter, *values[position:]]

        def iterate(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
            iteration, condition, *state = parameters
            self._trip_counts[iteration] = count
            arguments = [iteration, *with_counter(inner, state, iteration), *captures]
            _, *results = self.iterate(node, inner, arguments)
            return [condition, *(value for i, value in enumerate(results) if i != position)]

        results = self.add_loop(build.size(count), build.constant(True), initial, iterate)
        return with_counter(build, results, build.size(count))


def count_loops(graph: Graph) -> None:
    retrace(graph, _LoopCounter)
