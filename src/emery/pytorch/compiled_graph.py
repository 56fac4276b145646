"""Run a captured graph in Emery: convert and compile it as calls need, and pass tensors through."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch._dynamo.convert_frame import compile_lock

from emery.api.load import open_model
from emery.api.model import Model, driver_of
from emery.base import host, tuning
from emery.base.locks import fork_safe_lock
from emery.formats.pytorch import first_cause, serialize
from emery.pytorch.captured_graph import (
    CapturedGraph,
    Expression,
    Scalar,
    UnsupportedGraphError,
    View,
    evaluate,
)
from emery.pytorch.conversion import Conversion
from emery.pytorch.tensors import DTYPES, as_array, as_tensor, from_memory_order
from emery.pytorch.weights import Snapshot, Snapshots
from emery.runtime.constants import ConstantPool


class _PackedWeights(ConstantPool):
    """Leaves out any weight that a model reads in place, which PyTorch may change or free."""

    def add(self, arrays: Iterable[np.ndarray]) -> None:
        super().add(filter(host.is_in_mapping, arrays))


# Dynamo makes several graphs of one module, such as a static and a dynamic one.
_packed_weights = _PackedWeights()


class _Binding(NamedTuple):
    """What follows from a call's sizes and numbers.

    Attributes:
        shapes: of the computed tensors; None where one depends on data.
        results: the graph's, with values in place of expressions.
    """

    conversion: Conversion
    shapes: list[tuple[int, ...] | None]
    results: list[int | View | Scalar]


class CompiledGraph:
    """A callable form of a graph. A call that Emery cannot make raises, and has no effect."""

    def __init__(self, graph: CapturedGraph, precision: str, watches_weights: bool) -> None:
        self._graph, self._precision = graph, precision
        self._failure: str | None = None  # Why no further conversion is tried.
        self._snapshots = Snapshots(graph.weights, watches_weights)
        self._conversions: list[Conversion] = []
        self._bindings: dict[tuple, _Binding] = {}
        self._first_floats: dict[int, str] = {}
        self._varying = [index for index in graph.tensors if index not in graph.weights]
        self._lock = fork_safe_lock()

    def __call__(self, *arguments: Any) -> list[Any]:
        graph = self._graph
        arguments += graph.attributes
        with self._lock:
            conversion, shapes, results = self._binding(arguments)
            snapshot = self._snapshots.current(arguments)
            model, fed = snapshot.models.get(conversion) or self._compile(conversion, snapshot)
        # These keep the memory of the arrays alive.
        tensors = [conversion.feed(index, arguments[index]).contiguous() for index in fed]
        arrays = model.run(dict(zip(fed.values(), map(as_array, tensors), strict=True)))
        computed = []
        for name, info, shape in zip(conversion.outputs, graph.computed, shapes, strict=True):
            array: np.ndarray = arrays[name]
            tensor = from_memory_order(as_tensor(array, info.dtype), info.order)
            if array.dtype != DTYPES[info.dtype] or shape not in (tensor.shape, None):
                self._give_up("its ONNX form gives another dtype or shape")
            computed.append(tensor)
        return [_result(result, arguments, computed) for result in results]

    def _binding(self, arguments: Sequence[Any]) -> _Binding:
        graph = self._graph
        key = (
            *[(arguments[index].shape, arguments[index].stride()) for index in self._varying],
            *[arguments[index] for index in graph.integers],
            *[arguments[index].item().hex() for index in graph.floats],
        )
        if (binding := self._bindings.get(key)) is None:
            found = (item for item in self._conversions if item.accepts(arguments))
            conversion = next(found, None) or self._convert(arguments)
            value = functools.cache(functools.partial(evaluate, values=graph.bind(arguments)))
            shapes = [
                _sizes(info.shape, value) if graph.is_determined(info.shape) else None
                for info in graph.computed
            ]
            if len(self._bindings) >= tuning.MAX_FEED_SIGNATURES:
                self._bindings.clear()
            results = [_with_values(result, value) for result in graph.results]
            binding = self._bindings[key] = _Binding(conversion, shapes, results)
        return binding

    def _convert(self, arguments: Sequence[Any]) -> Conversion:
        """Make the most general conversion that works. A float is fed once it has changed."""
        if self._failure:
            raise UnsupportedGraphError(self._failure)
        if len(self._conversions) >= tuning.MAX_SPECIALIZATIONS:
            raise UnsupportedGraphError("its ONNX form differs for too many sizes or numbers")
        graph = self._graph
        floats = {index: arguments[index].item().hex() for index in graph.floats}
        self._first_floats = self._first_floats or floats
        changed = [index for index in floats if floats[index] != self._first_floats[index]]
        attempts: list[tuple[bool, list[int]]] = [(True, [])]
        if changed and not graph.returns_f64:  # The exporter computes with a fed float in f32.
            attempts.insert(0, (True, changed))
        if graph.integers:  # Dynamo passes each symbolic size as an integer too.
            attempts.append((False, []))
        for is_dynamic, fed_floats in attempts:
            try:
                with compile_lock:  # Exporting changes global state, which Dynamo checks.
                    conversion = Conversion(graph, arguments, is_dynamic, fed_floats)
            except UnsupportedGraphError as error:
                reason = str(error)
                break
            except Exception as error:  # Tracing runs arbitrary code.
                reason = f"PyTorch cannot convert it to ONNX: {first_cause(error)}"
            else:
                self._conversions.append(conversion)
                return conversion
        self._failure = reason
        raise UnsupportedGraphError(reason)

    def _compile(self, conversion: Conversion, snapshot: Snapshot) -> tuple[Model, dict[int, str]]:
        """Compile a model with the weights packed, and return it with its remaining inputs."""
        names = conversion.inputs
        weights = {names[index]: host.memory_at(*item) for index, item in snapshot.ranges.items()}
        try:
            model = open_model(
                serialize(conversion.model, "the module", weights),
                threads=torch.get_num_threads(),  # Dynamo captures a new graph if this changes.
                precision=self._precision,
                constant_pool=_packed_weights,
            )
            driver_of(model).default.compile()
        except Exception as error:
            self._give_up(f"its ONNX form cannot be compiled: {first_cause(error)}")
        fed = {index: name for index, name in names.items() if index not in snapshot.ranges}
        snapshot.models[conversion] = model, fed
        return model, fed

    def _give_up(self, reason: str) -> NoReturn:
        self._failure, self._conversions, self._bindings = reason, [], {}
        raise UnsupportedGraphError(reason)


def _sizes(
    expressions: Sequence[Expression], value: Callable[[Expression], Any]
) -> tuple[int, ...]:
    return tuple(int(value(expression)) for expression in expressions)


def _with_values(
    result: int | View | Scalar, value: Callable[[Expression], Any]
) -> int | View | Scalar:
    if isinstance(result, View):
        shape, strides = _sizes(result.shape, value), _sizes(result.strides, value)
        return result._replace(shape=shape, strides=strides, offset=int(value(result.offset)))
    if isinstance(result, Scalar):
        return result._replace(value=value(result.value))
    return result


def _result(result: int | View | Scalar, arguments: Sequence[Any], computed: list[Any]) -> Any:
    if isinstance(result, int):
        return computed[result]
    if isinstance(result, Scalar):
        return result.convert(result.value)
    base = (arguments if result.is_of_argument else computed)[result.base]
    base = base if result.requires_grad else base.detach()
    return base.as_strided(result.shape, result.strides, base.storage_offset() + result.offset)
