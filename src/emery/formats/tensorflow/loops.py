"""Convert While.

A loop whose trip count follows from the input shapes becomes a counted loop. A TensorList that the
body only writes becomes a scan output. Both let the loop run as native code.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import Error, ModelError, UnsupportedOperatorError
from emery.base.types import PartialTensorType
from emery.formats.tensorflow.graphs import (
    FORWARDING_OPS,
    Port,
    ScheduledBody,
    TensorAttribute,
    TfNode,
)
from emery.formats.tensorflow.values import BuildBody, ResourceHandle, TensorList, TfValue
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.subgraphs import trace_body
from emery.ops.control_flow import counted_loop, while_loop

# The ops that write to a list, and the position of the list among their inputs.
_LIST_WRITES = {"TensorListSetItem": 0, "TensorArrayWriteV3": 3}


def _chain(nodes: Mapping[str, TfNode], port: Port, through_writes: bool) -> Iterator[Port]:
    """Yield `port` and the ports that it is forwarded from, optionally through list writes."""
    yield port
    while node := nodes.get(port.node):
        if node.op_type not in FORWARDING_OPS and not (
            through_writes and node.op_type in _LIST_WRITES
        ):
            break
        yield (port := node.inputs[_LIST_WRITES.get(node.op_type, 0)])


def written_lists(
    branches: Sequence[ScheduledBody], arguments: Sequence[TfValue]
) -> dict[int, TensorList]:
    """Find the results that are one list argument in all branches, with at most further writes."""

    def sources(body: ScheduledBody) -> list[TfValue | None]:
        nodes = {node.name: node for node in body.nodes}
        given = dict(zip(body.parameters, arguments, strict=False))
        return [given.get([*_chain(nodes, port, through_writes=True)][-1]) for port in body.results]

    return {
        position: first
        for position, (first, *others) in enumerate(zip(*map(sources, branches), strict=False))
        if isinstance(first, TensorList) and first.element_shape is not None
        if all(other is first for other in others)
    }


class LoopVariableRoles:
    """Classifies loop variables by position: invariant, write-only lists, and unit counters."""

    def __init__(self, cond: ScheduledBody, body: ScheduledBody) -> None:
        if len(body.results) != len(body.parameters):
            raise ModelError(
                f"its body takes {len(body.parameters)} values, but returns {len(body.results)}"
            )
        self._nodes = {node.name: node for node in body.nodes}
        use_counts = Counter(port for node in body.nodes for port in node.inputs)
        use_counts.update(body.results)
        used_by_cond = {port for node in cond.nodes for port in node.inputs}
        self.invariant, self.write_only, self.counters = set(), set(), set()
        for i, (parameter, result) in enumerate(zip(body.parameters, body.results, strict=True)):
            chain = list(_chain(self._nodes, result, through_writes=True))
            if self._source(result) == parameter:
                self.invariant.add(i)
            elif chain[-1] == parameter and all(use_counts[port] == 1 for port in chain):
                if used_by_cond.isdisjoint(cond.parameters[i : i + 1]):
                    self.write_only.add(i)
            elif self._is_increment(self._nodes.get(self._source(result).node), parameter):
                self.counters.add(i)

    def _source(self, port: Port) -> Port:
        return list(_chain(self._nodes, port, through_writes=False))[-1]

    def _is_increment(self, node: TfNode | None, parameter: Port) -> bool:
        if not node or node.op_type not in ("Add", "AddV2"):
            return False
        first, second = map(self._source, node.inputs)
        addend = self._nodes.get(second.node)
        constant = addend.attributes.get("value") if addend and addend.op_type == "Const" else None
        return (
            first == parameter
            and isinstance(constant, TensorAttribute)
            and constant.read().tolist() == 1
        )


class LoopConverter:
    """Converts one While. Invariants, handles and write-only lists are not loop-carried."""

    def __init__(
        self, cond: BuildBody, body: BuildBody, initial: Sequence[TfValue], roles: LoopVariableRoles
    ) -> None:
        self._cond, self._body, self._initial, self._roles = cond, body, list(initial), roles
        varying = [
            (i, item)
            for i, item in enumerate(initial)
            if i not in roles.invariant and not isinstance(item, ResourceHandle)
        ]
        self._write_only = {
            i: item for i, item in varying if i in roles.write_only and isinstance(item, TensorList)
        }
        self._carried = [i for i, _ in varying if i not in self._write_only]
        self._is_dynamic: dict[int, bool] = {}
        self._write_counts: dict[int, int] = {}

    def convert(self, build: GraphBuilder) -> list[TfValue]:
        """Add the loop to the IR, and return the final values of its variables."""
        first = self._carried_tensors(build, self._initial)
        if (count := self._trip_count(build, first)) is None:
            results = while_loop(build, self._build_cond, first, self._build_body)
        else:
            results = counted_loop(
                build, build.size(count), first, lambda b, v: self._build_body(b, v[1:])
            )
        last = self._loop_variables(build, results)
        stacks = iter(results[len(first) :])  # The scan outputs: each write's indices and elements.
        for i, tensor_list in self._write_only.items():
            # The writes of all iterations, in the order in which they were made.
            parts = [(next(stacks), next(stacks)) for _ in range(self._write_counts[i])]
            concatenated = (build.op("Concat", *each, axis=1) for each in zip(*parts, strict=True))
            flat = (
                build.reshape(x, (dim.product(x.shape[:2]), *x.shape[2:])) for x in concatenated
            )
            last[i] = replace(tensor_list.with_write(*flat), is_dynamic=self._is_dynamic[i])
        return last

    def _carried_tensors(self, build: GraphBuilder, items: Sequence[TfValue]) -> list[Value]:
        return [as_tensor(build, items[i]) for i in self._carried]

    def _loop_variables(self, build: GraphBuilder, tensors: Sequence[Value]) -> list[TfValue]:
        """Rebuild all loop variables from the loop-carried tensors."""
        items = list(self._initial)
        for i, value in zip(self._carried, tensors, strict=False):
            original = items[i]
            items[i] = (
                TensorList.from_tensor(build, value, original.is_dynamic)
                if isinstance(original, TensorList)
                else value
            )
        for i, tensor_list in self._write_only.items():
            items[i] = replace(tensor_list, writes=())
        return items

    def _build_cond(self, build: GraphBuilder, tensors: Sequence[Value]) -> list[Value]:
        return [as_tensor(build, self._cond(build, self._loop_variables(build, tensors))[0])]

    def _build_body(self, build: GraphBuilder, tensors: Sequence[Value]) -> list[Value]:
        """Build one iteration. Its results are the carried tensors, then the list writes."""
        items = self._body(build, self._loop_variables(build, tensors))
        results = self._carried_tensors(build, items)
        for i in self._write_only:
            tensor_list = items[i]
            assert isinstance(tensor_list, TensorList)
            self._write_counts[i] = len(tensor_list.writes)
            self._is_dynamic[i] = tensor_list.is_dynamic
            results += (value for write in tensor_list.writes for value in write)
        return results

    def _trip_count(self, build: GraphBuilder, first: Sequence[Value]) -> Size | None:
        """Return the trip count, or None if it is not known.

        It is known if the condition is a conjunction of `counter < limit`, with starts and limits
        that follow from the input shapes.
        """
        if any(value.boxed for value in first):
            return None
        with contextlib.suppress(Error):
            types = [PartialTensorType(value.dtype, (None,) * value.rank) for value in first]
            graph, own_symbols = trace_body(build, types, self._build_cond)
            counters = zip(self._carried, graph.inputs, first, strict=True)
            starts = {
                value: start.sizes for i, value, start in counters if i in self._roles.counters
            }
            counts, worklist = [], list(graph.outputs.values())
            while worklist:
                node = worklist.pop().producer
                if node and node.op.name == "And":
                    worklist += node.operands
                    continue
                if not node or node.op.name != "Less" or node.operands[0].dtype.kind != "i":
                    return None
                start, limit = starts.get(node.operands[0]), node.operands[1].sizes
                if not start or not limit or dim.symbols_of(limit) & own_symbols:
                    return None
                counts.append(dim.maximum(limit[0] - start[0], 0))
            return functools.reduce(dim.minimum, counts)
        return None


def as_tensor(build: GraphBuilder, item: TfValue) -> Value:
    """Return a value in the form that can leave a branch or loop: a list is stacked."""
    if isinstance(item, TensorList):
        return item.stack(build).value
    if not isinstance(item, Value):
        raise UnsupportedOperatorError("only tensors and lists can leave a branch or a loop")
    return item
