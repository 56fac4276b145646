"""What all the streams of a model along one symbol share: the program, and its arithmetic."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from emery.base import dim
from emery.base.errors import DimensionMismatchError, ModelError, unknown_name
from emery.base.size_evaluator import compile_sizes
from emery.compiler.driver import Driver
from emery.compiler.specialization import build_graph
from emery.compiler.symbol_merging import merge_symbols
from emery.ir.graph import Graph
from emery.passes.streaming import to_streaming_graph
from emery.passes.streaming.clock import AFTER, BEFORE, FINAL, STARTED
from emery.runtime.binder import SymbolBinder

_LONGEST_DELAY = 2**40
_HOPED = "two sizes that the stream's plan relies on"


Made = TypeVar("Made")


class StreamSpecialization(Generic[Made]):
    """`signals` are the inputs that have an axis of time, and `flowing` are such outputs.

    Its `program` is what `make` gives for the graph of one call, whose symbols are the `counts`.
    """

    def __init__(self, variants: Driver, symbol: str, make: Callable[[Graph], Made]) -> None:
        self.driver, self.symbol = variants, symbol
        source, outputs, fed = (
            variants.source,
            variants.default_key.outputs,
            variants.default.input_types,
        )
        types = {name: type_ for name, type_ in variants.types.shared.items() if name in fed}
        symbols = dim.symbols_of(size for type_ in types.values() for size in type_.shape)
        if symbol not in symbols:
            raise unknown_name("symbol", symbol, sorted(symbols))
        assumed = variants.types.assumed
        graph = build_graph(source, types, outputs, True)
        self.input_types = merge_symbols(types, graph, {symbol, *assumed.symbols})
        if self.input_types != types:
            graph = build_graph(source, self.input_types, outputs, True)
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.streamed_inputs = [
            n for n, t in self.input_types.items() if symbol in dim.symbols_of(t.shape)
        ]
        hoped = [
            replace(hope, subject=_HOPED)
            for hope in (graph.guards.requirements if graph.guards else ())
        ]
        required = [*assumed.requirements, *graph.requirements, *hoped]
        chunked = to_streaming_graph(graph, symbol)
        required += chunked.flush_requirements
        untimed = (item for item in required if symbol not in item.symbols)
        self.binder = SymbolBinder(self.input_types, untimed)
        self.check_whole = SymbolBinder(self.input_types, required).check
        self.histories, self.carried, self.streamed_outputs = (
            chunked.histories,
            chunked.carried,
            chunked.streamed_outputs,
        )
        self.counts = chunked.sizes
        if (
            unbound := dim.symbols_of(chunked.sizes.values())
            - symbols
            - {AFTER, BEFORE, FINAL, STARTED}
        ):
            raise ModelError(
                f"a stream's lengths may not depend on the data, as {min(unbound)} does"
            )
        self._names, self._evaluate = list(chunked.sizes), compile_sizes(chunked.sizes.values())
        self.program = make(chunked.graph)

    def sizes(
        self, others: Mapping[str, int], before: int | None, after: int, is_final: bool
    ) -> dict[str, int]:
        """For a call that takes the signal from `before`, if it has begun, to `after`."""
        counters = {BEFORE: before or 0, AFTER: after, STARTED: before is not None, FINAL: is_final}
        values = self._evaluate({**others, **counters})
        if min(values) < 0:
            raise DimensionMismatchError(f"the model cannot be streamed to {self.symbol} = {after}")
        return {**others, **dict(zip(self._names, values))}  # noqa: B905, since `strict` is slow.

    def delay(self) -> int:
        def has_begun(arrived: int) -> bool:
            leads = (
                dim.substitute(p.lead, {self.symbol: arrived})
                for p in self.streamed_outputs.values()
            )
            return all(dim.bounds(lead)[1] > 0 for lead in leads)

        return bisect.bisect_left(range(1, _LONGEST_DELAY), True, key=has_begun)
