"""Eager evaluation of one operator on arrays, with the same checks that it gets in a model."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from emery.api.arguments import validate_array
from emery.api.dims import Dim, from_size, to_size
from emery.base import dim
from emery.base.dtypes import BOOL, F32, FLOATS, I64, INTEGERS, OBJECT
from emery.base.errors import DtypeMismatchError, ExecutionError, error_context
from emery.base.memory import check_memory_fits
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Operator, Trait
from emery.ops import OPERATORS

if TYPE_CHECKING:
    from typing_extensions import override
else:  # It makes mypy check that the base class has the method. `typing` has it from 3.12 on.

    def override(method: Any) -> Any:
        return method


# These only compare or select objects, so they need no symbolic arithmetic on Dims.
_OPS_ON_OBJECTS = ("Equal", "Where")


def as_function(op: Operator, name: str) -> Callable[..., Any]:
    """Wrap an operator as the function `emery.functional.<name>`."""
    parameters = op.signature.parameters.values()
    input_names = op.input_names
    is_variadic = any(
        p.kind is p.VAR_POSITIONAL and p.annotation in (np.ndarray, Value) for p in parameters
    )

    def function(*inputs: Any, **attributes: Any) -> Any:
        if is_variadic and len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        by_name = [attributes.pop(key, None) for key in input_names[len(inputs) :]]
        names = input_names + [f"input {i}" for i in range(len(input_names), len(inputs))]
        with error_context(op.name):
            results = _apply(op, dict(zip(names, (*inputs, *by_name), strict=True)), attributes)
        return tuple(results) if len(results) > 1 or op.name == "Split" else results[0]

    function.__name__ = function.__qualname__ = name
    function.__module__ = "emery.functional"
    function.__doc__ = f"Apply the operator {op.name} to arrays. Attributes are given by keyword."
    function.__signature__ = op.signature.replace(return_annotation=inspect.Signature.empty)  # type: ignore[attr-defined]
    return function


def _apply(op: Operator, given: dict[str, Any], attributes: dict[str, Any]) -> list[np.ndarray]:
    """Evaluate an operator on named inputs. Arrays of Dims are computed symbolically."""
    arrays = _convert_inputs(op, given)
    kinds = {_object_kind(name, array) for name, array in arrays.items() if array.dtype.hasobject}
    object_kinds = kinds - {None}
    if len(object_kinds) > 1:
        raise DtypeMismatchError(f"it cannot mix {' and '.join(sorted(map(str, object_kinds)))}")
    computes_dims = object_kinds == {"dimensions"} and Trait.ELEMENTWISE in op.traits
    computes_dims &= op.name not in _OPS_ON_OBJECTS
    values = {name: _make_value(name, array, computes_dims) for name, array in arrays.items()}
    inputs = list(map(values.get, given))
    if computes_dims:
        return [_compute_dims(GraphBuilder(Graph(OPERATORS)).node(op.name, inputs, attributes))]
    results = _EagerBuilder(Graph(OPERATORS)).apply(op.name, inputs, attributes)
    return [np.array(value.array, order="C") for value in results]


class _EagerBuilder(GraphBuilder):
    """A graph builder that evaluates each node as it is added, whatever its size or cost.

    It replaces the hook in which `GraphBuilder.node` evaluates only small results.
    """

    @override
    def _infer_elements(self, node: Node) -> None:
        if not node.new_symbols:  # Otherwise the sizes are known only after evaluation.
            check_memory_fits(
                sum(dim.evaluate(v.size, {}) * v.dtype.itemsize for v in node.outputs)
            )
        with error_context(node, ExecutionError):
            self._evaluate(node)
        for value in node.outputs:
            check_memory_fits(dim.evaluate(value.size, {}) * value.dtype.itemsize)


def _convert_inputs(op: Operator, given: dict[str, Any]) -> dict[str, np.ndarray]:
    """Convert the inputs to arrays.

    Python numbers that are data, and not axes or indices, take the dtype of the other inputs. They
    take an integer dtype only if they fit it.
    """
    arrays = {name: validate_array(name, item) for name, item in given.items() if item is not None}
    untyped = [n for n in arrays if type(given[n]) in (int, float, list, tuple)]
    typed = (array.dtype for name, array in arrays.items() if name not in untyped)
    dtype = next((dtype for dtype in typed if dtype != BOOL and not dtype.hasobject), None)
    if dtype is None and any(
        arrays[name].dtype in FLOATS and arrays[name].size for name in untyped
    ):
        dtype = F32
    for name in untyped:
        exact = np.asarray(given[name])
        # Pad's `fill` is data, even if it is an integer.
        is_data = Trait.ELEMENTWISE in op.traits or exact.dtype in FLOATS or name == "fill"
        if not exact.size:
            arrays[name] = exact.astype(I64)  # An empty list of axes or sizes.
        elif dtype is None or not is_data or exact.dtype.kind not in "iuf":
            continue
        elif dtype in FLOATS or (exact.dtype in INTEGERS and (exact.astype(dtype) == exact).all()):
            arrays[name] = exact.astype(dtype)
    return arrays


def _object_kind(name: str, array: np.ndarray) -> str | None:
    """What an object array holds: "strings", "blobs" or "dimensions". None if it is empty."""
    kinds: dict[str, Any] = {"strings": str, "blobs": bytes, "dimensions": Dim | int}
    for label, kind in kinds.items():
        if all(isinstance(item, kind) for item in array.flat):
            return label if array.size else None
    raise DtypeMismatchError(f"{name!r} must hold only strings, only bytes or only dimensions")


def _make_value(name: str, array: np.ndarray, as_sizes: bool) -> Value:
    """A constant value for an array. With `as_sizes`, Dims become an i64 tensor of sizes."""
    if as_sizes and array.dtype.hasobject:
        return Value(name, I64, array.shape, _map_objects(to_size, array))
    return Value(name, array.dtype, array.shape, array)


def _compute_dims(node: Node) -> np.ndarray:
    """Evaluate an elementwise node on symbolic sizes, giving Dims or booleans."""
    sizes = node.op.propagate(*node.inputs, **node.attributes) if node.op.propagate else None
    if sizes is None:
        raise DtypeMismatchError("it cannot be computed for these symbolic dimensions")
    return sizes.astype(BOOL) if node.output.dtype == BOOL else _map_objects(from_size, sizes)


def _map_objects(function: Callable[[Any], Any], array: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, 1, 1)(array), OBJECT)
