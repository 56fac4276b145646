"""The operator table, and the decorators that register operators in it."""

import importlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from emery.base.dtypes import BOOL, I32, I64, DtypeSet
from emery.base.locks import import_lock
from emery.base.types import TensorType
from emery.ir.builder import MAX_TRACKED_ELEMENTS
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Cost, Expansion, Operator, ShapeRule, Trait, input_bytes
from emery.ops import costs
from emery.ops.checks import common_dtype
from emery.ops.families import FAMILIES

Function = TypeVar("Function", bound=Callable[..., Any])
Propagation = Callable[..., np.ndarray | None]

# Propagation converts its inputs to Python objects, so it skips tensors larger than this.
_MAX_PROPAGATED_ELEMENTS = 8 * MAX_TRACKED_ELEMENTS
_FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names.split()}


class OperatorRegistry(MutableMapping[str, Operator]):
    """The operators by name. Each family is imported on demand, which registers its operators.

    All are imported for a name that `FAMILIES` lacks, or when the operators are listed.
    """

    def __init__(self) -> None:
        self.loaded: dict[str, Operator] = {}
        self._imported: set[str] = set()

    def __getitem__(self, name: str) -> Operator:
        if (family := _FAMILY_OF.get(name)) is None:
            if name not in self.loaded and not is_custom(name):
                self._import(*FAMILIES)
        elif family not in self._imported:  # Even if it is loaded, its expansion may be to come.
            self._import(family)
        return self.loaded[name]

    def __contains__(self, name: Any) -> bool:
        # Each node of a file is looked for among the custom operators, so this raises no KeyError.
        return name in self.loaded or (not is_custom(name) and super().__contains__(name))

    def __setitem__(self, name: str, op: Operator) -> None:
        self.loaded[name] = op

    def __delitem__(self, name: str) -> None:
        del self.loaded[name]

    def __iter__(self) -> Iterator[str]:
        self._import(*FAMILIES)
        return iter(list(self.loaded))

    def __len__(self) -> int:
        self._import(*FAMILIES)
        return len(self.loaded)

    def _import(self, *families: str) -> None:
        with import_lock:
            for family in families:
                importlib.import_module(f"emery.ops.{family}")
                self._imported.add(family)


OPERATORS = OperatorRegistry()


def custom_name(domain: str, op_type: str) -> str:
    """Return the table key of a custom operator.

    The key contains a dot, so no pass mistakes it for a built-in operator.
    """
    return f"{domain or 'ai.onnx'}.{op_type}"


def is_custom(name: str) -> bool:
    """Whether a table key belongs to a custom operator."""
    return "." in name


def operator(
    name: str,
    infer: ShapeRule,
    traits: Trait = Trait.NONE,
    propagate: Propagation | None = None,
    cost: Cost | None = None,
) -> Callable[[Function], Function]:
    """Register an operator, defined by its NumPy evaluation and its shape rule.

    The decorated function is the evaluation. Its positional parameters are the inputs, and its
    keyword-only ones the attributes. `propagate` computes the elements of a small result from
    symbolic sizes, at load time.

    An operator that can take far longer than reading its inputs and writing its outputs needs a
    `cost`, which constant folding charges to its budget.
    """
    default_cost = costs.free if Trait.VIEW in traits else input_bytes

    def define(evaluate: Function) -> Function:
        OPERATORS[name] = Operator(
            name, evaluate, infer, traits, propagate, cost=cost or default_cost
        )
        return evaluate

    return define


def composite(name: str, traits: Trait = Trait.NONE) -> Callable[[Function], Function]:
    """Register an operator that is always decomposed into other operators.

    The decorated function takes a `GraphBuilder`, and then the inputs and attributes.
    """

    def define(expand: Function) -> Function:
        OPERATORS[name] = as_composite(name, expand, traits)
        return expand

    return define


def as_composite(name: str, expand: Expansion, traits: Trait = Trait.NONE) -> Operator:
    """Make an operator of a decomposition, without registering it."""

    def unreachable(*_: Any) -> NoReturn:
        raise AssertionError(f"{name} has no node of its own")

    return Operator(name, unreachable, unreachable, traits | Trait.COMPOSITE, expand=expand)


def expansion(name: str) -> Callable[[Function], Function]:
    """Add a conditional decomposition to an operator that is already registered.

    The decorated function returns None where it does not apply, and the node is then kept.
    """

    def define(expand: Function) -> Function:
        OPERATORS[name] = replace(OPERATORS.loaded[name], expand=expand)
        return expand

    return define


def elementwise(
    name: str,
    dtypes: DtypeSet,
    result: np.dtype | None = None,
    on_sizes: Callable[..., Any] | None = None,
    cost: Cost | None = None,
) -> Callable[[Function], Function]:
    """Register an elementwise operator whose inputs share a dtype and broadcast together.

    `result` is the output dtype, if it is not that of the inputs. `on_sizes` computes one element
    from symbolic sizes; see `propagate_elementwise`.
    """

    def infer(context: InferenceContext, *inputs: Value | None, **_: Any) -> TensorType:
        present = [value for value in inputs if value is not None]
        dtype = common_dtype(present, dtypes)
        shape = context.broadcast(*(value.shape for value in present))
        return TensorType(dtype if result is None else result, shape)

    return operator(
        name, infer, Trait.ELEMENTWISE, on_sizes and propagate_elementwise(on_sizes), cost
    )


def _small_known_arrays(values: Iterable[Value | None]) -> list[np.ndarray]:
    """Return the known elements of those values that are small enough to propagate."""
    arrays = (value.known for value in values if value and value.known is not None)
    return [array for array in arrays if array.size <= _MAX_PROPAGATED_ELEMENTS]


def propagate_elementwise(function: Callable[..., Any]) -> Propagation:
    """Make a size propagation rule that applies `function` to each element.

    `function` returns None where it cannot determine the element.
    """

    def propagate(*inputs: Value, **_: Any) -> np.ndarray | None:
        known = _small_known_arrays(inputs)
        if len(known) < len(inputs) or any(v.dtype not in (I64, I32, BOOL) for v in inputs):
            return None
        ufunc = np.frompyfunc(function, len(known), 1)
        results = np.asarray(ufunc(*(array.astype(object) for array in known)), dtype=object)
        return None if any(result is None for result in results.flat) else results

    return propagate


def propagate_by_evaluation(name: str, data_inputs: int | None = 1) -> Propagation:
    """Make a size propagation rule that runs the operator's own evaluation on symbolic sizes.

    The first `data_inputs` inputs (all, for None) may be symbolic. The others must be constant.
    """

    def propagate(*inputs: Value | None, **attributes: Any) -> np.ndarray | None:
        data = inputs[:data_inputs]
        parameters = inputs[data_inputs:] if data_inputs else ()
        known = _small_known_arrays(data)
        if len(known) < len(data) or any(value and value.array is None for value in parameters):
            return None
        arrays = [*(array.astype(object) for array in known), *(v and v.array for v in parameters)]
        return OPERATORS[name].evaluate(*arrays, **attributes)

    return propagate
