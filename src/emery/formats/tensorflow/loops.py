"""While. Where a loop's count is plain and its lists are only filled, it runs as native code."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import Error, ModelError, UnsupportedOperatorError
from emery.formats.tensorflow.graphs import PASSING, Body, Node, Port, Stored
from emery.formats.tensorflow.items import Call, Handle, Item, TensorList
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.subgraphs import trace_body
from emery.ir.types import PartialTensorType
from emery.ops.control import repeat, repeat_while

# Which input of each is the list.
_LIST_WRITES = {"TensorListSetItem": 0, "TensorArrayWriteV3": 3}


class Roles:
    """What a loop's body does with the item in each position."""

    def __init__(self, test: Body, step: Body) -> None:
        if len(step.results) != len(step.parameters):
            raise ModelError(
                f"its body takes {len(step.parameters)}, but gives {len(step.results)}"
            )
        self._nodes = {node.name: node for node in step.nodes}
        readers = Counter(port for node in step.nodes for port in node.inputs)
        readers.update(step.results)
        tested = {port for node in test.nodes for port in node.inputs}
        self.unchanged, self.only_written, self.counting = set(), set(), set()
        for at, (parameter, result) in enumerate(zip(step.parameters, step.results, strict=True)):
            chain = list(self._chain(result, through_writes=True))
            if self._source(result) == parameter:
                self.unchanged.add(at)
            elif chain[-1] == parameter and all(readers[port] == 1 for port in chain):
                self.only_written.update(
                    [at] if tested.isdisjoint(test.parameters[at:][:1]) else []
                )
            elif self._adds_one(self._nodes.get(self._source(result).node), parameter):
                self.counting.add(at)

    def _chain(self, port: Port, through_writes: bool) -> Iterator[Port]:
        yield port
        while node := self._nodes.get(port.node):
            if node.kind not in PASSING and not (through_writes and node.kind in _LIST_WRITES):
                break
            yield (port := node.inputs[_LIST_WRITES.get(node.kind, 0)])

    def _source(self, port: Port) -> Port:
        return list(self._chain(port, through_writes=False))[-1]

    def _adds_one(self, node: Node | None, parameter: Port) -> bool:
        if not node or node.kind not in ("Add", "AddV2"):
            return False
        first, second = map(self._source, node.inputs)
        addend = self._nodes.get(second.node)
        stored = addend.attributes.get("value") if addend and addend.kind == "Const" else None
        return first == parameter and isinstance(stored, Stored) and stored.read().tolist() == 1


class Loop:
    def __init__(self, test: Call, step: Call, initial: Sequence[Item], roles: Roles) -> None:
        self._test, self._step, self._initial, self._roles = test, step, list(initial), roles
        changing = [
            (at, item)
            for at, item in enumerate(initial)
            if at not in roles.unchanged and not isinstance(item, Handle)
        ]
        self._filled = {
            at: item
            for at, item in changing
            if at in roles.only_written and isinstance(item, TensorList)
        }
        self._carried = [at for at, _ in changing if at not in self._filled]
        self._grows: dict[int, bool] = {}
        self._write_counts: dict[int, int] = {}

    def run(self, build: GraphBuilder) -> list[Item]:
        first = self._tensors(build, self._initial)
        if (count := self._count(build, first)) is None:
            results = repeat_while(build, self._holds, first, self._once)
        else:
            results = repeat(build, build.size(count), first, lambda b, v: self._once(b, v[1:]))
        last, stacks = self._items(build, results), iter(results[len(first) :])
        for at, filled in self._filled.items():
            # The writes of all iterations, in the order in which they were made.
            parts = [(next(stacks), next(stacks)) for _ in range(self._write_counts[at])]
            joined = (build.op("Concat", *each, axis=1) for each in zip(*parts, strict=True))
            flat = (build.reshape(x, (dim.product(x.shape[:2]), *x.shape[2:])) for x in joined)
            last[at] = replace(filled.written(*flat), grows=self._grows[at])
        return last

    def _tensors(self, build: GraphBuilder, items: Sequence[Item]) -> list[Value]:
        return [as_tensor(build, items[at]) for at in self._carried]

    def _items(self, build: GraphBuilder, tensors: Sequence[Value]) -> list[Item]:
        items = list(self._initial)
        for at, value in zip(self._carried, tensors, strict=False):
            was = items[at]
            items[at] = (
                TensorList.of(build, value, was.grows) if isinstance(was, TensorList) else value
            )
        for at, filled in self._filled.items():
            items[at] = replace(filled, writes=())
        return items

    def _holds(self, build: GraphBuilder, tensors: Sequence[Value]) -> list[Value]:
        return [as_tensor(build, self._test(build, self._items(build, tensors))[0])]

    def _once(self, build: GraphBuilder, tensors: Sequence[Value]) -> list[Value]:
        items = self._step(build, self._items(build, tensors))
        results = self._tensors(build, items)
        for at in self._filled:
            filled = items[at]
            assert isinstance(filled, TensorList)
            self._write_counts[at], self._grows[at] = len(filled.writes), filled.grows
            results += (value for write in filled.writes for value in write)
        return results

    def _count(self, build: GraphBuilder, first: Sequence[Value]) -> Size | None:
        """If the condition only holds counters below limits that follow from the inputs' sizes."""
        if any(value.boxed for value in first):
            return None
        with contextlib.suppress(Error):
            types = [PartialTensorType(value.dtype, (None,) * value.rank) for value in first]
            graph, own_symbols = trace_body(build, types, self._holds)
            counters = zip(self._carried, graph.inputs, first, strict=True)
            starts = {
                value: start.sizes for at, value, start in counters if at in self._roles.counting
            }
            counts, waiting = [], list(graph.outputs.values())
            while waiting:
                node = waiting.pop().producer
                if node and node.op.name == "And":
                    waiting += node.operands
                    continue
                if not node or node.op.name != "Less" or node.operands[0].dtype.kind != "i":
                    return None
                start, limit = starts.get(node.operands[0]), node.operands[1].sizes
                if not start or not limit or dim.symbols_of(limit) & own_symbols:
                    return None
                counts.append(dim.maximum(limit[0] - start[0], 0))
            return functools.reduce(dim.minimum, counts)
        return None


def as_tensor(build: GraphBuilder, item: Item) -> Value:
    if isinstance(item, TensorList):
        return item.stacked(build).value
    if not isinstance(item, Value):
        raise UnsupportedOperatorError("only tensors and lists can leave a branch or a loop")
    return item
