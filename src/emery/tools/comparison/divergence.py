"""Find the first node whose values differ."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.tools.comparison.distance import Distance, distance
from emery.tools.comparison.engines import Engine


class Divergence(NamedTuple):
    """The first node whose output differs between two engines.

    `needs_fusion` means that the difference vanishes when the earlier tensors are made outputs too,
    which prevents fusion.
    """

    node: str
    tensor: str
    distance: Distance
    needs_fusion: bool


class Comparison:
    """A comparison of two engines on one model, whose unoptimized graph is given.

    `outputs` holds the distance for each of the model's outputs. If the second engine runs another
    model, `shared` names the tensors that it has too.
    """

    def __init__(
        self,
        graph: Graph,
        engines: tuple[Engine, Engine],
        tolerance: float,
        shared: Container[str] | None = None,
    ) -> None:
        self._graph, self._engines, self._tolerance = graph, engines, tolerance
        order = {node: number for number, node in enumerate(graph.nodes)}
        # A value that has several names keeps the first.
        names = {
            value: name
            for name, value in reversed(named_tensors(graph).items())
            if shared is None or name in shared
        }
        producers = {
            name: value.producer
            for value, name in names.items()
            if value.producer in order and (not value.boxed or value in graph.outputs.values())
        }
        # Each tensor that can be compared, with its producer, in topological order.
        self._producers = {
            n: p for n, p in sorted(producers.items(), key=lambda i: order[i[1]]) if p
        }
        self.outputs = self._distances(graph.outputs)

    @property
    def agrees(self) -> bool:
        return not self._first_mismatch(self.outputs)

    def first_divergence(self) -> Divergence | None:
        """Find the first tensor beyond the tolerance, even if the model's outputs agree."""
        if self._producers and (found := self._first_mismatch(self._distances(self._producers))):
            return self._divergence(*found, needs_fusion=False)
        # Requesting every tensor prevents fusion, so a fusion bug needs one request at a time.
        if found := self._first_mismatch(self.outputs):
            return self._bisect(*found)
        return None

    def _bisect(self, name: str, difference: Distance) -> Divergence:
        """Search a wrong tensor's ancestors for the first wrong one, one request at a time."""
        suspects = self._ancestors(name)
        while suspects:
            middle = suspects[len(suspects) // 2]
            earlier = set(self._ancestors(middle))
            if found := self._first_mismatch(self._distances([middle])):
                name, difference = found
                suspects = [item for item in suspects if item in earlier]
            else:
                suspects = [item for item in suspects if item not in earlier and item != middle]
        return self._divergence(name, difference, needs_fusion=True)

    def _ancestors(self, name: str) -> list[str]:
        """List the tensors that this one is computed from, in topological order."""
        start = self._producer(name)
        reached = {start}
        for node in reversed(self._graph.nodes):
            if node in reached:
                reached.update(value.producer for value in node.operands)
        return [n for n, node in self._producers.items() if node in reached and node is not start]

    def _producer(self, name: str) -> Node | None:
        return self._producers.get(name) or self._graph.outputs[name].producer

    def _divergence(self, name: str, difference: Distance, needs_fusion: bool) -> Divergence:
        node = self._producer(name)
        return Divergence(
            node.origins[-1] if node and node.origins else name, name, difference, needs_fusion
        )

    def _distances(self, names: Iterable[str]) -> dict[str, Distance]:
        results, expected = (engine(list(names)) for engine in self._engines)
        return {name: distance(results[name], expected[name]) for name in results}

    def _first_mismatch(self, distances: dict[str, Distance]) -> tuple[str, Distance] | None:
        return next((item for item in distances.items() if item[1].error > self._tolerance), None)


def named_tensors(graph: Graph) -> dict[str, Value]:
    """Return the tensors that can be requested as outputs, by name."""
    values = (value for node in graph.nodes for value in node.outputs)
    is_unnamed = GraphBuilder(graph).is_unnamed
    return graph.outputs | (graph.source_values or {v.name: v for v in values if not is_unnamed(v)})
