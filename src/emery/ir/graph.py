"""Values, nodes and graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, final

import numpy as np

from emery.base.dim import Shape, Size, product, shape_text
from emery.base.errors import ModelError
from emery.base.guards import Requirement, ShapeGuards
from emery.base.types import Boxed, TensorType, Type
from emery.ir.folding_budget import FoldingBudget

if TYPE_CHECKING:
    from emery.ir.operator import Operator

MAX_AXIS_SIZE = 2**63 - 1


@final
@dataclass(eq=False, repr=False)
class Value:
    """An edge of the graph: a graph input, a constant or a node's output.

    A value is a tensor unless it is boxed: then it is one Python object at run time (a sequence,
    map, optional or partially typed tensor), its dtype is `OBJECT` and its shape is empty.

    Elements that are known at compile time are in `known`, which may hold symbolic sizes. Read them
    through `array` for numbers, `scalar` for a single number, or `sizes` where symbolic sizes will
    do. Each of the three is None if the elements are not available in that form.
    """

    name: str
    dtype: np.dtype
    shape: Shape
    # The elements, if known at compile time: a constant's, or those of a result that inference
    # evaluated. If some are symbolic sizes, as in the result of Shape, it is an array of objects.
    known: np.ndarray | None = None
    producer: Node | None = None  # None for graph inputs and constants.
    boxed: Boxed | None = None  # The type, if the value is not a plain tensor.
    is_derived: bool = False  # A constant that is this graph's own, so a pass may clear `known`.

    @classmethod
    def of(cls, name: str, type_: Type, known: np.ndarray | None = None) -> Value:
        """Make a value of the given type, boxed or not."""
        boxed = type_ if isinstance(type_, Boxed) else None
        return cls(name, type_.dtype, tuple(type_.shape), known, None, boxed)

    @property
    def type(self) -> Type:
        return self.boxed or TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether no node computes the value and its elements (maybe symbolic) are known."""
        return self.producer is None and self.known is not None

    @property
    def array(self) -> np.ndarray | None:
        """The elements as an array of `dtype`, or None if they are unknown or any is symbolic."""
        return None if self.known is None or self.known.dtype != self.dtype else self.known

    @property
    def sizes(self) -> list[Size] | None:
        """An integer tensor's elements as a flat list of ints and symbolic sizes, if known."""
        return None if self.known is None else self.known.ravel().tolist()

    @property
    def scalar(self) -> float | None:
        """The number in a one-element tensor of any rank, or None if it is not a known number."""
        array = self.array
        return array.item() if array is not None and array.size == 1 else None

    def __repr__(self) -> str:
        return f"{self.name!r}: {self.type}"


@dataclass(eq=False, repr=False)
class Node:
    """One application of an operator. An omitted optional input is None.

    `origins` names the nodes of the source file whose work this one does. `new_symbols` lists the
    symbols of its data-dependent result sizes, which are bound when the node has run.
    """

    op: Operator
    inputs: list[Value | None]
    attributes: dict[str, Any]
    origins: tuple[str, ...]
    outputs: list[Value] = field(default_factory=list)
    new_symbols: tuple[str, ...] = ()

    @property
    def operands(self) -> list[Value]:
        """The inputs without the omitted ones."""
        return [*filter(None, self.inputs)]

    @property
    def output(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def bodies(self) -> dict[str, Graph]:
        """The subgraphs of a control-flow node, by attribute name."""
        return {name: item for name, item in self.attributes.items() if isinstance(item, Graph)}

    @property
    def is_foldable(self) -> bool:
        """Whether constant folding applies: a pure operator, known inputs and tensor results."""
        for value in self.inputs:
            if value and value.array is None:
                return False
        return self.op.is_pure and not any(value.boxed for value in self.outputs)

    @property
    def folding_cost(self) -> float:
        """The cost of evaluating the node on constants, in the units of `FoldingBudget`."""
        return self.op.cost(self) + bytes_of(self.outputs)

    def evaluate_constants(self) -> list[np.ndarray]:
        """Compute the results with NumPy. Every input's elements must be known."""
        arrays = [value and value.array for value in self.inputs]
        results = self.op.run(arrays, self.attributes, [value.dtype for value in self.outputs])
        for result, value in zip(results, self.outputs, strict=True):
            if result.shape != value.shape and not self.new_symbols:
                raise ModelError(
                    f"its result has shape {shape_text(result.shape)}, not {value.type}"
                )
        return results

    def optional_input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def __repr__(self) -> str:
        name = self.op.name.rpartition(":")[2]  # Without its domain, as the file's node is named.
        return f"{name} node {self.origins[-1]!r}" if self.origins else name


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in topological order, and the requirements that they put on symbolic sizes.

    The body of a control-flow node is a graph too. It shares the symbols and the constants of the
    enclosing graph, and takes any other outer values that it reads (its captures) as its last
    inputs.
    """

    operators: Mapping[str, Operator]
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    # The source file's tensors by name, as they were before any pass.
    source_values: dict[str, Value] = field(default_factory=dict)
    requirements: dict[Requirement, None] = field(default_factory=dict)  # An ordered set.
    # What inference speculated about the inputs' sizes. None forbids speculation.
    guards: ShapeGuards | None = None
    # What some broadcasts of two sizes come to, where a requirement says which of them it is.
    broadcast_results: Mapping[Size, Size] = field(default_factory=dict)
    typical_sizes: dict[str, int] = field(default_factory=dict)  # A hint for the choice of kernels.
    serial_numbers: Iterator[int] = field(default_factory=itertools.count)  # For unique names.
    folding_budget: FoldingBudget = field(default_factory=FoldingBudget)
    trace_count: int = 1  # How many times the enclosing loops have traced this body.

    def users(self) -> dict[Value, list[Node]]:
        """Map each value that nodes read to those nodes. Graph outputs do not count as uses."""
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                users.setdefault(value, []).append(node)
        return users

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} nodes>"


def bytes_of(values: Iterable[Value]) -> int:
    """The bytes that the values take, as the folding budget counts them.

    A symbolic axis counts as 1. So does an empty one, since NumPy may still iterate over the
    others.
    """
    return sum(
        value.dtype.itemsize * math.prod(n for n in value.shape if isinstance(n, int) and n)
        for value in values
    )
