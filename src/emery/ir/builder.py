"""Add nodes to a graph, inferring each result's type and, where possible, its elements."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size, Symbolic
from emery.base.dtypes import I64
from emery.base.errors import Error, LimitError, ModelError
from emery.ir.graph import MAX_RANK, Graph, Node, Value
from emery.ir.requirements import Constraints

# Shapes, axes and pads are this small; larger constants are left to the folding pass.
_MAX_TRACKED_ELEMENTS = 4 * MAX_RANK


@contextmanager
def blame(node: object, malformed: type[Error] = ModelError) -> Iterator[None]:
    """Name `node` in any error. NumPy's and Python's own complaints become `malformed`."""
    try:
        yield
    except Error as error:
        if str(error).startswith(f"{node}: "):
            raise
        raise type(error)(f"{node}: {error}") from None
    except (ValueError, TypeError, IndexError, KeyError, ArithmeticError) as error:
        raise malformed(f"{node}: {error}") from error


class Builder:
    """Appends to `nodes`; each new node is marked as coming from `origins`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.origins: tuple[str, ...] = ()

    def constant(self, elements: Any, dtype: np.dtype | None = None, name: str = "") -> Value:
        array = np.asarray(elements, dtype)
        return Value(name or self._new_name(), array.dtype, array.shape, array)

    def sizes(self, sizes: Sequence[Size]) -> Value:
        """A constant vector of integers, any of which may be symbolic."""
        known = _settled(np.array(sizes, dtype=object), I64)
        return Value(self._new_name(), I64, known.shape, known)

    def op(self, name: str, /, *inputs: Value | None, **attributes: Any) -> Value:
        return self.node(name, inputs, attributes).output

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        return self.op("Reshape", value, self.sizes(shape), allowzero=1)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return self.op("Transpose", value, perm=tuple(order))

    def node(
        self, name: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Node:
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = Node(self.graph.operators[name], inputs, {}, self.origins)
        constraints = Constraints(repr(node), lambda: f"_size{next(self.graph.serial_numbers)}")
        with blame(node):
            node.attributes = node.op.bind(inputs, attributes)
            types = node.op.infer(constraints, *inputs, **node.attributes)
            for dtype, shape in types if isinstance(types, list) else [types]:
                _check_shape(shape)
                node.outputs.append(Value(self._new_name(), dtype, tuple(shape), producer=node))
            node.defines = tuple(constraints.new_symbols)
            _track_elements(node)
        self.graph.requirements.update(dict.fromkeys(constraints.requirements))
        self.nodes.append(node)
        return node

    def _new_name(self) -> str:
        return f"%{next(self.graph.serial_numbers)}"


def _check_shape(shape: Sequence[Size]) -> None:
    if len(shape) > MAX_RANK:
        raise LimitError(f"its result has {len(shape)} axes; the limit is {MAX_RANK}")
    if not all(
        isinstance(size, Symbolic) or (isinstance(size, int) and size >= 0) for size in shape
    ):
        raise ModelError(f"its result would have the shape {dim.shape_text(shape)}")


def _track_elements(node: Node) -> None:
    counts = [value.size for value in node.outputs]
    if not all(isinstance(count, int) and count <= _MAX_TRACKED_ELEMENTS for count in counts):
        return
    if all(value.array is not None for value in node.operands):
        for value, result in zip(node.outputs, node.evaluate_constants(), strict=True):
            value.known = result
    elif node.op.propagate:
        sizes = node.op.propagate(*node.inputs, **node.attributes)
        if sizes is not None:
            node.output.known = _settled(np.asarray(sizes, dtype=object), node.output.dtype)


def _settled(sizes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`sizes` as plain numbers, unless one of them is symbolic."""
    if any(isinstance(size, Symbolic) for size in sizes.flat):
        return sizes
    return sizes.astype(I64).astype(dtype)
