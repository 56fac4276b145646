"""From a graph to a program: the passes, the plan and the link, as the settings ask."""

import itertools
from functools import partial

from emery.backends.cpu import faster_in_f32, plan_native, plan_reference
from emery.base.locks import fork_blocking_lock
from emery.base.memory import reporting_out_of_memory
from emery.compiler.options import Options
from emery.formats.files import MappedFiles
from emery.ir.graph import Graph
from emery.passes import lower_precision, optimize
from emery.runtime.bodies import compile_bodies
from emery.runtime.constants import ConstantPool
from emery.runtime.program import LinkContext, Program

# One graph is compiled at a time, and never during a fork, which would copy it half made.
compile_lock = fork_blocking_lock()


class GraphCompiler:
    """For one graph and its bodies. Compilers that share a `pool` store equal weights once."""

    def __init__(self, files: MappedFiles, settings: Options, pool: ConstantPool | None) -> None:
        self._files, self._settings, self._pool = files, settings, pool
        self._random_steps = itertools.count()

    def optimize(self, graph: Graph) -> Graph:
        first, *fallbacks = self._settings.executors
        if first != "numpy":
            optimize(graph)
        if (precision := self._settings.precision) != "f32":
            lower_precision(graph, precision, faster_in_f32(graph, self._settings.target))
        if first == "onednn":
            from emery.backends.onednn import (
                offload_to_onednn,  # Most programs never need the bindings.
            )

            offload_to_onednn(graph, self._settings.threads, exclusively=not fallbacks)
        for node in graph.nodes:
            for body in node.bodies.values():
                self.optimize(body)
        return graph

    def compile(self, graph: Graph) -> Program:
        program = self._link(graph, False)
        for step in program.all_steps() if self._settings.prints_plan else ():
            print(f"{step.executor}: {step.name} {step.nodes}")
        return program

    def _link(self, graph: Graph, is_prepared: bool) -> Program:
        settings = self._settings
        with compile_lock, reporting_out_of_memory("to compile the model"):
            self._files.check_unchanged()
            graph = graph if is_prepared else self.optimize(graph)
            is_reference = settings.executors == ("numpy",)
            plan = (
                plan_reference(graph)
                if is_reference
                else plan_native(graph, settings.target, settings.precision)
            )
            context = LinkContext(
                settings.target,
                settings.threads,
                settings.progress,
                partial(compile_bodies, compile_graph=self._link),
                self._new_seed,
                self._pool,
            )
            program = Program(plan, context)
            self._files.release_pages()
        return program

    def _new_seed(self) -> tuple[int, int] | None:
        seed = self._settings.seed
        return None if seed is None else (seed, next(self._random_steps))
