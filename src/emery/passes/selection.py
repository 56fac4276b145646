"""Compute only the positions that are read, such as a classifier's first token or the last logits.

    f(x)[:, i] -> f(x[:, i])

A sweep from the outputs finds the values of which all consumers need the same few positions. Their
nodes then compute only those, and the selection moves to the operands where that ends.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import INTEGERS
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import remove_dead_code
from emery.ops.axis_mixing import mixed_axes, result_axis
from emery.ops.low_precision import MATMULS
from emery.ops.movement import AxisSlice, axis_slices

# Bounds cannot tell that x[-1:] is short, so lengths are judged with each symbol this large.
_LONG_SIZE = 4096
# Besides elementwise operators and reductions. None of these can fail on the data that is skipped.
_POSITIONWISE = {
    *("Softmax", "LogSoftmax", "LayerNormalization", "RMSNorm", "Transpose", "Concat", *MATMULS)
}


@dataclass(frozen=True)
class _Selection:
    """Some positions of an axis of `size`, and the origins of the node that selects them.

    With `is_checked`, the start is a Gather's index, which may be negative or outside the axis.
    """

    size: Size
    positions: AxisSlice
    is_checked: bool
    origins: tuple[str, ...] = field(compare=False)


class _Demand(NamedTuple):
    """A selection on an axis of a value. The axis holds `repeats` of the selection's, in turn."""

    selection: _Selection
    axis: int
    repeats: Size = 1

    def resize(self, shape: Shape, *sizes: Size) -> Shape:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])

    def selected_shape(self, shape: Shape) -> Shape:
        return self.resize(shape, self.repeats * self.selection.positions.length)


# For each input of a node, what it needs of it. None is the whole.
_Needs = list[_Demand | None]


def keep_last_position(graph: Graph, output: str) -> None:
    """Slice an output, such as a decoder's logits, to the last position of its axis 1."""
    builder, whole = GraphBuilder(graph), graph.outputs[output]
    with builder.requirements_for("Slice") as context:
        context.require_at_least(whole.shape[1], 1, "the sequence length and its minimum")
    graph.outputs[output] = builder.op("UncheckedSlice", whole, [whole.shape[1] - 1, 1], axis=1)


def hoist_selections(graph: Graph) -> None:
    """Move each selection of a few positions as early as it can go, if that shrinks a product."""
    if not any(map(_selected_by, graph.nodes)):
        return
    demands: dict[Value, _Demand | None] = dict.fromkeys(graph.outputs.values())
    needs: dict[Node, _Needs] = {}
    narrowed: dict[Node, _Demand] = {}
    for node in reversed(graph.nodes):
        demand = demands.get(node.output) if len(node.outputs) == 1 else None
        if demand and (found := _needs_for(node, demand)) and any(found):
            needs[node], narrowed[node] = found, demand
        elif selected := _selected_by(node):
            needs[node] = [selected, *[None] * (len(node.inputs) - 1)]
        for index, value in enumerate(node.inputs):
            need = needs[node][index] if node in needs else None
            if value:
                demands[value] = need if demands.get(value, need) == need else None
    gainful = {demand.selection for n, demand in narrowed.items() if n.op.name in MATMULS}
    if gainful:
        moved = {
            n: each for n, each in needs.items() if any(x and x.selection in gainful for x in each)
        }
        _rebuild(graph, moved, narrowed)


def _selected_by(node: Node) -> _Demand | None:
    """What a node selects of its first operand, if it is a few known positions of one axis."""
    if node.op.name not in ("Gather", "Slice", "UncheckedSlice") or node.new_symbols:
        return None
    x, parameter = node.operands[:2]
    if x.known is not None or not dim.always_at_most(parameter.size, max(x.rank, 2)):
        return None
    if not (sizes := parameter.sizes):
        return None
    if node.op.name == "Slice":
        slices = axis_slices(node.inputs) or ()
        changed = [axis for axis, part in enumerate(slices) if part != (0, 1, x.shape[axis])]
        if len(changed) != 1:
            return None
        axis, positions = changed[0], slices[changed[0]]
    elif node.op.name == "UncheckedSlice":
        axis, positions = (
            node.attributes["axis"],
            AxisSlice(sizes[0], node.attributes["step"], sizes[1]),
        )
    elif len(sizes) == 1:
        axis, positions = node.attributes["axis"], AxisSlice(sizes[0], 1, 1)
    else:
        return None
    size, is_checked = x.shape[axis], node.op.name == "Gather"
    if is_checked and isinstance(size, int):
        if not isinstance(index := positions.start, int) or not -size <= index < size:
            return None
        positions, is_checked = AxisSlice(index % size, 1, 1), False
    long = dict.fromkeys(dim.symbols_of([size, positions.length]), _LONG_SIZE)
    length = dim.evaluate(positions.length, long)
    if not 0 < length <= tuning.MAX_HOISTED_POSITIONS or length >= dim.evaluate(size, long):
        return None
    return _Demand(_Selection(size, positions, is_checked, node.origins), axis % x.rank)


