"""The pipeline from a graph to a program: passes, planning and linking."""

import itertools
from functools import partial

from emery import passes
from emery.backends.cpu import faster_in_f32, plan_native, plan_reference
from emery.base.locks import fork_blocking_lock
from emery.base.memory import reporting_out_of_memory
from emery.compiler.options import Options
from emery.formats.files import MappedFiles
from emery.ir.graph import Graph
from emery.runtime.bodies import compile_bodies
from emery.runtime.constants import ConstantPool
from emery.runtime.program import LinkContext, Program

# One graph is compiled at a time, and never during a fork, which would copy it half built.
compile_lock = fork_blocking_lock()


class GraphCompiler:
    """Compiles one graph and its bodies.

    Compilers that share a constant pool store equal weights once.
    """

    def __init__(
        self, files: MappedFiles, options: Options, constant_pool: ConstantPool | None
    ) -> None:
        self._files, self._options, self._constant_pool = files, options, constant_pool
        self._random_steps = itertools.count()

    def optimize(self, graph: Graph) -> Graph:
        """Run the passes that the options call for on the graph and its bodies, in place."""
        first, *fallbacks = self._options.executors
        if first != "numpy":
            passes.optimize(graph)
        if (precision := self._options.precision) != "f32":
            passes.lower_precision(graph, precision, faster_in_f32(graph, self._options.target))
        if first == "onednn":
            # Imported late, since most users never need this backend.
            from emery.backends.onednn import offload_to_onednn

            offload_to_onednn(graph, self._options.threads, exclusively=not fallbacks)
        for node in graph.nodes:
            for body in node.bodies.values():
                self.optimize(body)
        return graph

    def compile(self, graph: Graph) -> Program:
        """Optimize, plan and link the graph, and print the plan if the options say so."""
        program = self._compile_graph(graph, is_optimized=False)
        if self._options.prints_plan:
            for step in program.all_steps():
                print(f"{step.executor}: {step.name} {step.nodes}")
        return program

    def _compile_graph(self, graph: Graph, is_optimized: bool) -> Program:
        """Compile the top-level graph, or a body that is a program of its own."""
        options = self._options
        with compile_lock, reporting_out_of_memory("to compile the model"):
            self._files.check_unchanged()
            if not is_optimized:
                self.optimize(graph)
            if options.executors == ("numpy",):
                plan = plan_reference(graph)
            else:
                plan = plan_native(graph, options.target, options.precision)
            context = LinkContext(
                options.target,
                options.threads,
                options.progress,
                partial(compile_bodies, compile_graph=self._compile_graph),
                self._next_seed,
                self._constant_pool,
            )
            program = Program(plan, context)
            self._files.release_pages()
        return program

    def _next_seed(self) -> tuple[int, int] | None:
        """The seed of the next random step: the user's, paired with the step's number."""
        seed = self._options.seed
        return None if seed is None else (seed, next(self._random_steps))
