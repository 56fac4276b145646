"""The specialization of a stream, whose graph computes one call on a chunk of the signal."""

import bisect
from collections.abc import Iterable

from emery.base import dim
from emery.base.errors import ModelError
from emery.compiler.specialization import SpecializedGraph, guards_of
from emery.executable.model import Signature, StreamData
from emery.ir.graph import Graph
from emery.native.binder import BinderBuilder, symbol_sources
from emery.native.stream_advance import advance_program
from emery.passes.streaming import to_streaming_graph
from emery.passes.streaming.frame_counter import AFTER, BEFORE, FINAL, STARTED, FrameSchedule

_MAX_DELAY = 2**40  # Where the binary search for the delay ends.
_GUARD_SUBJECT = "two sizes that the stream's plan relies on"


class StreamGraph(SpecializedGraph):
    """A model's graph for streaming along one symbol.

    Its signature has the types for a whole signal. Its binder binds a chunk's shapes, and checks
    what does not depend on time.
    """

    def _specialize(self, graph: Graph) -> tuple[Graph, Signature]:
        types, symbol = self.inferred.input_types, self._key.stream
        assert symbol is not None
        requirements = [*self._assumptions, *graph.requirements, *guards_of(graph, _GUARD_SUBJECT)]
        streaming, sources = to_streaming_graph(graph, symbol), symbol_sources(types)
        requirements += streaming.flush_requirements
        known = {*sources, AFTER, BEFORE, FINAL, STARTED}
        if unbound := dim.symbols_of(streaming.sizes.values()) - known:
            raise ModelError(
                f"a stream's lengths may not depend on the data, as {min(unbound)} does"
            )
        binder = BinderBuilder(types, types)
        binder.require(item for item in requirements if symbol not in item.symbols)
        whole_signal = (r for r in requirements if symbol in r.symbols and r.symbols <= known)
        stream = StreamData(
            symbol,
            [name for name, type_ in types.items() if symbol in dim.symbols_of(type_.shape)],
            list(streaming.streamed_outputs),
            streaming.carried,
            streaming.histories,
            list(streaming.sizes),
            advance_program(symbol, sources, whole_signal, streaming.sizes, streaming.histories),
            _delay(symbol, streaming.streamed_outputs.values()),
        )
        program, symbols = binder.finish(binder.symbols.values()), list(binder.symbols)
        outputs = self.inferred.output_types
        return streaming.graph, Signature(types, outputs, program, symbols, {}, stream)


def _delay(symbol: str, schedules: Iterable[FrameSchedule]) -> int:
    """How many input frames beyond the first must arrive before every output has a frame."""

    def has_output(arrived: int) -> bool:
        counts = (dim.substitute(schedule.ready, {symbol: arrived}) for schedule in schedules)
        return all(dim.bounds(count)[1] > 0 for count in counts)

    return bisect.bisect_left(range(1, _MAX_DELAY), True, key=has_output)
