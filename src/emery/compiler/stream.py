"""A model compiled for streaming along one symbol, which all such streams share."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from emery.base import dim
from emery.base.errors import DimensionMismatchError, ModelError, unknown_name_error
from emery.base.size_evaluator import compile_sizes
from emery.compiler.driver import Driver
from emery.compiler.specialization import build_graph
from emery.compiler.symbol_merging import merge_symbols
from emery.ir.graph import Graph
from emery.passes.streaming import to_streaming_graph
from emery.passes.streaming.frame_counter import AFTER, BEFORE, FINAL, STARTED
from emery.runtime.binder import SymbolBinder

_MAX_DELAY = 2**40  # Where the binary search for the delay ends.
_GUARD_SUBJECT = "two sizes that the stream's plan relies on"

Compiled = TypeVar("Compiled")


class StreamSpecialization(Generic[Compiled]):
    """The graph of one streaming call, and the arithmetic of its sizes.

    Attributes:
        symbol: the symbol of the time axis.
        input_types, output_types: the types for a whole signal.
        streamed_inputs, streamed_outputs: the inputs and outputs that have a time axis.
        histories: the history buffers that the graph takes as inputs.
        carried: the recurrent states. Each is an output, and an input of the next call.
        binder: binds the symbols to a chunk's shapes, and checks what does not depend on time.
        check_whole_signal: checks all requirements, given the length of the whole signal.
        frame_counts: the graph's per-call symbols, as sizes in `BEFORE`, `AFTER`, `STARTED` and
            `FINAL`.
        program: the result of `compile_graph`: a `Program`, or for an export the optimized graph.
    """

    def __init__(
        self, driver: Driver, symbol: str, compile_graph: Callable[[Graph], Compiled]
    ) -> None:
        self.driver, self.symbol = driver, symbol
        source, outputs = driver.source, driver.outputs
        fed = driver.default.input_types
        types = {name: type_ for name, type_ in driver.types.speculative.items() if name in fed}
        symbols = dim.symbols_of(size for type_ in types.values() for size in type_.shape)
        if symbol not in symbols:
            raise unknown_name_error("symbol", symbol, sorted(symbols))
        assumptions = driver.types.assumptions
        graph = build_graph(source, types, outputs, speculative=True)
        self.input_types = merge_symbols(types, graph, {symbol, *assumptions.symbols})
        if self.input_types != types:
            graph = build_graph(source, self.input_types, outputs, speculative=True)
        self.output_types = {name: value.type for name, value in graph.outputs.items()}
        self.streamed_inputs = [
            n for n, t in self.input_types.items() if symbol in dim.symbols_of(t.shape)
        ]
        guards = [
            replace(guard, subject=_GUARD_SUBJECT)
            for guard in (graph.guards.requirements if graph.guards else ())
        ]
        requirements = [*assumptions.requirements, *graph.requirements, *guards]
        streaming = to_streaming_graph(graph, symbol)
        requirements += streaming.flush_requirements
        per_chunk = (item for item in requirements if symbol not in item.symbols)
        self.binder = SymbolBinder(self.input_types, per_chunk)
        self.check_whole_signal = SymbolBinder(self.input_types, requirements).check
        self.histories, self.carried = streaming.histories, streaming.carried
        self.streamed_outputs = streaming.streamed_outputs
        self.frame_counts = streaming.sizes
        known = symbols | {AFTER, BEFORE, FINAL, STARTED}
        if unbound := dim.symbols_of(streaming.sizes.values()) - known:
            raise ModelError(
                f"a stream's lengths may not depend on the data, as {min(unbound)} does"
            )
        self._count_names = list(streaming.sizes)
        self._evaluate_counts = compile_sizes(streaming.sizes.values())
        self.program = compile_graph(streaming.graph)

    def call_sizes(
        self, input_sizes: Mapping[str, int], before: int | None, after: int, is_final: bool
    ) -> dict[str, int]:
        """The symbols' values for a call that advances the time symbol from `before` to `after`.

        `before` is None in the first call.
        """
        progress = {BEFORE: before or 0, AFTER: after, STARTED: before is not None, FINAL: is_final}
        values = self._evaluate_counts({**input_sizes, **progress})
        if min(values) < 0:
            raise DimensionMismatchError(f"the model cannot be streamed to {self.symbol} = {after}")
        # This runs in every call, and `strict` is slow.
        return {**input_sizes, **dict(zip(self._count_names, values))}  # noqa: B905

    def delay(self) -> int:
        """How many input frames beyond the first must arrive before every output has a frame."""

        def has_output(arrived: int) -> bool:
            ready_counts = (
                dim.substitute(schedule.ready, {self.symbol: arrived})
                for schedule in self.streamed_outputs.values()
            )
            return all(dim.bounds(count)[1] > 0 for count in ready_counts)

        return bisect.bisect_left(range(1, _MAX_DELAY), True, key=has_output)
