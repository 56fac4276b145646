"""Prove that a graph keeps the rows of a batch apart, so that unrelated rows can share a call.

The proof follows the batch axis forwards from the inputs. Each value is *shared* (the same for all
rows, whatever their number), or has the rows along one of its axes, or is past an obstacle.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from emery.base import dim, tuning
from emery.base.dim import Size
from emery.executable.model import RowAnalysis
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import producer_skipping
from emery.ops.axis_mixing import mixed_axes, result_axis
from emery.ops.lookup import MISSING
from emery.ops.movement import axis_slices, pad_amounts
from emery.passes.symbolic_sizes import sizes_in


class _Rows(NamedTuple):
    """An axis that would reshape to [outer, rows, inner], as when heads merge with the batch."""

    axis: int
    outer: Size = 1
    inner: Size = 1


_Obstacle = str  # It names what defeats the proof for a value.
_State = _Rows | _Obstacle | None  # None is for a shared value.


def analyze_rows(graph: Graph) -> RowAnalysis:
    """Analyze a graph as it was read, taking the first axis of its inputs for the batch."""
    first_sizes = {x.shape[0] if x.shape else None for x in graph.inputs}
    count = first_sizes.pop() if len(first_sizes) == 1 else None
    obstacle = _find_obstacle(graph, count) if count else "the shape of the inputs"
    return RowAnalysis(obstacle, _typical_bytes(graph, count or 1))


def _find_obstacle(graph: Graph, count: Size) -> _Obstacle | None:
    proof = _Proof(count)
    states = proof.follow(graph, [_Rows(0)] * len(graph.inputs))
    for (name, value), state in zip(graph.outputs.items(), states, strict=True):
        if isinstance(state, _Obstacle):
            return state
        is_copied = not state and value.shape[:1] == (count,) and _is_uniform(value, 0)
        if state != _Rows(0) and not is_copied:
            return f"the shape of output {name!r}"
    return None


def _typical_bytes(graph: Graph, count: Size) -> int:
    """Estimate the bytes that one row takes, in the inputs and in all that is computed of them."""
    computed = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        if any(value in computed for value in node.operands):
            computed |= dict.fromkeys(node.outputs)
    shapes = {value.shape for value in computed}
    symbols = dim.symbols_of(size for shape in shapes for size in shape)
    typical = dict.fromkeys(symbols, tuning.TYPICAL_ROW_AXIS) | {str(count): 1}
    total = sum(value.dtype.itemsize * _estimate(value.size, typical) for value in computed)
    return max(total // _estimate(count, typical), 1)


def _estimate(size: Size, symbols: dict[str, int]) -> int:
    try:
        return max(dim.evaluate(size, symbols), 1)
    except ArithmeticError:  # These values of the symbols need not be valid ones.
        return 1


def _is_uniform(value: Value, axis: int) -> bool:
    """Whether a shared value is the same at every position of an axis."""
    while value.shape[axis] != 1:
        if (array := value.array) is not None:
            return not array.size or bool((array == array.take([0], axis)).all())
        if not (node := value.producer) or node.op.name not in ("Expand", "Tile", "Cast"):
            return False
        axis -= value.rank - node.operands[0].rank
        value = node.operands[0]
        if axis < 0:
            break
    return True


class _Proof:
    """The state of each value, for a batch of `count` rows."""

    def __init__(self, count: Size) -> None:
        self._count = count
        self._states: dict[Value, _State] = {}
        # The symbols that depend on the batch: its size, and sizes that come from its data.
        self._batch_symbols = dim.symbols_of([count])
        self._rules: dict[str, Callable[[Node], _State]] = {
            "Expand": self._repeat,
            "Tile": self._repeat,
            "Slice": self._slice,
            "Pad": self._pad,
            "CountNGrams": self._count_ngrams,
            "StringNormalizer": self._same_axis,
            "ml:ZipMap": self._same_axis,
        }

    def follow(self, graph: Graph, inputs: Sequence[_State]) -> list[_State]:
        """Return the states of a graph's outputs, given those of its inputs."""
        for value, state in zip(graph.inputs, inputs, strict=True):
            self._states[value] = self._checked(state, value, f"input {value.name!r}")
        for node in graph.nodes:
            if node.new_symbols and any(map(self._state, node.operands)):
                self._batch_symbols.update(node.new_symbols)
            for value, state in zip(node.outputs, self._results(node), strict=True):
                self._states[value] = self._checked(state, value, repr(node))
        return list(map(self._state, graph.outputs.values()))

    def _state(self, value: Value) -> _State:
        if value.known is None:
            return self._states.get(value)
        return f"the batch size in {value.name!r}" if self._varies(sizes_in(value)) else None

    def _varies(self, sizes: Iterable[Size]) -> bool:
        return not self._batch_symbols.isdisjoint(dim.symbols_of(sizes))

    def _checked(self, state: _State, value: Value, obstacle: _Obstacle) -> _State:
        """Check that a value's shape agrees with its state, and depends on the batch no further."""
        if isinstance(state, _Obstacle) or value.boxed:
            return state
        others = list(value.shape)
        if state and others.pop(state.axis) != state.outer * self._count * state.inner:
            return obstacle
        return obstacle if self._varies([*others, *(state or ())]) else state

    def _results(self, node: Node) -> list[_State]:
        if node.op.name == "IfThenElse":
            return self._branches(node)
        if not node.op.is_pure:
            return [repr(node)] * len(node.outputs)
        if Trait.RESHAPE in node.op.traits:
            return [self._reshape(node)]
        if rule := self._rules.get(node.op.name):
            return [rule(node)]
        return [self._through_axes(node, result) for result in node.outputs]

    def _through_axes(self, node: Node, result: Value) -> _State:
        """Follow the rows through an operator by the axes that it mixes."""
        inputs = {index: (x, self._state(x)) for index, x in enumerate(node.inputs) if x}
        if obstacle := self._obstacle_in(node.operands):
            return obstacle
        found = set()
        for index, (_, state) in inputs.items():
            if isinstance(state, _Rows):
                if (mixed := mixed_axes(node, index)) is None or state.axis in mixed:
                    return repr(node)
                found.add(state._replace(axis=result_axis(node, index, state.axis, result)))
        if len(found) != 1:  # Rows along two axes pair each row with every other.
            return repr(node) if found else None
        (rows,) = found
        for index, shared in ((i, value) for i, (value, state) in inputs.items() if not state):
            for axis in set(range(shared.rank)).difference(mixed_axes(node, index) or ()):
                is_aligned = result_axis(node, index, axis, result) == rows.axis
                if is_aligned and not _is_uniform(shared, axis):  # It differs between positions.
                    return repr(node)
        return rows

    def _obstacle_in(self, values: Iterable[Value]) -> _Obstacle | None:
        return next((s for s in map(self._state, values) if isinstance(s, _Obstacle)), None)

    def _same_axis(self, node: Node) -> _State:
        """The rule for an operator that keeps the first axis, and mixes at most the others."""
        state = self._state(node.operands[0])
        is_one_map = node.output.boxed and node.operands[0].rank < 2
        return repr(node) if isinstance(state, _Rows) and (state.axis or is_one_map) else state

    def _reshape(self, node: Node) -> _State:
        """Find the axis that holds the rows now. Only the shapes matter, not their source."""
        x, shape = node.operands[0], node.output.shape
        if not isinstance(rows := self._state(x), _Rows) or x.boxed:
            return rows
        before = rows.outer * dim.product(x.shape[: rows.axis])
        for axis, size in enumerate(shape):
            outer = dim.exact_quotient(before, dim.product(shape[:axis]))
            if outer and (inner := dim.exact_quotient(size, outer * self._count)):
                return _Rows(axis, outer, inner)
        return repr(node)

    def _repeat(self, node: Node) -> _State:
        """The rule for Expand and Tile, which may also give every row a copy of a shared value."""
        x, result = node.operands[0], node.output
        state, added = self._state(x), result.rank - x.rank
        if state:
            return state._replace(axis=state.axis + added) if isinstance(state, _Rows) else state
        for axis, (period, size) in enumerate(
            zip((1,) * added + x.shape, result.shape, strict=True)
        ):
            is_batch = self._varies([size]) or (axis, size) == (0, self._count)
            if is_batch and (repeats := dim.exact_quotient(size, self._count * period)):
                return _Rows(axis, inner=repeats * period)
        return None

    def _slice(self, node: Node) -> _State:
        if (slices := axis_slices(node.inputs)) is None:
            return self._through_axes(node, node.output)
        changes = [(start, step - 1) for start, step, _ in slices]
        return self._with_other_axes_changed(node, changes)

    def _pad(self, node: Node) -> _State:
        amounts = pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
        if amounts is None or ((fill := node.optional_input(2)) and self._state(fill)):
            return self._through_axes(node, node.output)
        return self._with_other_axes_changed(node, amounts)

    def _with_other_axes_changed(self, node: Node, changes: Sequence[tuple[Size, Size]]) -> _State:
        """The rule for an operator that leaves an axis in place where its `changes` are zeros."""
        if isinstance(state := self._state(node.operands[0]), _Obstacle):
            return state
        moves_rows = state and changes[state.axis] != (0, 0)
        sizes = (size for change in changes for size in change)
        return repr(node) if moves_rows or self._varies(sizes) else state

    def _count_ngrams(self, node: Node) -> _State:
        """A Tokenizer pads its rows to the longest. That is harmless if no n-gram has the pad."""
        lookup = node.operands[0].producer
        if lookup and lookup.op.name == "Lookup":
            tokens = lookup.operands[0]
            source = producer_skipping(tokens, lambda step: Trait.RESHAPE in step.op.traits)
            if (
                source
                and source.op.name == "microsoft:Tokenizer"
                and not source.attributes["mark"]
                and tokens.shape == (source.operands[0].size, source.output.shape[-1])
                and _is_unknown_token(source.attributes["pad_value"], lookup)
                and self._state(source.operands[0]) == _Rows(0)
            ):
                return _Rows(0)
        return self._through_axes(node, node.output)

    def _branches(self, node: Node) -> list[_State]:
        """If all rows take the same branch, a result is in the state that both branches give it."""
        obstacle = repr(node)
        condition, *captured = map(self._state, node.operands)
        if condition:
            return [obstacle] * len(node.outputs)
        outcomes = [self.follow(body, captured) for body in node.bodies.values()]
        return [a if a == b else obstacle for a, b in zip(*outcomes, strict=True)]


def _is_unknown_token(token: str, lookup: Node) -> bool:
    (index,) = lookup.op.evaluate(np.array([token], object), **lookup.attributes)
    return bool(index == MISSING)
