"""A TFLite file as plain data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emery.base.errors import UnsupportedOperatorError

# These operators run even if no output needs them.
_WITH_EFFECTS = ("ASSIGN_VARIABLE", "CALL_ONCE")


class QuantizationParameters(NamedTuple):
    """real = (quantized - zero_point) * scale. Both arrays broadcast over the tensor.

    With a `block_size`, they instead have one element for each block of its last axis.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    block_size: int = 0

    def equals(self, other: "QuantizationParameters") -> bool:
        return all(map(np.array_equal, self[:2], other[:2]))


@dataclass(frozen=True, eq=False)
class TfliteTensor:
    """A tensor of a subgraph. `read` returns its data if it is a constant."""

    name: str
    element_type: np.dtype | str  # The type in words, if Emery does not support it.
    axes: tuple[int | None, ...]
    quantization: QuantizationParameters | None
    read: Callable[[], np.ndarray] | None
    is_variable: bool

    @property
    def dtype(self) -> np.dtype:
        if isinstance(self.element_type, str):
            raise UnsupportedOperatorError(f"{self.name!r} has the type {self.element_type}")
        return self.element_type


@dataclass(frozen=True, eq=False)
class TfliteOperator:
    """A node of a subgraph. An omitted optional input is None."""

    opcode: str
    name: str
    inputs: list[TfliteTensor | None]
    outputs: list[TfliteTensor]
    options: dict[str, Any]
    intermediates: list[TfliteTensor]  # They only carry qparams, for an integer LSTM.

    def __repr__(self) -> str:
        return f"{self.opcode} node {self.name!r}"

    @property
    def subgraph_indices(self) -> list[int]:
        return [value for key, value in self.options.items() if key.endswith("subgraph_index")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A TFLite subgraph: an entry point, a control-flow body, a decomposition or an initializer."""

    index: int
    tensors: list[TfliteTensor]
    inputs: list[TfliteTensor]
    outputs: list[TfliteTensor]
    operators: list[TfliteOperator]  # In execution order.

    def __repr__(self) -> str:
        return f"subgraph {self.index}"

    def schedule(self, outputs: Iterable[TfliteTensor]) -> list[TfliteOperator]:
        """Return the operators that `outputs` need or that may have effects, in execution order."""
        needed, scheduled = set(outputs), []
        for operator in reversed(self.operators):
            inputs = list(filter(None, operator.inputs))
            uses_variable = any(x.is_variable for x in (*inputs, *operator.outputs))
            has_effects = operator.opcode in _WITH_EFFECTS or uses_variable
            if has_effects or operator.subgraph_indices or not needed.isdisjoint(operator.outputs):
                needed.update(inputs)
                scheduled.append(operator)
        return scheduled[::-1]


class SignatureDef(NamedTuple):
    """An entry point: a subgraph, with names for its inputs and outputs."""

    subgraph: Subgraph
    inputs: dict[str, TfliteTensor]
    outputs: dict[str, TfliteTensor]


class TfliteFile(NamedTuple):
    """A parsed TFLite model. Without SignatureDefs, its first subgraph has the key ""."""

    subgraphs: list[Subgraph]
    signatures: dict[str, SignatureDef]
    metadata: dict[str, str]
