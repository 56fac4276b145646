"""Find the first node whose values differ."""

from collections.abc import Iterable
from typing import NamedTuple

from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.tools.comparison.distance import Distance, distance
from emery.tools.comparison.engines import Engine


class Divergence(NamedTuple):
    """If it `needs_fusion`, it vanishes when the tensors before it are outputs too."""

    node: str
    tensor: str
    distance: Distance
    needs_fusion: bool


class Comparison:
    """`graph` is the model as it was read."""

    def __init__(self, graph: Graph, engines: tuple[Engine, Engine], tolerance: float) -> None:
        self._graph, self._engines, self._tolerance = graph, engines, tolerance
        order = {node: number for number, node in enumerate(graph.nodes)}
        named = {value: name for name, value in reversed(_tensors(graph).items())}
        made = {
            name: value.producer
            for value, name in named.items()
            if value.producer in order and (not value.boxed or value in graph.outputs.values())
        }
        self._producers = {n: p for n, p in sorted(made.items(), key=lambda i: order[i[1]]) if p}
        self.outputs = self._distances(graph.outputs)

    @property
    def agrees(self) -> bool:
        return not self._beyond(self.outputs)

    def first_divergence(self) -> Divergence | None:
        """Among all tensors, even if the outputs agree."""
        if self._producers and (found := self._beyond(self._distances(self._producers))):
            return self._divergence(*found, False)
        # Asking for every tensor prevents fusion, so a fault there shows only one at a time.
        if found := self._beyond(self.outputs):
            return self._bisected(*found)
        return None

    def _bisected(self, name: str, apart: Distance) -> Divergence:
        suspects = self._ancestors(name)
        while suspects:
            middle = suspects[len(suspects) // 2]
            earlier = set(self._ancestors(middle))
            if found := self._beyond(self._distances([middle])):
                (name, apart), suspects = found, [item for item in suspects if item in earlier]
            else:
                suspects = [item for item in suspects if item not in earlier and item != middle]
        return self._divergence(name, apart, True)

    def _ancestors(self, name: str) -> list[str]:
        start = self._producer(name)
        reached = {start}
        for node in reversed(self._graph.nodes):
            if node in reached:
                reached.update(value.producer for value in node.operands)
        return [n for n, node in self._producers.items() if node in reached and node is not start]

    def _producer(self, name: str) -> Node | None:
        return self._producers.get(name) or self._graph.outputs[name].producer

    def _divergence(self, name: str, apart: Distance, needs_fusion: bool) -> Divergence:
        node = self._producer(name)
        return Divergence(
            node.origins[-1] if node and node.origins else name, name, apart, needs_fusion
        )

    def _distances(self, names: Iterable[str]) -> dict[str, Distance]:
        results, expected = (engine(list(names)) for engine in self._engines)
        return {name: distance(results[name], expected[name]) for name in results}

    def _beyond(self, distances: dict[str, Distance]) -> tuple[str, Distance] | None:
        return next((item for item in distances.items() if item[1].error > self._tolerance), None)


def _tensors(graph: Graph) -> dict[str, Value]:
    """Those that can be asked for."""
    made = (value for node in graph.nodes for value in node.outputs)
    is_unnamed = GraphBuilder(graph).is_unnamed
    return graph.outputs | (graph.named or {v.name: v for v in made if not is_unnamed(v)})
