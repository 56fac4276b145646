"""Replace a loop that reduces one segment of rows in each iteration, as an EmbeddingBag's does.

The body is evaluated for all iterations at once. A value that differs between them gets a leading
axis, both branches of an If are computed, and a slice by offsets is not made but described, until a
reduction turns it into a SegmentReduce.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import FLOATS, I64
from emery.base.errors import Error, UnsupportedOperatorError
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import remove_dead_code
from emery.ir.symbols import symbols_in_values
from emery.ops.control_flow import UNLIMITED_TRIP_COUNT
from emery.ops.reduction import reduced_axes
from emery.ops.terms import arange
from emery.passes.control_flow import counters
from emery.passes.control_flow.retracing import Loop, Retracer, retrace

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
_FAULTS_ON_INTEGERS = ("Div", "Mod", "Pow")


@dataclass(frozen=True, eq=False)
class _Batch:
    """A value in every iteration, stacked."""

    values: Value


@dataclass(frozen=True, eq=False)
class _Segments:
    """Some rows in every iteration. Most fields are those of SegmentReduce."""

    table: Value
    starts: _Batch | Value
    ends: _Batch | Value
    clamps: bool = True
    indices: Value | None = None
    weights: Value | None = None
    mask: Value | None = None
    are_positions: bool = False  # Each row is its own position, so it can select another's rows.

    @property
    def is_plain(self) -> bool:
        """Whether the rows are those of the table, in order."""
        return self.clamps and not self.indices and not self.weights


def _expect(condition: object) -> None:
    if not condition:
        raise UnsupportedOperatorError("the loop cannot be vectorized")


class _Vectorizer:
    """Evaluates a body for `count` iterations. A plain `Value` is the same in them all."""

    def __init__(self, outer: Retracer, count: Size) -> None:
        self._outer, self._build, self._count = outer, outer.build, count
        self.iterations = _Batch(arange(self._build, count).value)
        self._lengths: dict[str, _Segments | None] = {}  # By the symbols that the body binds.
        self._active: Value | None = None  # Inside a branch, the iterations that take it.
        self._has_extra_iterations = False  # Whether it evaluates some that the loop leaves out.

    def evaluate(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(graph.inputs, arguments, strict=True))

        def look_up(value: Value) -> Any:
            return values[value] if value in values else self._constant(value)

        for node in graph.nodes:
            if all(value.known is not None for value in node.outputs):
                continue
            self._lengths.update(dict.fromkeys(node.new_symbols))
            results = self._node(node, [value and look_up(value) for value in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
            for value, result in zip(node.outputs, results, strict=True):
                if isinstance(result, _Segments) and (name := dim.symbol_name(value.shape[0])):
                    self._lengths[name] = self._lengths.get(name) or result
        # Any other requirement would have to be checked only if the body runs.
        _expect(all(item.symbols & self._lengths.keys() for item in graph.requirements))
        return list(map(look_up, graph.outputs.values()))

    def stacked(self, item: Any, shape: Shape) -> Value:
        """A value's tensor for all iterations, with `shape` for each."""
        _expect(not isinstance(item, _Segments))
        if isinstance(item, _Batch):
            return self._build.reshape(item.values, (self._count, *shape))
        return self._build.op("Expand", self._build.reshape(item, shape), [self._count, *shape])

    def shape(self, old: Shape) -> Shape:
        _expect(dim.symbols_of(old).isdisjoint(self._lengths))
        return tuple(map(self._outer.size, old))

    def _constant(self, old: Value) -> Any:
        """A constant of the body, which may be the length of a segment."""
        _expect(old.known is not None)
        if symbols_in_values([old]).isdisjoint(self._lengths):
            return self._outer.value(
                Value.of(old.name, old.type, old.known) if old.producer else old
            )
        _expect(old.size == 1)
        segments = self._lengths.get(dim.symbol_name((old.sizes or [0])[0]) or "")
        _expect(segments)
        assert segments
        ones = self._build.full(1, I64, [(segments.indices or segments.table).shape[0]])
        lengths = self._reduce(
            replace(segments, table=ones, indices=None, weights=None), "ReduceSum"
        )
        return _Batch(self._build.cast(self.stacked(lengths, old.shape), old.dtype))

    def _node(self, node: Node, inputs: list[Any]) -> list[Any]:
        name, traits, first = node.op.name, node.op.traits, inputs[0] if inputs else None
        # Besides boxed values this refuses strings, on which a Cast may fail.
        _expect(not any(value.dtype.hasobject for value in (*node.operands, *node.outputs)))
        if name == "IfThenElse":
            return self._branch(node, inputs)
        if name == "WhileLoop":
            return self._filter(node, inputs)
        _expect(node.op.is_pure)
        if name == "Slice" and node.new_symbols:
            return [self._slice(node, inputs)]
        if any(isinstance(item, _Segments) for item in inputs):
            return [self._on_segments(node, inputs)]
        shape = self.shape(node.output.shape)
        if Trait.ELEMENTWISE in traits:
            _expect(name not in _FAULTS_ON_INTEGERS or node.output.dtype in FLOATS)
            return [self._elementwise(name, inputs, shape, node.attributes)]
        if name == "Gather" and isinstance(first, Value) and isinstance(inputs[1], _Batch):
            _expect(node.attributes["axis"] % first.rank == 0)
            return [_Batch(self.stacked(self._gather(first, inputs[1].values), shape))]
        if Trait.RESHAPE in traits and isinstance(first, _Batch):
            return [_Batch(self.stacked(first, shape))]
        _expect((Trait.VIEW in traits or name == "Concat") and not node.new_symbols)
        _expect(not any(isinstance(item, _Batch) for item in inputs))
        return self._build.apply(name, inputs, node.attributes)

    def _elementwise(self, name: str, inputs: list[Any], shape: Shape, attributes: Any) -> Any:
        """Apply an operator without the result's axes of size 1, which would prevent fusion."""
        build = self._build
        if not any(isinstance(item, _Batch) for item in inputs):
            return build.op(name, *inputs, **attributes)

        def align(item: Any) -> Value:
            _expect(not isinstance(item, _Segments))
            is_batch = isinstance(item, _Batch)
            value = item.values if is_batch else item
            own = value.shape[is_batch:]
            pairs = zip((*[1] * (len(shape) - len(own)), *own), shape, strict=True)
            sizes = [size for size, full in pairs if full != 1]
            return build.reshape(value, [self._count] * is_batch + sizes)

        result = build.op(name, *(item and align(item) for item in inputs), **attributes)
        return _Batch(self.stacked(_Batch(result), shape))

    def _gather(self, table: Value, indices: Value) -> _Batch:
        base, offset = counters.split_offset(indices)
        is_in_order = base is self.iterations.values and offset >= 0
        if is_in_order and counters.fits(self._count, table.shape[0] - offset):
            return _Batch(self._build.op("UncheckedSlice", table, [offset, self._count], axis=0))
        # An index may be invalid where the loop would not have used it.
        _expect(not self._active and not self._has_extra_iterations)
        return _Batch(self._build.op("Gather", table, indices))

    def _branch(self, node: Node, inputs: list[Any]) -> list[Any]:
        build, outer = self._build, self._active
        taken, results = self.stacked(inputs[0], ()), []
        for name, active in (("then_branch", taken), ("else_branch", build.op("Not", taken))):
            self._active = build.op("And", outer, active) if outer else active
            results.append(self.evaluate(node.bodies[name], inputs[1:]))
        self._active = outer
        triples = zip(node.outputs, *results, strict=True)
        return [self._choose(_Batch(taken), a, b, value.shape) for value, a, b in triples]

    def _choose(self, condition: _Batch, first: Any, second: Any, old_shape: Shape) -> Any:
        if not isinstance(first, _Segments) or not isinstance(second, _Segments):
            return self._elementwise("Where", [condition, first, second], self.shape(old_shape), {})
        _expect(first.is_plain and second.is_plain and first.table is second.table)
        starts, ends = (
            a if a is b else self._elementwise("Where", [condition, a, b], (1,), {})
            for a, b in ((first.starts, second.starts), (first.ends, second.ends))
        )
        return _Segments(first.table, starts, ends)

    def _slice(self, node: Node, inputs: list[Any]) -> _Segments:
        table, starts, ends = inputs[:3]
        axes, steps = node.optional_input(3), node.optional_input(4)
        _expect(isinstance(table, Value) and node.operands[1].size == node.operands[2].size == 1)
        _expect((not axes or axes.scalar in (0, -table.rank)) and (not steps or steps.scalar == 1))
        return _Segments(table, starts, ends)

    def _on_segments(self, node: Node, inputs: list[Any]) -> _Segments | _Batch:
        name, build, (first, *rest) = node.op.name, self._build, inputs
        if name == "Gather":
            positions = rest[0]
            _expect(isinstance(first, Value) and node.attributes["axis"] % first.rank == 0)
            _expect(positions.table.rank == 1 and not positions.indices and not positions.weights)
            if positions.clamps:
                return replace(positions, table=first, indices=positions.table)
            _expect(positions.are_positions and positions.table.shape[0] == first.shape[0])
            return replace(positions, table=first, are_positions=False)
        _expect(isinstance(first, _Segments))
        if name == "Mul":
            _expect(isinstance(rest[0], _Segments) and first.table.rank == rest[0].table.rank)
            rows, weights = sorted(inputs, key=lambda each: set(each.table.shape[1:]) <= {1})
            _expect(weights.is_plain and set(weights.table.shape[1:]) <= {1})
            _expect(rows.clamps and not rows.weights)
            _expect(rows.starts is weights.starts and rows.ends is weights.ends)
            return replace(rows, weights=build.reshape(weights.table, weights.table.shape[:1]))
        x, result = node.operands[0], node.output
        if name in _REDUCTIONS:
            noop = node.attributes["noop_with_empty_axes"]
            _expect(x.dtype in FLOATS and reduced_axes(x, node.optional_input(1), noop) == (0,))
            return _Batch(self.stacked(self._reduce(first, name), self.shape(result.shape)))
        if name == "Cast" and x.dtype != result.dtype:
            _expect(first.is_plain)
            return replace(first, table=build.op(name, first.table, **node.attributes))
        _expect(
            (name == "Cast" or Trait.RESHAPE in node.op.traits) and x.shape[:1] == result.shape[:1]
        )
        shape = (first.table.shape[0], *self.shape(result.shape[1:]))
        return (
            first
            if x.shape == result.shape
            else replace(first, table=build.reshape(first.table, shape))
        )

    def _reduce(self, segments: _Segments, kind: str) -> _Batch:
        build, table = self._build, segments.table
        starts, ends = (
            build.cast(self.stacked(x, ()), I64) for x in (segments.starts, segments.ends)
        )
        if self._active:
            ends = build.op("Where", self._active, ends, starts)
        matrix = build.reshape(table, (table.shape[0], dim.product(table.shape[1:])))
        operands = matrix, starts, ends, segments.indices, segments.weights, segments.mask
        return _Batch(build.op("SegmentReduce", *operands, kind=kind, clamps=segments.clamps))

    def _filter(self, node: Node, inputs: list[Any]) -> list[Any]:
        """Convert `[j for j in range(start, end) if test(x[j])]`, which skips a padding index."""
        loop = Loop.of(node)
        counter = counters.find_counter(loop)
        _expect(counter and counter.is_tested_first and len(node.outputs) == len(loop.initial) == 2)
        assert counter
        j, listed = loop.state[counter.position], 1 - counter.position
        _expect(
            loop.trip_count.scalar == UNLIMITED_TRIP_COUNT and loop.initial[listed].shape == (0,)
        )
        condition, keeps = _conditional_append(loop.next_state[listed], loop.state[listed], j)
        test = replace(loop.body, outputs={"": condition})
        remove_dead_code(test)
        reads = test.users().get(j, [])
        _expect(reads and all(read.op.name == "Gather" and read.operands[1] is j for read in reads))
        lengths = {self.shape(read.operands[0].shape[:1]) for read in reads}
        used = {value for each in test.nodes for value in each.operands}
        arguments = dict(zip(test.inputs[1:], inputs[2:], strict=True))
        _expect(len(lengths) == 1 and used.isdisjoint([test.inputs[0], loop.state[listed]]))
        _expect(all(isinstance(arguments.get(value, value), Value) for value in used - {j}))
        positions = _Vectorizer(self._outer, lengths.pop()[0])
        positions._lengths = dict.fromkeys([*self._lengths, *loop.own_symbols])
        positions._has_extra_iterations = True
        arguments[j] = positions.iterations
        mask = positions.stacked(positions.evaluate(test, [None, *arguments.values()])[0], ())
        start = inputs[2 + counter.position]
        end = dict(zip(node.operands, inputs, strict=True)).get(counter.limit)
        mask = mask if keeps else self._build.op("Not", mask)
        end = end or self._constant(counter.limit)
        table = positions.iterations.values
        segments = _Segments(table, start, end, clamps=False, mask=mask, are_positions=True)
        last = self._elementwise("Max", [start, end], j.shape, {})
        return [last, segments] if listed else [segments, last]


