"""What an operator is: a NumPy function whose signature is its schema, a shape rule and traits."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any

import numpy as np

from emery.base.errors import ModelError
from emery.ir.attributes import checked_attribute
from emery.ir.graph import TensorType, Value

ShapeRule = Callable[..., TensorType | list[TensorType]]


class Trait(Flag):
    """What passes may rely on without knowing the operator's name."""

    NONE = 0
    ELEMENTWISE = auto()  # Each result depends on the same position of the broadcast inputs.
    RESHAPE = auto()  # The first input's elements, in the same order.
    VIEW = auto()  # The first input's elements, reachable by strides.
    REDUCTION = auto()  # Takes `axes` as its second input, and `keepdims`.
    SPATIAL = auto()  # Slides a window; has a twin that keeps channels last.
    INTERNAL = auto()  # Made by passes; no file may name it.


@dataclass(frozen=True, eq=False)
class Operator:
    """`evaluate` takes inputs by position and attributes by keyword.

    `infer` takes a `Constraints`, then the same with `Value`s for arrays. `propagate` takes
    `Value`s too, and returns the result's elements as sizes when it can tell them.
    """

    name: str
    evaluate: Callable[..., Any]
    infer: ShapeRule
    traits: Trait = Trait.NONE
    propagate: Callable[..., np.ndarray | None] | None = None
    executor: str = "numpy"  # What `evaluate` runs on, as a plan shows it.

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.evaluate)

    def bind(self, inputs: Sequence[Value | None], given: Mapping[str, Any]) -> dict[str, Any]:
        """Check a call against the schema, and return its attributes with their defaults."""
        attributes: dict[str, Any] = {}
        position = 0
        for name, parameter in self.signature.parameters.items():
            required = parameter.default is parameter.empty
            if parameter.kind is parameter.KEYWORD_ONLY:
                if required and name not in given:
                    raise ModelError(f"the attribute {name!r} is missing")
                value = given.get(name, parameter.default)
                attributes[name] = checked_attribute(name, value, parameter.annotation)
            elif parameter.kind is parameter.VAR_KEYWORD:
                attributes = {**given, **attributes}
            elif parameter.kind is parameter.VAR_POSITIONAL:
                if parameter.annotation is np.ndarray and (not inputs or None in inputs):
                    raise ModelError("an input is missing")
                position = len(inputs)
            else:
                if required and (position >= len(inputs) or inputs[position] is None):
                    raise ModelError(f"the input {name!r} is missing")
                position += 1
        if len(inputs) > position:
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {position}")
        for name in given.keys() - attributes.keys():
            raise ModelError(f"it has no attribute {name!r}")
        return attributes

    def run(
        self,
        arrays: Sequence[np.ndarray | None],
        attributes: Mapping[str, Any],
        dtypes: Sequence[np.dtype],
    ) -> list[np.ndarray]:
        """Evaluate, with the results in the dtypes that the shape rule gave them."""
        # Overflow and NaN are results here, not mistakes to warn about.
        with np.errstate(all="ignore"):
            results = self.evaluate(*arrays, **attributes)
            pairs = zip(results if isinstance(results, list) else [results], dtypes, strict=True)
            return [_as_array(result, dtype) for result, dtype in pairs]


def _as_array(result: Any, dtype: np.dtype) -> np.ndarray:
    # NumPy's own string types would drop trailing NULs.
    return np.asarray(result, dtype if dtype.hasobject else None).astype(dtype, copy=False)
