"""Replace the sequences whose items have a known rank by tensors, which kernels can take.

A sequence stays in pieces until it is read. So a branch or a loop that only appends to one returns
just the new items, and the old ones are not copied.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self

from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import COMPLEX, STRINGS
from emery.base.errors import LimitError, UnsupportedOperatorError
from emery.base.locks import cached_property
from emery.base.types import PartialTensorType, SequenceOf
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.subgraphs import Subgraph
from emery.ops.assertions import check_range
from emery.ops.terms import Term
from emery.passes.control_flow import appends, packing
from emery.passes.control_flow.packing import Layout, Packed, Piece
from emery.passes.control_flow.retracing import Loop, Retracer, retrace

# A sequence that is read after each of many appends is joined each time, in a quadratic number of
# steps. It stays a list once the pieces joined are this many more than twice the values so far.
_SPARE_PIECES = 500


@dataclass(frozen=True, eq=False)
class _Items:
    """What stands for a sequence. Only an empty one may lack a layout.

    `boxed` is the same sequence as a list, if a node makes that directly.
    """

    layout: Layout | None
    pieces: tuple[Piece, ...] = ()
    boxed: Value | None = None
    _packed: dict[GraphBuilder, Packed] = field(default_factory=dict)

    @cached_property
    def length(self) -> Size:
        return dim.total(piece.length if isinstance(piece, Packed) else 1 for piece in self.pieces)

    def pack(self, build: GraphBuilder) -> Packed:
        assert self.layout
        if build not in self._packed:
            self._packed[build] = packing.join(build, self.layout, self.pieces)
        return self._packed[build]

    def head_and_tail(self) -> list["_Items"]:
        """Split off a first piece of several items, which may be all that a loop has appended."""
        if len(self.pieces) < 2 or not isinstance(self.pieces[0], Packed):
            return [self]
        return [_Items(self.layout, self.pieces[:1]), _Items(self.layout, self.pieces[1:])]


def _box(build: GraphBuilder, item: Any) -> Value:
    if not isinstance(item, _Items):
        return item
    return item.boxed or packing.unpack(build, item.pack(build))


def _pieces(item: Any) -> tuple[Piece, ...]:
    if not isinstance(item, _Items):
        raise UnsupportedOperatorError("a body returns a sequence that is not packed")
    return item.pieces


def _is_sequence(item: Any) -> bool:
    return isinstance(item, Value) and isinstance(item.boxed, SequenceOf)


def _take_packed(build: GraphBuilder, layout: Layout, tensors: Iterator[Value]) -> Packed:
    """Take a sequence's rows and any sizes from the results of a node."""
    return Packed.of(build, layout, next(tensors), next(tensors) if layout.ragged_axes else None)


class _Role(Enum):
    """How a loop carries a value."""

    AS_IT_IS = auto()
    PACKED = auto()  # The body reads the sequence.
    APPENDED = auto()  # Only the new items are carried.
    SCANNED = auto()  # Each iteration adds as many items of one shape, which is a scan output.


