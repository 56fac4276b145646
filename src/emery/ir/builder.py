"""Add nodes to a graph, inferring each result's type and, where possible, its elements."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Shape, Size, Symbolic
from emery.base.dtypes import I64, OBJECT
from emery.base.errors import LimitError, ModelError, error_context
from emery.base.types import MAX_RANK
from emery.ir.graph import MAX_AXIS_SIZE, Graph, Node, Value, bytes_of
from emery.ir.inference import InferenceContext
from emery.ir.operator import Operator

# Results this small (shapes, axes, pads) are evaluated at once; larger ones by constant folding.
MAX_TRACKED_ELEMENTS = 4 * MAX_RANK

# A list is a vector of sizes. A number is a constant with the dtype of the last `Value` operand.
Operand = Value | list[Any] | float | None


class _GeneratedName(str):
    """A name that the builder made up. A prefix could not mark it: files may use any name."""


class GraphBuilder:
    """Appends nodes to a graph. Each new node gets the builder's current `origins`.

    `is_branch` says that the graph is in a branch, which may run only for certain sizes.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.origins: tuple[str, ...] = ()
        self.is_branch = False

    def constant(self, elements: Any, dtype: np.dtype | None = None, name: str = "") -> Value:
        array = np.asarray(elements, dtype)
        return Value(name or self.new_name(), array.dtype, array.shape, array)

    def size(self, size: Size) -> Value:
        """Make a constant integer, which may be symbolic."""
        return Value(self.new_name(), I64, (), _to_numbers(np.array(size, dtype=OBJECT), I64))

    def sizes(self, sizes: Sequence[Size]) -> Value:
        """Make a constant vector of integers, any of which may be symbolic."""
        known = _to_numbers(np.array(sizes, dtype=OBJECT), I64)
        return Value(self.new_name(), I64, known.shape, known)

    def op(self, name: str, /, *inputs: Operand, **attributes: Any) -> Value:
        """Apply an operator and return its first result."""
        return self.apply(name, inputs, attributes)[0]

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        return self.op("Reshape", value, self.sizes(shape), allowzero=1)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return self.op("Transpose", value, perm=tuple(order))

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=dtype)

    def slice(self, value: Value, axis: int, start: Size, end: Size) -> Value:
        return self.op("Slice", value, [start], [end], [axis])

    def full(self, number: float, dtype: np.dtype, shape: Sequence[Size]) -> Value:
        """Make a tensor that is filled with one number."""
        return self.op("Expand", self.constant(number, dtype), list(shape))

    def apply(
        self, name: str, operands: Sequence[Operand], attributes: Mapping[str, Any]
    ) -> list[Value]:
        """Apply an operator, or its decomposition if it has one, and return all of its results."""
        op, inputs = self.graph.operators[name], self._to_values(operands)
        if op.expand:
            with error_context(Node(op, inputs, {}, self.origins)):
                results = op.expand(self, *inputs, **op.bind(inputs, attributes))
            if results is not None:
                return [results] if isinstance(results, Value) else list(results)
        return self._add_node(op, inputs, attributes).outputs

    def node(self, name: str, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Node:
        """Add exactly one node, without expanding its operator, and infer its results' types."""
        return self._add_node(self.graph.operators[name], self._to_values(operands), attributes)

    def _add_node(
        self, op: Operator, inputs: list[Value | None], attributes: Mapping[str, Any]
    ) -> Node:
        node = Node(op, inputs, {}, self.origins)
        context = self.inference_context(node)
        self._budget_for_weights(inputs)
        with error_context(node):
            node.attributes = node.op.bind(inputs, attributes)
            types: Any = node.op.infer(context, *inputs, **node.attributes)
            for type_ in types if isinstance(types, list) else [types]:
                value = Value.of(self.new_name(), context.resolve(type_))
                _check_shape(value.shape)
                value.producer = node
                node.outputs.append(value)
            node.new_symbols = tuple(context.new_symbols)
            self._infer_elements(node)
        # Evaluating the node may have resolved its data-dependent sizes, which need no checks.
        resolved = set(context.new_symbols).difference(node.new_symbols)
        for requirement in context.requirements:
            if not (resolved and requirement.symbols & resolved):
                self.graph.requirements[requirement] = None
        self.nodes.append(node)
        return node

    @contextmanager
    def requirements_for(self, name: str) -> Iterator[InferenceContext]:
        """Yield a context in which a composite operator adds requirements to those of its parts."""
        context = self.inference_context(Node(self.graph.operators[name], [], {}, self.origins))
        yield context
        self.graph.requirements.update(dict.fromkeys(context.requirements))

    def speculate_at_least(self, size: Size, minimum: int) -> bool:
        """Whether `size >= minimum` is proved, or may be assumed under a shape guard.

        Use it only for what holds in all but degenerate cases. See `ShapeGuards`.
        """
        guards = self.graph.guards
        return dim.bounds(size)[0] >= minimum or bool(
            guards and guards.speculate_at_least(size, minimum)
        )

    def speculate_equal(self, left: Size, right: Size) -> bool:
        """Whether two sizes are the same, or may be assumed equal under a shape guard.

        In a branch, no guard fixes a single symbol: the branch may be the one for that size.
        """
        is_allowed = not self.is_branch or len(dim.symbols_of([left, right])) > 1
        guards = self.graph.guards if is_allowed else None
        return left == right or bool(guards and guards.speculate_equal(left, right))

    def inference_context(self, subject: object) -> InferenceContext:
        """Make a context for a shape rule. Its requirements name `subject` in their messages."""
        graph = self.graph
        return InferenceContext(
            subject, lambda: f"_size{next(graph.serial_numbers)}", graph.broadcast_results
        )

    def new_name(self) -> str:
        return _GeneratedName(f"%{next(self.graph.serial_numbers)}")

    def is_unnamed(self, value: Value) -> bool:
        """Whether the value still has the name that a builder generated."""
        return isinstance(value.name, _GeneratedName)

    def _to_values(self, operands: Sequence[Operand]) -> list[Value | None]:
        """Convert operands to values, and drop the omitted ones at the end."""
        values: list[Value | None] = []
        for item in operands:
            if isinstance(item, list):
                values.append(self.sizes(item))
            elif isinstance(item, (int, float)):
                tensors = [operand for operand in operands if isinstance(operand, Value)]
                values.append(self.constant(item, tensors[-1].dtype))
            else:
                values.append(item)
        while values and values[-1] is None:
            values.pop()
        return values

    def _budget_for_weights(self, inputs: Sequence[Value | None]) -> None:
        """Raise the folding budget for the weights among the inputs."""
        for value in inputs:
            if (
                value
                and value.known is not None
                and value.known.size > MAX_TRACKED_ELEMENTS
                and not value.producer
            ):
                self.graph.folding_budget.add_for(value, value.known)

    def _infer_elements(self, node: Node) -> None:
        """Set `known` on results that are small or have data-dependent sizes, if possible.

        `emery.functional` overrides this to evaluate every node.
        """
        is_small = all(_is_small(value.shape) for value in node.outputs)
        if (
            (is_small or node.new_symbols)
            and node.is_foldable
            and self.graph.folding_budget.try_spend(node.folding_cost)
        ):
            self._evaluate(node)
        elif is_small and node.op.propagate and not node.output.boxed:
            sizes = node.op.propagate(*node.inputs, **node.attributes)
            if sizes is not None:
                node.output.known = _to_numbers(np.asarray(sizes, dtype=OBJECT), node.output.dtype)

    def _evaluate(self, node: Node) -> None:
        for value, result in zip(node.outputs, node.evaluate_constants(), strict=True):
            value.known, value.shape = result, result.shape
        if node.new_symbols:
            self.graph.folding_budget.charge(bytes_of(node.outputs))
        node.new_symbols = ()


def _is_small(shape: Shape) -> bool:
    count = 1
    for size in shape:
        if not isinstance(size, int):
            return 0 in shape
        count *= size
    return count <= MAX_TRACKED_ELEMENTS


def _check_shape(shape: Sequence[Size]) -> None:
    if len(shape) > MAX_RANK:
        raise LimitError(f"its result has {len(shape)} axes; the limit is {MAX_RANK}")
    for size in shape:
        if isinstance(size, Symbolic):
            continue
        if not isinstance(size, int) or size < 0:
            raise ModelError(f"its result would have the shape {dim.shape_text(shape)}")
        if size > MAX_AXIS_SIZE:
            raise LimitError(f"its result has an axis of {size:,}; the limit is {MAX_AXIS_SIZE:,}")


def _to_numbers(sizes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert an object array of sizes to `dtype`, unless one of them is symbolic."""
    if Symbolic in map(type, sizes.flat):
        return sizes
    return sizes.astype(I64).astype(dtype, copy=False)
