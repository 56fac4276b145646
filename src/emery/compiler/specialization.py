"""A specialization: a model compiled for certain outputs, from inputs of certain types.

Loading makes the default specialization, and `Model.bind` makes one for exact sizes. Others are
made by the first call that needs them: one that asks for other outputs, overrides an initializer,
carries a state, or has sizes that the default one does not accept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from emery.base import dim
from emery.base.guards import Requirement, RequirementCheck, ShapeGuards
from emery.base.memory import reporting_out_of_memory
from emery.base.types import Type
from emery.compiler.options import Options
from emery.compiler.pipeline import GraphCompiler, compile_lock
from emery.compiler.state import StateSpec
from emery.compiler.symbol_merging import merge_symbols
from emery.formats.source import Source
from emery.ir.graph import Graph
from emery.passes.attention.kv_cache import KVCache, update_kv_caches_in_place
from emery.passes.attention.last_position import keep_last_position
from emery.runtime.binder import SymbolBinder
from emery.runtime.constants import ConstantPool
from emery.runtime.program import Program


@dataclass(frozen=True)
class StepInfo:
    """One step of a model's plan.

    Attributes:
        name: what it computes, such as `MatMul+Relu`.
        executor: what runs it: `native`, `onednn` or `numpy`.
        nodes: the names, in the model's file, of the nodes that it comes from.
    """

    name: str
    executor: str
    nodes: tuple[str, ...]


def build_graph(
    source: Source, inputs: Mapping[str, Type], outputs: Sequence[str], speculative: bool
) -> Graph:
    """Build the graph and infer its types. If speculative, inference may add shape guards."""
    symbols = dim.symbols_of(size for type_ in inputs.values() for size in type_.shape)
    with reporting_out_of_memory("to read the model"):
        return source.build(inputs, outputs, ShapeGuards(symbols) if speculative else None)


class Specialization:
    """A model's graph for certain input types and outputs, and the program compiled from it.

    Types are inferred at once, so that bad sizes are rejected before anything is compiled. A
    speculative specialization accepts only the sizes that its `binder` can bind and that pass
    `check_guards`.

    Attributes:
        input_types, output_types: the program's types, after `merge_symbols` if speculative.
        unmerged_input_types, unmerged_output_types: the types before merging, which also hold for
            sizes that this specialization does not accept.
        kv_caches: the carried inputs that the program updates in place, by name.
        binder: binds the symbols to the feeds' shapes, and checks assumptions and requirements.
        check_guards: raises `DimensionMismatchError` if the symbols' values fail a shape guard.
    """

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, Type],
        outputs: Sequence[str],
        options: Options,
        assumptions: Sequence[Requirement] = (),
        speculative: bool = False,
        *,
        constant_pool: ConstantPool | None = None,
        state: StateSpec | None = None,
    ) -> None:
        self.input_types = self.unmerged_input_types = dict(inputs)
        self._source, self._outputs = source, outputs
        self._compiler = GraphCompiler(source.files, options, constant_pool)
        self._is_speculative = speculative
        self._state = state
        graph = self.loaded_graph()
        self.unmerged_output_types = {name: value.type for name, value in graph.outputs.items()}
        protected = {name for item in assumptions for name in item.symbols}
        if speculative and (merged := merge_symbols(inputs, graph, protected)) != inputs:
            self.input_types = merged
            graph = self.loaded_graph()  # Infer the types again, from the merged symbols.
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.kv_caches = self._apply_state_passes(graph)
        self.binder = SymbolBinder(self.input_types, [*assumptions, *graph.requirements])
        self.check_guards = RequirementCheck(graph.guards.requirements if graph.guards else (), {})
        self._graph: Graph | None = graph  # Compilation consumes it.
        self._program: Program | None = None

    def loaded_graph(self) -> Graph:
        """Build a new copy of the graph as it was read, with inferred types, before any pass."""
        return build_graph(self._source, self.input_types, self._outputs, self._is_speculative)

    def optimized_graph(self) -> Graph:
        """Build a new copy of the graph that the plan is made from."""
        graph = self.loaded_graph()
        self._apply_state_passes(graph)
        return self._compiler.optimize(graph)

    def compile(self) -> Program:
        """Compile the program, unless that has been done."""
        if self._program is None:
            with compile_lock:
                self._program = self._program or self._build_program()
        return self._program

    @property
    def program(self) -> Program:
        """The program, which is compiled on first use."""
        return self.compile() if self._program is None else self._program

    @property
    def steps(self) -> tuple[StepInfo, ...]:
        """The steps of the program and of its bodies. Asking for them compiles it."""
        return tuple(StepInfo(s.name, s.executor, s.nodes) for s in self.program.all_steps())

    def _apply_state_passes(self, graph: Graph) -> dict[str, KVCache]:
        """Rewrite the graph for the state spec, if there is one, and return its KV caches."""
        if not self._state:
            return {}
        for name in self._state.last_only:
            keep_last_position(graph, name)
        return update_kv_caches_in_place(graph, self._state.pairs)

    def _build_program(self) -> Program:
        graph, self._graph = self._graph, None
        if graph is None:  # An earlier attempt was interrupted.
            graph = self.loaded_graph()
            self._apply_state_passes(graph)
        return self._compiler.compile(graph)
