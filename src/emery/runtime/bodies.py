"""The bodies of control-flow nodes, compiled as separate programs that a NumPy step calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emery.base import dim, tuning
from emery.base.dtypes import F32
from emery.base.guards import RequirementCheck
from emery.ir.graph import Graph
from emery.ops.control_flow import DeferredGraph
from emery.plan.views import Buffer
from emery.runtime.interpreter import as_contiguous
from emery.runtime.program import BodyRunner, Program

# Compiles a graph. The flag is True if the passes have already run on it.
Compile = Callable[[Graph, bool], Program]


class CompiledBody:
    """A `BodyRunner` whose program is compiled ahead of its first run."""

    def __init__(self, program: Program) -> None:
        self.program, plan = program, program.plan
        self.programs: Sequence[Program] = [program]
        self._names = list(plan.inputs)
        self._tensor_positions = [
            index for index, b in enumerate(plan.inputs.values()) if not b.is_boxed
        ]
        self._symbols = [
            (name, position, axis)
            for position, buffer in enumerate(plan.inputs.values())
            for axis, size in enumerate(buffer.shape)
            if (name := dim.symbol_name(size))
        ]
        bound_later = plan.data_dependent_symbols
        on_entry = [item for item in plan.requirements if item.symbols.isdisjoint(bound_later)]
        self._check = RequirementCheck(on_entry, {})

    def __call__(self, sizes: Mapping[str, int]) -> _BoundBody:
        return _BoundBody(self, sizes)

    def run(self, arguments: Sequence[Any], outer_sizes: Mapping[str, int]) -> list[Any]:
        """Bind the body's own symbols from the arguments, check its requirements, and run it."""
        arguments, sizes = list(arguments), dict(outer_sizes)
        for position in self._tensor_positions:
            arguments[position] = as_contiguous(arguments[position])
        for name, position, axis in self._symbols:
            sizes[name] = arguments[position].shape[axis]
        self._check(sizes)
        return self.program.compute(dict(zip(self._names, arguments, strict=True)), sizes)


class _BoundBody(NamedTuple):
    """A compiled body with the enclosing graph's symbols bound, as its operator calls it."""

    body: CompiledBody
    sizes: Mapping[str, int]

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.body.run(arguments, self.sizes)

    def empty_scan_output(self, position: int) -> np.ndarray:
        """The scan output at `position` for a loop that ran zero iterations."""
        port = list(self.body.program.plan.outputs.values())[position]
        if isinstance(port, Buffer) and port.is_boxed:
            return np.empty(0, F32)  # Not even the rank of an iteration's result is known.
        # A size that only a run of the body would determine counts as zero.
        sizes = defaultdict(int, self.sizes)
        shape = port.shape if isinstance(port, Buffer) else port.sizes.shape
        known = {name: sizes[name] for name in dim.symbols_of(shape)}
        return np.empty([0, *(max(dim.evaluate(size, known), 0) for size in shape)], port.dtype)


class DeferredBody:
    """A `BodyRunner` compiled on first use, for each combination of argument ranks and dtypes."""

    def __init__(self, graph: DeferredGraph, compile_graph: Compile) -> None:
        self._graph, self._compile = graph, compile_graph
        self.programs: Sequence[Program] = []
        self._compiled: dict[tuple, CompiledBody] = {}

    def __call__(self, sizes: Mapping[str, int]) -> Callable[..., list[Any]]:
        return lambda *arguments: self._body(self._graph.key(arguments)).run(arguments, sizes)

    def _body(self, key: tuple) -> CompiledBody:
        body = self._compiled.get(key)
        if body is None:
            body = CompiledBody(self._compile(self._graph.build_graph(key), False))
            if len(self._compiled) >= tuning.MAX_DEFERRED_BODIES:
                self._compiled.clear()
            self._compiled[key] = body
        return body


def compile_bodies(attributes: dict[str, Any], compile_graph: Compile) -> dict[str, BodyRunner]:
    """Compile the graphs among a step's attributes, and remove them so their weights are freed."""
    bodies: dict[str, BodyRunner] = {}
    for name, item in list(attributes.items()):
        if isinstance(item, Graph):
            bodies[name] = CompiledBody(compile_graph(attributes.pop(name), True))
        elif isinstance(item, DeferredGraph):
            bodies[name] = DeferredBody(attributes.pop(name), compile_graph)
    return bodies
