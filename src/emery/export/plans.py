"""Plan a model for export, and refuse what cannot run without Python."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from emery.api.model import Model, driver_of
from emery.backends.cpu import has_kernel, plan_native
from emery.base import dim
from emery.base.dtypes import PRIMITIVE
from emery.base.errors import DimensionMismatchError, UnsupportedOperatorError, list_names
from emery.base.types import Boxed, Type
from emery.compiler import (
    Driver,
    Specialization,
    StateSpec,
    StreamSpecialization,
    initial_shape,
)
from emery.export.library.functions import ExportPlan
from emery.export.library.run_call import StateInput, run_call
from emery.export.library.stream_calls import flush_call, push_call
from emery.export.library.tensors import LibrarySignature
from emery.ir.graph import Graph
from emery.ops.conv_pool import NHWC_SUFFIX
from emery.plan.steps import Plan

_GUARD_SUBJECT = "two sizes that an export without --any-sizes relies on"


@dataclass(frozen=True)
class ExportMode:
    """How an exported model is called.

    `stream` names the symbol of a stream's time axis. `carry` maps outputs to the inputs that they
    feed in the next call, as for `Model.state`. If both are None, calls are independent.
    `any_sizes` turns shape guards off, so that axes of the same name may differ.
    """

    stream: str | None = None
    carry: Mapping[str, str] | None = None
    any_sizes: bool = False


def plan_export(model: Model, mode: ExportMode) -> ExportPlan:
    """Plan a model for export, and choose the generators of its C calls."""
    driver = driver_of(model)
    inputs = {item.name: driver.types.speculative[item.name] for item in model.inputs}
    if mode.stream is not None:
        return _plan_stream(driver, inputs, mode.stream)
    key, pairs = driver.default_key, dict[str, str]()
    if mode.carry is not None:
        pairs = dict(driver.carried_pairs(mode.carry))
        key = driver.state_key(StateSpec(tuple(pairs.items())))
    specialization = driver.specialize(key, speculative=not mode.any_sizes)
    graph = specialization.optimized_graph()
    _check_kernels(graph)
    signature = LibrarySignature(
        {
            n: specialization.input_types.get(n, t)
            for n, t in inputs.items()
            if n not in pairs.values()
        },
        {name: type_ for name, type_ in specialization.output_types.items() if name not in pairs},
    )
    _check_types(signature)
    state_inputs = {
        name: _state_input(driver, specialization, signature, name, output)
        for output, name in pairs.items()
        if name in specialization.input_types
    }
    guards = [
        replace(guard, subject=_GUARD_SUBJECT) for guard in specialization.check_guards.requirements
    ]
    call = partial(run_call, binder=specialization.binder, guards=guards, state_inputs=state_inputs)
    return ExportPlan(_plan_graph(driver, graph), signature, {"run": call}, has_state=bool(pairs))


def _plan_stream(driver: Driver, inputs: dict[str, Type], symbol: str) -> ExportPlan:
    stream = StreamSpecialization(driver, symbol, driver.graph_compiler().optimize)
    graph = stream.program  # It was only optimized, so it is still a graph.
    _check_kernels(graph)
    signature = LibrarySignature(inputs | stream.input_types, stream.output_types)
    _check_types(signature)
    calls = {"push": partial(push_call, stream=stream), "flush": partial(flush_call, stream=stream)}
    return ExportPlan(
        _plan_graph(driver, graph), signature, calls, has_state=True, delay=stream.delay()
    )


def _plan_graph(driver: Driver, graph: Graph) -> Plan:
    options = driver.options
    return plan_native(graph, options.target, options.precision, writes_outputs=True)


def _check_kernels(graph: Graph) -> None:
    """Refuse a graph in which any node lacks a native kernel."""
    if lines := dict.fromkeys(f"\n  {line}" for line in _describe_numpy_nodes(graph)):
        raise UnsupportedOperatorError(
            "these nodes run in NumPy, which an exported model does not have; --output can stop "
            f"before them, and --input can give sizes that some lack:{''.join(lines)}"
        )


def _describe_numpy_nodes(graph: Graph) -> Iterator[str]:
    for node in itertools.filterfalse(has_kernel, graph.nodes):
        reason = ", whose size depends on the data" if node.new_symbols else ""
        yield f"{node.op.name.removesuffix(NHWC_SUFFIX)} at {list_names(node.origins)}{reason}"
        for body in node.bodies.values():
            yield from _describe_numpy_nodes(body)


def _check_types(signature: LibrarySignature) -> None:
    for side, types in zip(("input", "output"), signature, strict=True):
        for name, type_ in types.items():
            _check_type(side, name, type_)


def _check_type(side: str, name: str, type_: Type) -> None:
    if isinstance(type_, Boxed) or type_.dtype not in PRIMITIVE:
        raise UnsupportedOperatorError(
            f"{side} {name!r} is {type_}, but an exported model takes and gives only tensors of "
            f"known rank, of {', '.join(PRIMITIVE.names)}"
        )


def _state_input(
    driver: Driver,
    specialization: Specialization,
    signature: LibrarySignature,
    name: str,
    output: str,
) -> StateInput:
    """Describe the state input `name`, which `output` feeds, with its initial shape and value."""
    type_, result = specialization.input_types[name], specialization.output_types[output]
    _check_type("input", name, type_)
    _check_type("output", output, result)
    initializer = (
        driver.source.build({}, [name]).outputs[name].array if name in driver.overridable else None
    )
    input_sizes = (
        size
        for key in signature.inputs
        if key in specialization.input_types
        for size in signature.inputs[key].shape
    )
    bound_symbols = set(filter(None, map(dim.symbol_name, input_sizes)))
    shape = (
        initial_shape(type_, result, bound_symbols) if initializer is None else initializer.shape
    )
    if shape is None:
        raise DimensionMismatchError(
            f"the other inputs do not determine the shape of {name!r}, which is {type_}; "
            "give it with --input"
        )
    return StateInput(output, shape, result.shape, initializer, specialization.kv_caches.get(name))
