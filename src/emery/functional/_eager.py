"""Apply one operator to arrays, with the same checks that it gets in a model."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from emery.api.arguments import checked_array
from emery.api.dims import Dim, from_size, to_size
from emery.base import dim
from emery.base.dtypes import BOOL, FLOATS, I64, INTEGERS, OBJECT
from emery.base.errors import DtypeMismatchError, ExecutionError, error_context
from emery.base.memory import check_memory_fits
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Operator, Trait
from emery.ops import OPERATORS

# These compare or move any objects, so they need no arithmetic on dimensions.
_TAKE_OBJECTS = ("Equal", "Where")


def as_function(op: Operator, name: str) -> Callable[..., Any]:
    parameters = op.signature.parameters.values()
    input_names = op.input_names
    takes_a_list = any(
        p.kind is p.VAR_POSITIONAL and p.annotation in (np.ndarray, Value) for p in parameters
    )

    def function(*inputs: Any, **attributes: Any) -> Any:
        if takes_a_list and len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        by_name = [attributes.pop(key, None) for key in input_names[len(inputs) :]]
        names = input_names + [f"input {i}" for i in range(len(input_names), len(inputs))]
        with error_context(op.name):
            results = _apply(op, dict(zip(names, (*inputs, *by_name), strict=True)), attributes)
        return tuple(results) if len(results) > 1 or op.name == "Split" else results[0]

    function.__name__ = function.__qualname__ = name
    function.__module__ = "emery.functional"
    function.__doc__ = f"The operator {op.name}, on arrays. Attributes are given by keyword."
    function.__signature__ = op.signature.replace(return_annotation=inspect.Signature.empty)  # type: ignore[attr-defined]
    return function


def _apply(op: Operator, given: dict[str, Any], attributes: dict[str, Any]) -> list[np.ndarray]:
    arrays = _arrays(op, given)
    holds = {_contents(name, array) for name, array in arrays.items() if array.dtype.hasobject}
    if len(holds := holds - {None}) > 1:
        raise DtypeMismatchError(f"it cannot mix {' and '.join(sorted(map(str, holds)))}")
    computes_dims = holds == {"dimensions"} and Trait.ELEMENTWISE in op.traits
    computes_dims &= op.name not in _TAKE_OBJECTS
    values = {name: _value(name, array, computes_dims) for name, array in arrays.items()}
    inputs = list(map(values.get, given))
    if computes_dims:
        return [_compute_dims(GraphBuilder(Graph(OPERATORS)).node(op.name, inputs, attributes))]
    results = _EagerBuilder(Graph(OPERATORS)).apply(op.name, inputs, attributes)
    return [np.array(value.array, order="C") for value in results]


class _EagerBuilder(GraphBuilder):
    """Evaluates each node as it is added."""

    def _find_elements(self, node: Node) -> None:
        if not node.new_symbols:
            check_memory_fits(
                sum(dim.evaluate(v.size, {}) * v.dtype.itemsize for v in node.outputs)
            )
        with error_context(node, ExecutionError):
            self._evaluate(node)
        for value in node.outputs:
            check_memory_fits(dim.evaluate(value.size, {}) * value.dtype.itemsize)


def _arrays(op: Operator, given: dict[str, Any]) -> dict[str, np.ndarray]:
    """Python's own numbers take the dtype of the arrays that they meet."""
    arrays = {name: checked_array(name, item) for name, item in given.items() if item is not None}
    untyped = [n for n in arrays if type(given[n]) in (int, float, list, tuple)]
    typed = (array.dtype for name, array in arrays.items() if name not in untyped)
    dtype = next((dtype for dtype in typed if dtype != BOOL and not dtype.hasobject), None)
    if dtype is None and any(
        arrays[name].dtype in FLOATS and arrays[name].size for name in untyped
    ):
        dtype = np.dtype(np.float32)
    for name in untyped:
        exact = np.asarray(given[name])
        is_data = Trait.ELEMENTWISE in op.traits or exact.dtype in FLOATS or name == "fill"
        if not exact.size:
            arrays[name] = exact.astype(I64)  # An empty list of axes or sizes.
        elif dtype is None or not is_data or exact.dtype.kind not in "iuf":
            continue
        elif dtype in FLOATS or (exact.dtype in INTEGERS and (exact.astype(dtype) == exact).all()):
            arrays[name] = exact.astype(dtype)
    return arrays


def _contents(name: str, array: np.ndarray) -> str | None:
    kinds: dict[str, Any] = {"strings": str, "blobs": bytes, "dimensions": Dim | int}
    for label, kind in kinds.items():
        if all(isinstance(item, kind) for item in array.flat):
            return label if array.size else None
    raise DtypeMismatchError(f"{name!r} must hold only strings, only bytes or only dimensions")


def _value(name: str, array: np.ndarray, as_sizes: bool) -> Value:
    if as_sizes and array.dtype.hasobject:
        return Value(name, I64, array.shape, _each(to_size, array))
    return Value(name, array.dtype, array.shape, array)


def _compute_dims(node: Node) -> np.ndarray:
    sizes = node.op.propagate(*node.inputs, **node.attributes) if node.op.propagate else None
    if sizes is None:
        raise DtypeMismatchError("it cannot be worked out for these symbolic dimensions")
    return sizes.astype(BOOL) if node.output.dtype == BOOL else _each(from_size, sizes)


def _each(function: Callable[[Any], Any], array: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, 1, 1)(array), OBJECT)