def _needs_for(node: Node, demand: _Demand) -> _Needs | None:
    """What a node needs to compute only the positions in `demand`, or None if it cannot."""
    name, result = node.op.name, node.output
    if node.new_symbols or result.boxed or result.known is not None:
        return None
    if name in ("Reshape", "Slice"):
        first = _before_reshape(node, demand) if name == "Reshape" else _before_slice(node, demand)
        return [first, *[None] * (len(node.inputs) - 1)]
    if not _is_positionwise(node, demand.axis):
        return None
    needs: _Needs = [None] * len(node.inputs)
    for index, value in enumerate(node.inputs):
        if not value or (mixed := mixed_axes(node, index)) is None:
            continue
        for axis in set(range(value.rank)) - mixed:
            if value.shape[axis] != 1 and result_axis(node, index, axis, result) == demand.axis:
                if value.shape[axis] != result.shape[demand.axis]:
                    return None  # It may be broadcast or not, depending on the symbols.
                needs[index] = demand._replace(axis=axis)
    return needs


def _is_positionwise(node: Node, axis: int) -> bool:
    """Whether a node can skip positions of its result's axis, with no error going unseen."""
    name, traits = node.op.name, node.op.traits
    if not node.op.is_pure or any(value.dtype.hasobject for value in node.operands):
        return False
    if name in MATMULS:  # Weights stay whole, so that they are packed from their file.
        a, b = node.operands[:2]
        is_batched = name != "BlockQuantizedMatMul" and b.is_constant and b.rank > 2
        return min(a.rank, b.rank) > 1 and axis < node.output.rank - 1 and not is_batched
    if Trait.ELEMENTWISE in traits:
        return name not in ("Div", "Mod", "Pow") or node.output.dtype not in INTEGERS
    return name in _POSITIONWISE or Trait.REDUCTION in traits


def _before_reshape(node: Node, demand: _Demand) -> _Demand | None:
    """Find the selection's axis in a Reshape's operand, where it may be merged with outer ones."""
    source, result = node.operands[0].shape, node.output.shape
    outer, inner = (*result[: demand.axis], demand.repeats), result[demand.axis + 1 :]
    options = [dim.product(outer[first:]) for first in range(len(outer), -1, -1)]
    for axis, size in enumerate(source):
        for repeats in options if dim.product(source[axis + 1 :]) == dim.product(inner) else ():
            fits = dim.product((*source[:axis], repeats)) == dim.product(outer)
            if fits and size == repeats * demand.selection.size:
                return _Demand(demand.selection, axis, repeats)
    return None


def _before_slice(node: Node, demand: _Demand) -> _Demand | None:
    """Pass through a Slice that does not name the selection's axis, as RoPE's does not."""
    axes, rank = node.optional_input(3), node.output.rank
    if not axes or axes.array is None:
        return None
    return None if demand.axis in axes.array % rank else demand


def _rebuild(graph: Graph, needs: dict[Node, _Needs], narrowed: dict[Node, _Demand]) -> None:
    """Give the nodes in `needs` their selected operands. Those not `narrowed` did the selecting."""
    builder = GraphBuilder(graph)
    builder.nodes = []
    selected: dict[tuple[Value, _Demand], Value] = {}
    replaced: dict[Value, Value] = {}

    def select(value: Value, demand: _Demand) -> Value:
        if (value, demand) not in selected:
            selected[value, demand] = _select(builder, replaced.get(value, value), demand)
        return selected[value, demand]

    for node in graph.nodes:
        if node not in needs:
            node.inputs = [value and replaced.get(value, value) for value in node.inputs]
            builder.nodes.append(node)
            continue
        inputs = [
            value and (select(value, need) if need else replaced.get(value, value))
            for value, need in zip(node.inputs, needs[node], strict=True)
        ]
        new, result, demand = replace(node, inputs=inputs), node.output, narrowed.get(node)
        shape = demand.selected_shape(result.shape) if demand else result.shape
        if not demand or node.op.name == "Reshape":
            builder.origins = node.origins
            part = builder.reshape(new.operands[0], shape)
        else:
            new.outputs = [part := Value(result.name, result.dtype, shape, producer=new)]
            builder.nodes.append(new)
        if demand:
            selected[result, demand] = part
        else:
            replaced[result] = part
    graph.nodes = builder.nodes
    graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
    remove_dead_code(graph)


def _select(builder: GraphBuilder, x: Value, demand: _Demand) -> Value:
    """Select positions of a value that is computed whole. A Gather still checks its index."""
    selection, axis, repeats = demand
    start, step, length = selection.positions
    builder.origins, shape = selection.origins, demand.selected_shape(x.shape)
    if repeats != 1:
        x, axis = builder.reshape(x, demand.resize(x.shape, repeats, selection.size)), axis + 1
    if selection.is_checked:
        x = builder.op("Gather", x, [start], axis=axis)
    else:
        x = builder.op("UncheckedSlice", x, [start, length], axis=axis, step=step)
    return x if repeats == 1 else builder.reshape(x, shape)
