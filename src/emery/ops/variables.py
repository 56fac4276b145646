"""Values that a model keeps from one run to the next."""

from collections.abc import Hashable
from typing import Any

from numpy import ndarray

from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ir.types import TensorType, Type
from emery.ops.registry import operator


class Store(dict[Hashable, ndarray]):
    """Its arrays are replaced, and never written."""

    def __repr__(self) -> str:
        return "<variables>"


def _loaded_types(_: Any, *, store: Store, keys: tuple) -> list[Type]:
    return [TensorType(store[key].dtype, store[key].shape) for key in keys]


@operator("Load", _loaded_types, Trait.INTERNAL | Trait.STATEFUL)
def _load(*, store: Any, keys: Any) -> list[ndarray]:
    return [store[key] for key in keys]


def _passed_types(_: Any, *values: Value, store: Store, keys: tuple) -> list[Type]:
    return [value.type for value in values[len(keys) :]]


@operator("Save", _passed_types, Trait.INTERNAL | Trait.STATEFUL)
def _save(*values: ndarray, store: Any, keys: Any) -> list[ndarray]:
    """The values after those that it stores pass through, so that a graph cannot do without it."""
    store.update({key: value.copy() for key, value in zip(keys, values, strict=False)})
    return list(values[len(keys) :])
