"""A TFLite file as plain data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emery.base.errors import UnsupportedOperatorError

# They are run even if no output needs them.
_WITH_EFFECTS = ("ASSIGN_VARIABLE", "CALL_ONCE")


class Quantization(NamedTuple):
    """real = (level - zero) · scale. Both broadcast over the tensor."""

    scale: np.ndarray
    zero: np.ndarray

    def same_as(self, other: "Quantization") -> bool:
        return all(map(np.array_equal, self, other))


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    element: np.dtype | str  # The format's own name, for a type that no array has.
    axes: tuple[int | None, ...]
    quantization: Quantization | None
    read: Callable[[], np.ndarray] | None
    is_variable: bool

    @property
    def dtype(self) -> np.dtype:
        if isinstance(self.element, str):
            raise UnsupportedOperatorError(f"{self.name!r} has the type {self.element}")
        return self.element


@dataclass(frozen=True, eq=False)
class Operation:
    kind: str
    name: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"{self.kind} node {self.name!r}"

    @property
    def subgraph_numbers(self) -> list[int]:
        return [value for key, value in self.options.items() if key.endswith("subgraph_index")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    number: int
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operations: list[Operation]  # In running order.

    def __repr__(self) -> str:
        return f"subgraph {self.number}"

    def schedule(self, outputs: Iterable[Tensor]) -> list[Operation]:
        needed, kept = set(outputs), []
        for operation in reversed(self.operations):
            inputs = list(filter(None, operation.inputs))
            has_effects = operation.kind in _WITH_EFFECTS or any(x.is_variable for x in inputs)
            if (
                has_effects
                or operation.subgraph_numbers
                or not needed.isdisjoint(operation.outputs)
            ):
                needed.update(inputs)
                kept.append(operation)
        return kept[::-1]


class Signature(NamedTuple):
    subgraph: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class TfliteFile(NamedTuple):
    subgraphs: list[Subgraph]
    signatures: dict[str, Signature]
    metadata: dict[str, str]
