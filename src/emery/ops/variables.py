"""Internal operators that read and write variables, which a model keeps between runs."""

from collections.abc import Hashable
from typing import Any

from numpy import ndarray

from emery.base.types import TensorType, Type
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.registry import operator


class VariableStore(dict[Hashable, ndarray]):
    """A model's variables, by key. An array in it may be replaced, but is never modified."""

    def __repr__(self) -> str:
        return "<variables>"


def _read_types(_: Any, *, store: VariableStore, keys: tuple) -> list[Type]:
    return [TensorType(store[key].dtype, store[key].shape) for key in keys]


@operator("ReadVariables", _read_types, Trait.INTERNAL | Trait.STATEFUL)
def _read_variables(*, store: Any, keys: Any) -> list[ndarray]:
    return [store[key] for key in keys]


def _write_types(_: Any, *values: Value, store: VariableStore, keys: tuple) -> list[Type]:
    return [value.type for value in values[len(keys) :]]


@operator("WriteVariables", _write_types, Trait.INTERNAL | Trait.STATEFUL)
def _write_variables(*values: ndarray, store: Any, keys: Any) -> list[ndarray]:
    """Store the first `len(keys)` values, and pass the others through.

    Passing them through makes the graph's outputs depend on this node, so that it is not removed.
    """
    store.update({key: value.copy() for key, value in zip(keys, values, strict=False)})
    return list(values[len(keys) :])
