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
from emery.compiler import (
    Driver,
    Specialization,
    StateSpec,
    StreamSpecialization,
    initial_shape,
)
from emery.export.library.functions import Design
from emery.export.library.run_call import Carried, run_call
from emery.export.library.stream_calls import flush_call, push_call
from emery.export.library.tensors import Signature
from emery.ir.graph import Graph
from emery.ir.types import Boxed, Type
from emery.ops.spatial import NHWC_SUFFIX
from emery.plan.steps import Plan

_HOPED = "two sizes that an export without --any-sizes relies on"


@dataclass(frozen=True)
class Form:
    """As a `stream` along that symbol, as a state if there is a `carry`, or else run whole."""

    stream: str | None = None
    carry: Mapping[str, str] | None = None
    any_sizes: bool = False


def design_for(model: Model, form: Form) -> Design:
    variants = driver_of(model)
    inputs = {item.name: variants.types.shared[item.name] for item in model.inputs}
    if form.stream is not None:
        return _stream_design(variants, inputs, form.stream)
    request, pairs = variants.default_key, dict[str, str]()
    if form.carry is not None:
        pairs = dict(variants.carried_pairs(form.carry))
        request = variants.state_key(StateSpec(tuple(pairs.items())))
    variant = variants.specialize(request, shared=not form.any_sizes)
    graph = variant.optimized_graph()
    _check_kernels(graph)
    signature = Signature(
        {n: variant.input_types.get(n, t) for n, t in inputs.items() if n not in pairs.values()},
        {name: type_ for name, type_ in variant.output_types.items() if name not in pairs},
    )
    _check_types(signature)
    carried = {
        name: _carried(variants, variant, signature, name, output)
        for output, name in pairs.items()
        if name in variant.input_types
    }
    guards = [replace(hope, subject=_HOPED) for hope in variant.check_guards.requirements]
    call = partial(run_call, binder=variant.binder, guards=guards, carried=carried)
    return Design(_plan(variants, graph), signature, {"run": call}, has_state=bool(pairs))


def _stream_design(variants: Driver, inputs: dict[str, Type], symbol: str) -> Design:
    stream = StreamSpecialization(variants, symbol, variants.graph_compiler().optimize)
    _check_kernels(stream.program)
    signature = Signature(inputs | stream.input_types, stream.output_types)
    _check_types(signature)
    calls = {"push": partial(push_call, stream=stream), "flush": partial(flush_call, stream=stream)}
    return Design(
        _plan(variants, stream.program), signature, calls, has_state=True, delay=stream.delay()
    )


def _plan(variants: Driver, graph: Graph) -> Plan:
    settings = variants.options
    return plan_native(graph, settings.target, settings.precision, writes_outputs=True)


def _check_kernels(graph: Graph) -> None:
    if lines := dict.fromkeys(f"\n  {line}" for line in _without_kernels(graph)):
        raise UnsupportedOperatorError(
            "these nodes run in NumPy, which an exported model does not have; --output can stop "
            f"before them, and --input can give sizes that some lack:{''.join(lines)}"
        )


def _without_kernels(graph: Graph) -> Iterator[str]:
    for node in itertools.filterfalse(has_kernel, graph.nodes):
        reason = ", whose size depends on the data" * bool(node.new_symbols)
        yield f"{node.op.name.removesuffix(NHWC_SUFFIX)} at {list_names(node.origins)}{reason}"
        for body in node.bodies.values():
            yield from _without_kernels(body)


def _check_types(signature: Signature) -> None:
    for side, types in zip(("input", "output"), signature, strict=True):
        for name, type_ in types.items():
            _check_type(side, name, type_)


def _check_type(side: str, name: str, type_: Type) -> None:
    if isinstance(type_, Boxed) or type_.dtype not in PRIMITIVE:
        raise UnsupportedOperatorError(
            f"{side} {name!r} is {type_}, but an exported model takes and gives only tensors of "
            f"known rank, of {', '.join(PRIMITIVE.names)}"
        )


def _carried(
    variants: Driver, variant: Specialization, signature: Signature, name: str, output: str
) -> Carried:
    type_, result = variant.input_types[name], variant.output_types[output]
    _check_type("input", name, type_)
    _check_type("output", output, result)
    stored = (
        variants.source.build({}, [name]).outputs[name].array
        if name in variants.overridable
        else None
    )
    fed = (
        size
        for key in signature.inputs
        if key in variant.input_types
        for size in signature.inputs[key].shape
    )
    told = set(filter(None, map(dim.symbol_name, fed)))
    shape = initial_shape(type_, result, told) if stored is None else stored.shape
    if shape is None:
        raise DimensionMismatchError(
            f"the other inputs do not tell the shape of {name!r}, which is {type_}; "
            "give it with --input"
        )
    return Carried(output, shape, result.shape, stored, variant.kv_caches.get(name))