def _conditional_append(result: Value, items: Value, item: Value) -> tuple[Value, bool]:
    """Match `Concat(items, item) if c else items`. Return c, and the c for which it appends."""
    node = counters.source_of(result).producer
    _expect(node and node.op.name == "IfThenElse" and len(node.outputs) == 1 and result.rank == 1)
    assert node
    outcomes = []
    for body in (node.bodies["then_branch"], node.bodies["else_branch"]):
        outer = dict(zip(body.inputs, map(counters.source_of, node.operands[1:]), strict=True))
        (value,) = map(counters.source_of, body.outputs.values())
        is_concat = value.producer and value.producer.op.name == "Concat"
        parts = value.producer.operands if value.producer and is_concat else [value]
        outcomes.append([outer.get(counters.source_of(part)) for part in parts])
    _expect(outcomes in ([[items, item], [items]], [[items], [items, item]]))
    return node.operands[0], len(outcomes[0]) == 2


def _reduces_segments(graph: Graph) -> bool:
    """Whether a body has a reduction over a length that depends on data."""
    return any(
        (node.op.name in _REDUCTIONS and dim.symbols_of(node.operands[0].shape[:1]))
        or any(map(_reduces_segments, node.bodies.values()))
        for node in graph.nodes
    )


class _LoopVectorizer(Retracer):
    @staticmethod
    def wants(node: Node) -> bool:
        if node.op.name != "WhileLoop":
            return False
        loop = Loop.of(node)
        is_counted = counters.fixed_trip_count(loop) is not None
        return is_counted and not loop.initial and _reduces_segments(loop.body)

    def convert(self, node: Node, inputs: list[Any]) -> list[Any]:
        if self.wants(node):
            graph, loop = self.build.graph, Loop.of(node)
            first, requirements = len(self.build.nodes), dict(graph.requirements)
            try:
                body = _Vectorizer(self, self.size(counters.fixed_trip_count(loop) or 0))
                _, *rows = body.evaluate(loop.body, [body.iterations, *inputs[2:]])
                _expect(any(new.op.name == "SegmentReduce" for new in self.build.nodes[first:]))
                _expect(not node.new_symbols)
                pairs = zip(rows, node.outputs, strict=True)
                return [body.stacked(row, body.shape(old.shape[1:])) for row, old in pairs]
            except Error:
                del self.build.nodes[first:]
                graph.requirements = requirements
        return super().convert(node, inputs)


def vectorize_loops(graph: Graph) -> None:
    retrace(graph, _LoopVectorizer)
