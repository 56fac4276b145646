"""The operator table, and the decorators that add to it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from emery.base.dtypes import BOOL, I32, I64, DtypeSet
from emery.ir.builder import MAX_TRACKED_ELEMENTS
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Cost, Operator, ShapeRule, Trait, input_bytes
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.checks import common_dtype

Function = TypeVar("Function", bound=Callable[..., Any])
Propagation = Callable[..., np.ndarray | None]

OPERATORS: dict[str, Operator] = {}
_MOST_SIZES_READ = 8 * MAX_TRACKED_ELEMENTS


def custom_name(domain: str, op_type: str) -> str:
    """The key of a user's operator. It has a dot, so no pass takes it for one of Emery's."""
    return f"{domain or 'ai.onnx'}.{op_type}"


def is_custom(name: str) -> bool:
    return "." in name


def operator(
    name: str,
    infer: ShapeRule,
    traits: Trait = Trait.NONE,
    propagate: Propagation | None = None,
    cost: Cost | None = None,
) -> Callable[[Function], Function]:
    """Define an operator by its NumPy evaluation.

    One that can take far longer than to read its inputs and write its results needs a `cost`.
    """
    usual = costs.nothing if Trait.VIEW in traits else input_bytes

    def define(evaluate: Function) -> Function:
        OPERATORS[name] = Operator(name, evaluate, infer, traits, propagate, cost=cost or usual)
        return evaluate

    return define


def composite(name: str, traits: Trait = Trait.NONE) -> Callable[[Function], Function]:
    """Define an operator by the others that it is made of. It takes a `Builder` first."""

    def never(*_: Any) -> NoReturn:
        raise AssertionError(f"{name} has no node of its own")

    def define(expand: Function) -> Function:
        OPERATORS[name] = Operator(name, never, never, traits | Trait.COMPOSITE, expand=expand)
        return expand

    return define


def expansion(name: str) -> Callable[[Function], Function]:
    """Give a defined operator a way to be made of others. It returns None where there is none."""

    def define(expand: Function) -> Function:
        OPERATORS[name] = replace(OPERATORS[name], expand=expand)
        return expand

    return define


def elementwise(
    name: str,
    dtypes: DtypeSet,
    result: np.dtype | None = None,
    on_sizes: Callable[..., Any] | None = None,
    cost: Cost | None = None,
) -> Callable[[Function], Function]:
    """Define an operator whose inputs share a dtype and broadcast together."""

    def infer(context: InferenceContext, *inputs: Value | None, **_: Any) -> TensorType:
        present = [value for value in inputs if value is not None]
        dtype = common_dtype(present, dtypes)
        shape = context.broadcast(*(value.shape for value in present))
        return TensorType(dtype if result is None else result, shape)

    return operator(name, infer, Trait.ELEMENTWISE, on_sizes and each_size(on_sizes), cost)


def _tracked(values: Iterable[Value | None]) -> list[np.ndarray]:
    """The elements of those that have few enough to be held as Python's objects."""
    arrays = (value.known for value in values if value and value.known is not None)
    return [array for array in arrays if array.size <= _MOST_SIZES_READ]


def each_size(function: Callable[..., Any]) -> Propagation:
    """Propagate by applying `function` to each element. It returns None when it cannot tell."""

    def propagate(*inputs: Value, **_: Any) -> np.ndarray | None:
        known = _tracked(inputs)
        if len(known) < len(inputs) or any(v.dtype not in (I64, I32, BOOL) for v in inputs):
            return None
        each = np.frompyfunc(function, len(known), 1)
        results = np.asarray(each(*(array.astype(object) for array in known)), dtype=object)
        return None if any(result is None for result in results.flat) else results

    return propagate


def moves_sizes(name: str, data_inputs: int | None = 1) -> Propagation:
    """Propagate by running the operator itself, which only moves its first `data_inputs`."""

    def propagate(*inputs: Value | None, **attributes: Any) -> np.ndarray | None:
        data, controls = inputs[:data_inputs], inputs[data_inputs:] if data_inputs else ()
        known = _tracked(data)
        if len(known) < len(data) or any(value and value.array is None for value in controls):
            return None
        arrays = [*(array.astype(object) for array in known), *(v and v.array for v in controls)]
        return OPERATORS[name].evaluate(*arrays, **attributes)

    return propagate
