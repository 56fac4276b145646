"""The bodies of control flow, as programs of their own that a NumPy step calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim
from emery.base.guards import RequirementCheck
from emery.ir.graph import Graph
from emery.ops.control import DeferredGraph
from emery.plan.views import Buffer
from emery.runtime.interpreter import as_contiguous
from emery.runtime.program import Body, Program

Compile = Callable[[Graph, bool], Program]  # The flag says that the passes have run already.

_LATE_GRAPHS_KEPT = 8


class CompiledBody:
    def __init__(self, program: Program) -> None:
        self.program, plan = program, program.plan
        self.programs: Sequence[Program] = [program]
        self._names = list(plan.inputs)
        self._tensors = [at for at, b in enumerate(plan.inputs.values()) if not b.is_boxed]
        self._symbols = [
            (name, position, axis)
            for position, buffer in enumerate(plan.inputs.values())
            for axis, size in enumerate(buffer.shape)
            if (name := dim.symbol_name(size))
        ]
        found_later = plan.defined_symbols
        on_entry = [item for item in plan.requirements if item.symbols.isdisjoint(found_later)]
        self._check = RequirementCheck(on_entry, {})

    def __call__(self, sizes: Mapping[str, int]) -> _Entry:
        return _Entry(self, sizes)

    def run(self, arguments: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
        arguments, sizes = list(arguments), dict(outer_sizes)
        for position in self._tensors:
            arguments[position] = as_contiguous(arguments[position])
        for name, position, axis in self._symbols:
            sizes[name] = arguments[position].shape[axis]
        self._check(sizes)
        return self.program.compute(dict(zip(self._names, arguments, strict=True)), sizes)


class _Entry(NamedTuple):
    body: CompiledBody
    sizes: Mapping[str, int]

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.body.run(arguments, self.sizes)

    def no_rows(self, position: int) -> np.ndarray:
        port = list(self.body.program.plan.outputs.values())[position]
        if isinstance(port, Buffer) and port.is_boxed:
            return np.empty(0, np.float32)  # Not even the rank of a row is known.
        # A size that only the body would have found counts as zero.
        sizes = defaultdict(int, self.sizes)
        shape = port.shape if isinstance(port, Buffer) else port.sizes.shape
        known = {name: sizes[name] for name in dim.symbols_of(shape)}
        return np.empty([0, *(max(dim.evaluate(size, known), 0) for size in shape)], port.dtype)


class DeferredBody:
    """Compiled when first run, once for each combination of its arguments' ranks and dtypes."""

    def __init__(self, graph: DeferredGraph, compile_graph: Compile) -> None:
        self._graph, self._compile = graph, compile_graph
        self.programs: Sequence[Program] = []
        self._compiled: dict[tuple, CompiledBody] = {}

    def __call__(self, sizes: Mapping[str, int]) -> Callable[..., list[Any]]:
        return lambda *arguments: self._body(self._graph.key(arguments)).run(arguments, sizes)

    def _body(self, key: tuple) -> CompiledBody:
        body = self._compiled.get(key)
        if body is None:
            body = CompiledBody(self._compile(self._graph.make(key), False))
            if len(self._compiled) >= _LATE_GRAPHS_KEPT:
                self._compiled.clear()
            self._compiled[key] = body
        return body


def compile_bodies(attributes: dict[str, Any], compile_graph: Compile) -> dict[str, Body]:
    """Remove the graphs from `attributes`, so that the weights they were made from can go."""
    bodies: dict[str, Body] = {}
    for name, item in list(attributes.items()):
        if isinstance(item, Graph):
            bodies[name] = CompiledBody(compile_graph(attributes.pop(name), True))
        elif isinstance(item, DeferredGraph):
            bodies[name] = DeferredBody(attributes.pop(name), compile_graph)
    return bodies
