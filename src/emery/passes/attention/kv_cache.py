"""Turn an input that an output only lengthens into a tape, which is appended to in place."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import Rewriter, rewrite
from emery.ops.checks import with_size
from emery.passes.simplification.constant_folding import fold_known


class KVCache(NamedTuple):
    """Along `axis`, the tape is as long as the symbol `capacity`, and is filled to `length`."""

    axis: int
    length: Size
    capacity: str


def update_kv_caches_in_place(
    graph: Graph, carried: Iterable[tuple[str, str]]
) -> dict[str, KVCache]:
    """For pairs of an output and the input that it feeds. The caches' outputs are dropped."""
    rewrite(graph, [fold_known])  # What only reads the past's shape is no reader.
    users, inputs = graph.users(), {value.name: value for value in graph.inputs}
    capacities: dict[Size, str] = {}
    caches: dict[str, KVCache] = {}
    joins: dict[Node, KVCache] = {}
    results = Counter(graph.outputs.values())
    given = dim.symbols_of(size for value in graph.inputs for size in value.shape)
    for output, name in carried:
        present, past = graph.outputs[output], inputs.get(name)
        if past and past not in results and results[present] == 1:
            join = present.producer
            if join and users.get(past) == [join] and _lengthens(join, past, given):
                axis = join.attributes["axis"] % past.rank
                length = present.shape[axis]
                capacity = capacities.setdefault(length, f"_capacity{len(capacities)}")
                caches[name] = joins[join] = KVCache(axis, length, capacity)
                del graph.outputs[output]

    def append(build: Rewriter, node: Node) -> Value | None:
        if node not in joins:
            return None
        (past, *parts), (axis, length, capacity) = node.operands, joins[node]
        span: list[Size] = [past.shape[axis], length]
        past.shape = with_size(past, axis, dim.symbol(capacity))
        return build.op("AppendInPlace", past, span, *parts, axis=axis, tape_axis=axis)

    rewrite(graph, [append])
    # A cache that nothing reads was not rewritten, and need not be kept.
    return caches


def _lengthens(join: Node, past: Value, given: set[str]) -> bool:
    if join.op.name != "Concat" or past in join.operands[1:]:
        return False
    axis = join.attributes["axis"] % past.rank
    is_foreseen = dim.symbols_of(join.output.shape) <= given
    return is_foreseen and join.operands[0] is past and not isinstance(past.shape[axis], int)
