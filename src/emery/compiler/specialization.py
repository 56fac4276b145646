"""One way of running a model: certain outputs, from inputs of certain types.

Loading makes the usual variant, and binding makes one of exact sizes. Others are made by the first
call that needs them: one that asks for other outputs, overrides a stored value, carries a state, or
has sizes that the usual one did not expect.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from emery.base import dim
from emery.base.guards import Requirement, RequirementCheck, ShapeGuards
from emery.base.memory import reporting_out_of_memory
from emery.compiler.options import Options
from emery.compiler.pipeline import GraphCompiler, compile_lock
from emery.compiler.state import StateSpec
from emery.compiler.symbol_merging import merge_symbols
from emery.formats.source import Source
from emery.ir.graph import Graph
from emery.ir.types import Type
from emery.passes.attention.kv_cache import KVCache, update_kv_caches_in_place
from emery.passes.attention.last_position import keep_last_position
from emery.runtime.binder import SymbolBinder
from emery.runtime.constants import ConstantPool
from emery.runtime.program import Program


@dataclass(frozen=True)
class StepInfo:
    name: str
    executor: str
    nodes: tuple[str, ...]


def build_graph(
    source: Source, inputs: Mapping[str, Type], outputs: Sequence[str], is_hopeful: bool
) -> Graph:
    symbols = dim.symbols_of(size for type_ in inputs.values() for size in type_.shape)
    with reporting_out_of_memory("to read the model"):
        return source.build(inputs, outputs, ShapeGuards(symbols) if is_hopeful else None)


class Specialization:
    """Types are inferred at once, so that bad sizes are refused before anything is compiled.

    One that `is_hopeful` serves only the usual sizes: those that its `binder` can bind, and that
    pass `check_hopes`. Its `stated_inputs` and `stated_outputs` hold for others too.
    Of the inputs that it is `carrying`, the program takes the `caches` as tapes.
    """

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, Type],
        outputs: Sequence[str],
        settings: Options,
        assumed: Sequence[Requirement] = (),
        is_hopeful: bool = False,
        *,
        pool: ConstantPool | None = None,
        carrying: StateSpec | None = None,
    ) -> None:
        self.input_types = self.stated_inputs = dict(inputs)
        self._source, self._outputs = source, outputs
        self._compiler = GraphCompiler(source.files, settings, pool)
        self.is_speculative, self._carrying = is_hopeful, carrying
        graph = self.loaded_graph()
        self.stated_outputs = {name: value.type for name, value in graph.outputs.items()}
        kept = {name for item in assumed for name in item.symbols}
        if is_hopeful and (merged := merge_symbols(inputs, graph, kept)) != inputs:
            self.input_types = merged
            graph = self.loaded_graph()
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.kv_caches = self._carry(graph)
        self.binder = SymbolBinder(self.input_types, [*assumed, *graph.requirements])
        self.check_guards = RequirementCheck(graph.guards.requirements if graph.guards else (), {})
        self._graph: Graph | None = graph
        self._program: Program | None = None

    def loaded_graph(self) -> Graph:
        """A new copy of the graph as it was read, with its inferred types, before any pass."""
        return build_graph(self._source, self.input_types, self._outputs, self.is_speculative)

    def optimized_graph(self) -> Graph:
        """A new copy of the graph that the plan is made from."""
        graph = self.loaded_graph()
        self._carry(graph)
        return self._compiler.optimize(graph)

    @property
    def program(self) -> Program:
        if self._program is None:
            with compile_lock:
                self._program = self._program or self._compile()
        return self._program

    @property
    def steps(self) -> tuple[StepInfo, ...]:
        return tuple(StepInfo(s.name, s.executor, s.nodes) for s in self.program.all_steps())

    def _carry(self, graph: Graph) -> dict[str, KVCache]:
        if not self._carrying:
            return {}
        for name in self._carrying.last_only:
            keep_last_position(graph, name)
        return update_kv_caches_in_place(graph, self._carrying.pairs)

    def _compile(self) -> Program:
        graph, self._graph = self._graph, None
        if graph is None:  # An earlier attempt was interrupted.
            self._carry(graph := self.loaded_graph())
        return self._compiler.compile(graph)