class _SequencePacker(Retracer):
    def __init__(self, build: GraphBuilder, outer: Self | None = None) -> None:
        super().__init__(build, outer)
        self._pieces_left = _SPARE_PIECES
        self._read: set[_Items] = set()

    @staticmethod
    def wants(node: Node) -> bool:
        return any(map(_is_sequence, node.outputs))

    def convert(self, node: Node, inputs: list[Any]) -> list[Any]:
        # A node that reads a list runs in NumPy anyway, where its results are cheapest as lists.
        packs = not any(map(_is_sequence, inputs))
        self._pieces_left += 2 * len(node.outputs)
        if node.op.name in ("IfThenElse", "WhileLoop"):
            is_loop = node.op.name == "WhileLoop"
            packs = packs and not (is_loop and self._is_faster_with_lists(Loop.of(node)))
            inputs = inputs if packs else [_box(self.build, item) for item in inputs]
            return (self._loop if is_loop else self._branch)(node, inputs, packs)
        if packs and (result := self._convert_operator(node, inputs)):
            return [result]
        return super().convert(node, [_box(self.build, item) for item in inputs])

    def _layout(self, old: Value) -> Layout | None:
        """The layout for an old value, if it is a sequence that can be packed."""
        match old.boxed:
            case SequenceOf(PartialTensorType(dtype, tuple(axes))) if (
                dtype not in STRINGS | COMPLEX
            ):
                return Layout(dtype, tuple(None if n is None else self.size(n) for n in axes))
        return None

    def _is_faster_with_lists(self, loop: Loop) -> bool:
        """Whether each iteration would copy a sequence of large items."""
        for position, layout in enumerate(map(self._layout, loop.state)):
            if layout and not appends.keeps_items(loop, position):
                item_bytes = dim.product(layout.row_shape) * layout.dtype.itemsize
                if layout.ragged_axes or not dim.always_at_most(
                    item_bytes, tuning.MAX_SPLICED_ITEM_BYTES
                ):
                    return True
        return False

    def _count_read(self, items: _Items) -> None:
        if items not in self._read:
            self._read.add(items)
            self._pieces_left -= len(items.pieces)
        if self._pieces_left < 0:
            raise LimitError("a sequence is read after too many of its appends")

    def _convert_operator(self, node: Node, inputs: list[Any]) -> Value | _Items | None:
        build, layout, name = self.build, self._layout(node.output), node.op.name
        first, *rest = inputs or [None]
        if name in ("SequenceEmpty", "UntypedSequenceEmpty"):
            return _Items(None, (), super().convert(node, inputs)[0])
        if name == "SequenceConstruct" and layout:
            return _Items(layout, tuple(inputs), super().convert(node, inputs)[0])
        if name == "SplitToSequence" and layout:
            packed = packing.split(build, first, rest[0] if rest else None, **node.attributes)
            return _Items(
                packed.layout, (packed,), build.node(name, inputs, node.attributes).output
            )
        if not isinstance(first, _Items):
            return None
        if name == "Identity":
            return first
        if name == "SequenceInsert" and layout and len(rest) == 1:
            return _Items(layout, (*first.pieces, *rest))
        self._count_read(first)
        if name == "SequenceLength":
            return build.size(first.length)
        if not first.layout:
            return None
        if name == "ConcatFromSequence":
            return packing.concatenate(build, first.pack(build), **node.attributes)
        if name == "SequenceAt":
            return self._item_at(first, rest[0])
        if name == "SequenceInsert" and layout:
            return self._splice(layout, first.pack(build), rest[1], rest[:1])
        if name == "SequenceErase" and layout:
            return self._splice(layout, first.pack(build), rest[0] if rest else build.size(-1), [])
        return None

    def _position(self, count: Size, position: Value, allows_end: bool = False) -> Term:
        """Check a position, and return it as a scalar that is not negative."""
        build, message = self.build, "position {} is outside a sequence of {} items"
        last, scalar = count if allows_end else count - 1, build.reshape(position, ())
        given = Term(build, check_range(build, scalar, -count, last, message, count))
        return (given < 0).where(given + build.size(count), given)

    def _parts(self, items: _Items) -> list[_Items]:
        """The parts to pack apart. Inside a loop, joining them would copy all in each iteration."""
        return items.head_and_tail() if self.outer else [items]

    def _item_at(self, items: _Items, given: Value) -> Value:
        build, position = self.build, self._position(items.length, given).value
        if len(parts := self._parts(items)) == 1:
            return packing.item_at(build, items.pack(build), position)

        def reader(part: _Items, start: Size) -> Subgraph:
            return lambda inner, _: [
                packing.item_at(
                    inner, part.pack(inner), inner.op("Sub", position, inner.size(start))
                )
            ]

        head, tail = parts
        branches = {"then_branch": reader(head, 0), "else_branch": reader(tail, head.length)}
        return build.op("If", build.op("Less", position, build.size(head.length)), **branches)

    def _splice(self, layout: Layout, packed: Packed, position: Value, new: list[Value]) -> _Items:
        """Insert the `new` item at a position, or erase the one there if there is none."""
        build, count = self.build, self.build.sizes([packed.length])
        cut = self._position(packed.length, position, allows_end=bool(new)).reshape(1)
        before = packing.items_between(build, packed, build.sizes([0]), cut.value)
        after = packing.items_between(build, packed, (cut if new else cut + 1).value, count)
        return _Items(layout, (before, *new, after))

    def _branch(self, node: Node, inputs: list[Any], packs: bool) -> list[Any]:
        layouts = [self._layout(value) if packs else None for value in node.outputs]
        bases = [
            appends.extended_operand(node, i) if each else None for i, each in enumerate(layouts)
        ]
        prefixes = [() if base is None else _pieces(inputs[base]) for base in bases]

        def finish(inner: GraphBuilder, results: list[Any]) -> list[Value]:
            tensors = []
            for result, layout, prefix in zip(results, layouts, prefixes, strict=True):
                if layout:
                    added = packing.join(inner, layout, _pieces(result)[len(prefix) :])
                    tensors += added.tensors[:2]
                else:
                    tensors.append(_box(inner, result))
            return tensors

        tensors = iter(self.add_if(node, inputs[0], inputs[1:], finish))
        return [
            _Items(layout, (*prefix, _take_packed(self.build, layout, tensors)))
            if layout
            else next(tensors)
            for layout, prefix in zip(layouts, prefixes, strict=True)
        ]

    def _loop(self, node: Node, inputs: list[Any], packs: bool) -> list[Any]:
        build, loop = self.build, Loop.of(node)
        carried = len(loop.initial)
        layouts: list[Any] = [self._layout(value) if packs else None for value in loop.state]
        roles = [_role(loop, position, layout) for position, layout in enumerate(layouts)]
        # A captured sequence is packed once, and not in each iteration.
        captures = [
            _Items(item.layout, tuple(part.pack(build) for part in self._parts(item)), item.boxed)
            if isinstance(item, _Items) and item.layout
            else item
            for item in inputs[2 + carried :]
        ]
        initial: list[list[Value]] = []
        for item, layout, role in zip(inputs[2:], layouts, roles, strict=False):
            if role is _Role.AS_IT_IS:
                initial.append([_box(build, item)])
            elif role is _Role.PACKED:
                initial.append(packing.join(build, layout, _pieces(item)).tensors)
            else:
                empty = packing.join(build, layout, []).tensors
                initial.append(empty[:2] if role is _Role.APPENDED else [])

        def regroup(tensors: Iterator[Value]) -> list[list[Value]]:
            return [[next(tensors) for _ in group] for group in initial]

        def iterate(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
            groups = regroup(iter(parameters[2:]))
            state = [
                group[0]
                if role is _Role.AS_IT_IS
                else _Items(layout, (Packed(layout, *group),) if role is _Role.PACKED else ())
                for group, layout, role in zip(groups, layouts, roles, strict=True)
            ]
            condition, *results = self.iterate(node, inner, [parameters[0], *state, *captures])
            next_state: list[Value] = []
            scanned: list[Value] = []
            for result, group, layout, role in zip(results, groups, layouts, roles, strict=False):
                if role is _Role.AS_IT_IS:
                    next_state.append(_box(inner, result))
                    continue
                tensors = packing.join(inner, layout, _pieces(result)).tensors
                if role is _Role.APPENDED:
                    pairs = zip(group, tensors, strict=False)
                    tensors = [inner.op("Concat", *pair, axis=0) for pair in pairs]
                (scanned if role is _Role.SCANNED else next_state).extend(tensors)
            return [condition, *next_state, *scanned, *results[carried:]]

        flat = [tensor for group in initial for tensor in group]
        tensors = iter(self.add_loop(inputs[0], inputs[1], flat, iterate))
        final: list[Any] = []
        for item, group, layout, role in zip(
            inputs[2:], regroup(tensors), layouts, roles, strict=False
        ):
            if role is _Role.AS_IT_IS:
                final += group
            elif role is _Role.PACKED:
                final.append(_Items(layout, (Packed(layout, *group),)))
            else:
                if role is _Role.SCANNED:
                    stack = next(tensors)
                    group.append(
                        build.reshape(stack, (dim.product(stack.shape[:2]), *layout.row_shape))
                    )
                final.append(_Items(layout, (*_pieces(item), Packed.of(build, layout, *group))))
        return [*final, *tensors]


def _role(loop: Loop, position: int, layout: Layout | None) -> _Role:
    if not layout:
        return _Role.AS_IT_IS
    if not appends.only_appends(loop, position):
        return _Role.PACKED
    is_regular = not layout.ragged_axes and appends.appends_unconditionally(loop, position)
    return _Role.SCANNED if is_regular else _Role.APPENDED


def pack_sequences(graph: Graph) -> None:
    retrace(graph, _SequencePacker, _box)
