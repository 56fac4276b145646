"""Build a model's graph for certain input types and outputs, inferring all its types."""

from collections.abc import Collection, Mapping, Sequence

from emery.base import dim
from emery.base.guards import EqualityGuards, ShapeGuards
from emery.base.memory import reporting_out_of_memory
from emery.base.types import Type
from emery.compiler.decoders import placeholder_inputs
from emery.compiler.symbol_merging import merge_symbols
from emery.formats.source import Source
from emery.ir.graph import Graph


class InferredGraph:
    """A graph as it was read, before any pass.

    If it is speculative, inference may add shape guards, and the symbols that it shows to be equal
    are merged, except those in `protected`. A general one that `has_kv_caches` still guards that
    the operands of each Concat fit, since a past that must be reshaped cannot be updated in place.

    Attributes:
        input_types, output_types: the graph's types.
        unmerged_output_types: the types before merging, which hold for all sizes.
    """

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, Type],
        outputs: Sequence[str],
        is_speculative: bool,
        protected: Collection[str] = (),
        has_kv_caches: bool = False,
    ) -> None:
        self._source, self._outputs = source, outputs
        self._guards = ShapeGuards if is_speculative else EqualityGuards if has_kv_caches else None
        self.input_types = dict(inputs)
        self._graph: Graph | None = None
        graph = self.take()
        self.unmerged_output_types = {name: value.type for name, value in graph.outputs.items()}
        if is_speculative:
            has_placeholders = bool(placeholder_inputs(source))
            self.input_types = merge_symbols(inputs, graph, protected, has_placeholders)
            if self.input_types != inputs:
                graph = self.take()  # Infer the types again, from the merged symbols.
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.concatenated = [
            name
            for name, value in graph.outputs.items()
            if value.producer and value.producer.op.name in ("Concat", "UpdateCache")
        ]
        self._graph = graph

    def take(self) -> Graph:
        """A graph that the caller may change: the first time the one at hand, and then new ones."""
        graph, self._graph = self._graph, None
        if graph is not None:
            return graph
        symbols = dim.symbols_of(n for type_ in self.input_types.values() for n in type_.shape)
        guards = self._guards(symbols) if self._guards else None
        with reporting_out_of_memory("to read the model"):
            return self._source.build(self.input_types, self._outputs, guards)
