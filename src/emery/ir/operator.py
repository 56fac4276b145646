"""The definition of an operator: a NumPy implementation, a shape rule and traits."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from inspect import Parameter
from typing import Any

import numpy as np

from emery.base.errors import DtypeMismatchError, ModelError, UnsupportedOperatorError
from emery.base.locks import cached_property
from emery.base.types import Type, is_deferred
from emery.ir.attributes import convert_attribute, takes_dtype
from emery.ir.graph import Node, Value, bytes_of

ShapeRule = Callable[..., Type | Sequence[Type]]
Expansion = Callable[..., Value | Sequence[Value] | None]
Cost = Callable[[Node], float]

# Overflow and NaN are results here, not mistakes to warn about.
_quietly = np.errstate(all="ignore")


def input_bytes(node: Node) -> float:
    """The default folding cost: the bytes read. `Node.folding_cost` adds the bytes written."""
    return bytes_of(node.operands)


class Trait(Flag):
    """Properties of an operator that passes can rely on without knowing its name."""

    NONE = 0
    ELEMENTWISE = auto()  # Each result depends on the same position of the broadcast inputs.
    RESHAPE = auto()  # Returns the first input's elements, in the same order.
    VIEW = auto()  # Returns a strided view of the first input.
    REDUCTION = auto()  # Takes `axes` as its second input, and `keepdims`.
    SPATIAL = auto()  # Slides a window, and has an NHWC counterpart.
    INTERNAL = auto()  # Made by passes or by other operators; no file may name it.
    BOXES = auto()  # Takes or returns sequences, maps or optionals.
    RANDOM = auto()  # Draws random numbers. In a NumPy step, a generator replaces its `seed`.
    STATEFUL = auto()  # Reads or writes what the model keeps between runs.
    SIDE_EFFECT = auto()  # Writes into an input or checks it, so it runs even if nothing uses it.
    CONTROL = auto()  # Runs subgraphs, or aborts this graph.
    NO_ARITHMETIC = auto()  # Computes no floats, so no time is spent on muting NumPy's warnings.
    FRESH = auto()  # Its results share nothing with its inputs, so a caller needs no copy of them.
    COMPOSITE = auto()  # Is always replaced by its decomposition, so it is never a node.


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator's implementation, shape rule and traits.

    The signature of `evaluate` (for a composite, of `expand`) is the schema: positional parameters
    are inputs, and keyword-only parameters are attributes. `infer`, `propagate` and `expand` take
    the same arguments, with a `Value` in place of each array.
    """

    name: str
    # The reference implementation on NumPy arrays, which constant folding uses too.
    evaluate: Callable[..., Any]
    # The shape rule. It takes an `InferenceContext` first, and returns the results' types.
    infer: ShapeRule
    traits: Trait = Trait.NONE
    # Data propagation for shape arithmetic: it returns the result's elements as sizes, which may
    # be symbolic, or None if it cannot determine them.
    propagate: Callable[..., np.ndarray | None] | None = None
    # The name of what `evaluate` runs on, as a plan shows it.
    executor: str = "numpy"
    # A decomposition. It takes a `GraphBuilder` first, adds other operators in this one's place
    # and returns their results, or returns None to keep the node.
    expand: Expansion | None = None
    # The work of evaluating a node on constants, in the units of `FoldingBudget`.
    cost: Cost = input_bytes

    @cached_property
    def is_pure(self) -> bool:
        """Whether the results depend on the inputs alone, so nodes can be folded or merged."""
        return not self.traits & (Trait.RANDOM | Trait.STATEFUL | Trait.CONTROL)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The schema: the inputs and attributes as parameters."""
        if self.expand and Trait.COMPOSITE in self.traits:
            with_builder = inspect.signature(self.expand)
            return with_builder.replace(parameters=list(with_builder.parameters.values())[1:])
        return inspect.signature(self.evaluate)

    @cached_property
    def input_names(self) -> list[str]:
        return [
            p.name for p in self.signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    @cached_property
    def dtype_attributes(self) -> dict[str, Any]:
        """The attributes that hold a dtype, with their defaults."""
        return {p.name: p.default for p in self._parameters if takes_dtype(p.annotation)}

    @cached_property
    def _parameters(self) -> list[Parameter]:
        return list(self.signature.parameters.values())

    @cached_property
    def _schema(self) -> list[tuple[str, object, bool, Any]]:
        """Each parameter's name and kind, whether it is required, and its annotation."""
        return [(p.name, p.kind, p.default is p.empty, p.annotation) for p in self._parameters]

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {
            p.name: convert_attribute(p.name, p.default, p.annotation)
            for p in self._parameters
            if p.kind is p.KEYWORD_ONLY and p.default is not p.empty
        }

    @cached_property
    def _accepts_boxed(self) -> bool:
        return bool(self.traits & (Trait.BOXES | Trait.CONTROL))

    def bind(self, inputs: Sequence[Value | None], given: Mapping[str, Any]) -> dict[str, Any]:
        """Check a call against the schema, and return its attributes with their defaults."""
        attributes: dict[str, Any] = {}
        position = 0
        for name, kind, required, annotation in self._schema:
            if kind is Parameter.KEYWORD_ONLY:
                if name in given:
                    attributes[name] = convert_attribute(name, given[name], annotation)
                elif required:
                    raise ModelError(f"the attribute {name!r} is missing")
                else:
                    attributes[name] = self._defaults[name]
            elif kind is Parameter.VAR_KEYWORD:
                attributes = {**given, **attributes}
            elif kind is Parameter.VAR_POSITIONAL:
                # No variadic tensor may be omitted, and the node needs at least one input.
                if annotation in (np.ndarray, Value) and None in (inputs or [None])[position:]:
                    raise ModelError("an input is missing")
                position = len(inputs)
            else:
                if required and (position >= len(inputs) or inputs[position] is None):
                    raise ModelError(f"the input {name!r} is missing")
                position += 1
        if len(inputs) > position:
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {position}")
        if given and (unknown := given.keys() - (attributes.keys() - self.input_names)):
            raise ModelError(f"it has no attribute {min(unknown)!r}")
        if not self._accepts_boxed:
            _require_tensors(inputs)
        return attributes

    @cached_property
    def _evaluate_quietly(self) -> Callable[..., Any]:
        return self.evaluate if Trait.NO_ARITHMETIC in self.traits else _quietly(self.evaluate)

    def run(
        self,
        arrays: Sequence[Any],
        attributes: Mapping[str, Any],
        dtypes: Sequence[np.dtype | None],
    ) -> list[Any]:
        """Call `evaluate`, and convert the results to the dtypes that the shape rule inferred.

        A boxed result has None for its dtype. `evaluate` returns several results as a list, so it
        must wrap a sequence in a list even if that is its only result.
        """
        results = self._evaluate_quietly(*arrays, **attributes)
        if type(results) is np.ndarray and len(dtypes) == 1 and results.dtype is dtypes[0]:
            return [results]
        results = [*results] if isinstance(results, list) else [results]
        if len(results) != len(dtypes):
            raise ValueError(f"it has {len(results)} results, not {len(dtypes)}")
        for position, dtype in enumerate(dtypes):
            item = results[position]
            if dtype is not None and (type(item) is not np.ndarray or item.dtype is not dtype):
                results[position] = _as_array(item, dtype)
        return results


def _require_tensors(inputs: Sequence[Value | None]) -> None:
    for value in inputs:
        if value and value.boxed:
            if is_deferred(value.boxed):
                raise UnsupportedOperatorError(f"it needs to know the rank of {value.name!r}")
            raise DtypeMismatchError(f"{value.name!r} is a {value.boxed}, but must be a tensor")


@_quietly
def _as_array(result: Any, dtype: np.dtype) -> np.ndarray:
    # NumPy's own string types would drop trailing NULs.
    return np.asarray(result, dtype if dtype.hasobject else None).astype(dtype, copy=False)
