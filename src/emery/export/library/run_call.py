"""The call of a model that is run whole, or with some of its outputs carried to the next call."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dim import Shape
from emery.base.guards import Requirement
from emery.codegen.constants import constant_bytes
from emery.codegen.expr import Expr, select
from emery.codegen.routine import Routine
from emery.export.library import allocation
from emery.export.library.layout import Context
from emery.export.library.running import Runner, result_block
from emery.export.library.shapes import Shapes, bind_symbols, check_requirements
from emery.export.library.sizes import Symbols, evaluate
from emery.export.library.state_buffers import with_room
from emery.export.library.tensors import CallCode
from emery.passes.attention.kv_cache import KVCache
from emery.runtime.binder import SymbolBinder


class Carried(NamedTuple):
    """An input that `output` feeds. It starts as the `stored` value, or else as zeros."""

    output: str
    first_shape: Shape
    next_shape: Shape
    stored: np.ndarray | None
    cache: KVCache | None


def run_call(
    code: CallCode,
    runner: Runner,
    binder: SymbolBinder,
    guards: list[Requirement],
    carried: Mapping[str, Carried],
) -> Routine:
    """Nothing that a later call sees is changed before the plan has run."""
    plan, shapes = runner.plan, code.input_shapes(binder.types)
    held = _held_shapes(code, binder, shapes, carried)
    symbols = bind_symbols(code, binder, shapes | held)
    check_requirements(code, guards, symbols, binder.sources)
    results = runner.results
    code.tell_sizes({name: results[name] for name in code.signature.outputs}, symbols)
    inputs, outputs = code.input_memory(binder.types, symbols), code.output_memory()
    following = {name: evaluate(code, symbols, item.next_shape) for name, item in carried.items()}
    with code.if_(~code.has_begun):
        _start(code, runner, binder, carried, symbols)
    for name, item in carried.items():
        block = code.block(("held", name), is_kept=True)
        if item.cache:
            shape, room = binder.types[name].shape, code.words(("room", name), 1)
            itemsize = plan.inputs[name].dtype.itemsize
            symbols[item.cache.capacity] = with_room(
                code, block, room, item.cache, shape, itemsize, symbols
            )
        inputs[name] = allocation.contents(block)
    runner.run(code, symbols, inputs, outputs)
    for name, item in carried.items():
        if not item.cache:
            allocation.swap(code.block(("held", name)), result_block(code, item.output))
        for axis, size in enumerate(following[name]):
            code.words(("shape", name), len(item.next_shape))[axis] = size
    code.context[Context.HAS_BEGUN] = 1
    return code.succeed("run")


def _held_shapes(
    code: CallCode, binder: SymbolBinder, given: Shapes, carried: Mapping[str, Carried]
) -> dict[str, list[Expr]]:
    told = {
        symbol: actual
        for name, shape in given.items()
        for size, actual in zip(binder.types[name].shape, shape, strict=True)
        if (symbol := dim.symbol_name(size))
    }
    shapes = {}
    for name, item in carried.items():
        first = evaluate(code, told, item.first_shape)
        last = code.words(("shape", name), len(first))
        shapes[name] = [select(code.has_begun, last[axis], n) for axis, n in enumerate(first)]
    return shapes


def _start(
    code: CallCode,
    runner: Runner,
    binder: SymbolBinder,
    carried: Mapping[str, Carried],
    symbols: Symbols,
) -> None:
    for name, item in carried.items():
        dtype, shape = runner.plan.inputs[name].dtype, binder.types[name].shape
        size, *axes = evaluate(code, symbols, [dim.product(shape) * dtype.itemsize, *shape])
        memory = allocation.zeroed(code, code.block(("held", name), is_kept=True), size)
        if item.stored is not None:
            allocation.move(
                memory, code.address_of(constant_bytes(item.stored.astype(dtype).tobytes())), size
            )
        if item.cache:
            code.words(("room", name), 1)[0] = axes[item.cache.axis]
