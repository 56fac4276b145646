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
from emery.ir.folding_budget import FoldingBudget
from emery.ir.types import Boxed, TensorType, Type

if TYPE_CHECKING:
    from emery.ir.operator import Operator

MAX_RANK = 32
MAX_AXIS_SIZE = 2**63 - 1


@final
@dataclass(eq=False, repr=False)
class Value:
    """A graph input, a constant or a node's output. It is a tensor, unless it is `boxed`.

    `known` holds the elements when they do not depend on the inputs' contents. It is an array of
    objects when some of them are symbolic sizes, as in the result of Shape.
    """

    name: str
    dtype: np.dtype
    shape: Shape
    known: np.ndarray | None = None
    producer: Node | None = None
    boxed: Boxed | None = None

    @classmethod
    def of(cls, name: str, type_: Type, known: np.ndarray | None = None) -> Value:
        boxed = type_ if isinstance(type_, Boxed) else None
        return cls(name, type_.dtype, tuple(type_.shape), known, boxed=boxed)

    @property
    def type(self) -> Type:
        return self.boxed or TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.producer is None and self.known is not None

    @property
    def array(self) -> np.ndarray | None:
        """The elements, if they are known and none is a symbolic size."""
        return None if self.known is None or self.known.dtype != self.dtype else self.known

    @property
    def sizes(self) -> list[Size] | None:
        """The elements of an integer tensor, flattened, if they are known."""
        return None if self.known is None else self.known.ravel().tolist()

    @property
    def scalar(self) -> float | None:
        """The only element, if there is exactly one and it is known."""
        array = self.array
        return array.item() if array is not None and array.size == 1 else None

    def __repr__(self) -> str:
        return f"{self.name!r}: {self.type}"


@dataclass(eq=False, repr=False)
class Node:
    """One application of an operator.

    `origins` names the nodes of the source file whose work this one does. `defines` lists the
    symbols of sizes that depend on data, which are bound when the node has run.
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
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: item for name, item in self.attributes.items() if isinstance(item, Graph)}

    @property
    def is_foldable(self) -> bool:
        """Whether its results are tensors that follow from elements already known."""
        for value in self.inputs:
            if value and value.array is None:
                return False
        return self.op.is_pure and not any(value.boxed for value in self.outputs)

    @property
    def folding_cost(self) -> float:
        """The cost of evaluating it on constants, in the units of `FoldingBudget`."""
        return self.op.cost(self) + bytes_of(self.outputs)

    def evaluate_constants(self) -> list[np.ndarray]:
        """The results, given that every input's elements are known."""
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
        return f"{self.op.name} node {self.origins[-1]!r}" if self.origins else self.op.name


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in an order in which they can run, and what they require of the symbols.

    The body of a control-flow node is one too. It shares the symbols and the constants of the
    graph around it, and takes whatever else it reads as its last inputs.
    """

    operators: Mapping[str, Operator]
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    named: dict[str, Value] = field(default_factory=dict)  # The source's tensors, before passes.
    requirements: dict[Requirement, None] = field(default_factory=dict)
    # What inference took for granted of the inputs' sizes, unless it may take nothing so.
    guards: ShapeGuards | None = None
    typical_sizes: dict[str, int] = field(default_factory=dict)  # A hint for the choice of kernels.
    serial_numbers: Iterator[int] = field(default_factory=itertools.count)
    folding_budget: FoldingBudget = field(default_factory=FoldingBudget)
    trace_count: int = 1  # For a body: how often the loops around it have had it built.

    def users(self) -> dict[Value, list[Node]]:
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                users.setdefault(value, []).append(node)
        return users

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} nodes>"


def bytes_of(values: Iterable[Value]) -> int:
    """An empty axis counts as one position, since NumPy may still walk along the others."""
    return sum(
        value.dtype.itemsize * math.prod(n for n in value.shape if isinstance(n, int) and n)
        for value in values
    )
