"""Update the KV cache in place: replace `present = Concat(past, new)` by an append.

The buffers' capacities are chosen in `native/kv_capacity.py`.
"""

from collections import Counter
from collections.abc import Iterable

from emery.base import dim
from emery.base.dim import Size
from emery.executable.model import COPIES_PAST, KVCache
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import Rewriter, rewrite
from emery.ops.checks import shape_with_size
from emery.passes.simplification.constant_folding import fold_known


def update_kv_caches_in_place(
    graph: Graph, state_pairs: Iterable[tuple[str, str]], copies_past: bool
) -> tuple[dict[str, KVCache], dict[str, Size]]:
    """Rewrite the state tensors that are KV caches, and return their layouts by input name.

    Also return the size that each of the layouts' `length` symbols stands for.

    `state_pairs` holds the names of each output and of the input that it feeds in the next call.
    The outputs of the caches are removed from the graph. With `copies_past`, each gets a second
    input, as `KVCache` describes.
    """
    rewrite(graph, [fold_known])  # A node that reads only the past's shape must not count as a use.
    users, inputs = graph.users(), {value.name: value for value in graph.inputs}
    numbers: dict[Size, int] = {}  # Caches of equal length share their symbols.
    caches: dict[str, KVCache] = {}
    concats: dict[Node, KVCache] = {}
    output_counts = Counter(graph.outputs.values())
    input_symbols = dim.symbols_of(size for value in graph.inputs for size in value.shape)
    # With more primes than any name has, the new inputs' names cannot collide.
    suffix = "'" * (1 + max((name.count("'") for name in inputs), default=0))
    for output, name in state_pairs:
        present, past = graph.outputs[output], inputs.get(name)
        if past and past not in output_counts and output_counts[present] == 1:
            concat = present.producer
            if concat and users.get(past) == [concat] and _appends_to(concat, past, input_symbols):
                axis = concat.attributes["axis"] % past.rank
                number = numbers.setdefault(present.shape[axis], len(numbers))
                source = f"{name}{suffix}" if copies_past else None
                cache = KVCache(output, axis, f"_length{number}", f"_capacity{number}", source)
                caches[name] = concats[concat] = cache
    lengths = {f"_length{number}": length for length, number in numbers.items()}

    def append(rewriter: Rewriter, node: Node) -> Value | None:
        if node not in concats:
            return None
        past, *parts = node.operands
        _, axis, length, capacity, source = concats[node]
        span: list[Size] = [past.shape[axis], lengths[length]]
        if source:
            copied = past.shape[axis] * dim.symbol(COPIES_PAST, (0, 1))
            parts.insert(0, Value(source, past.dtype, shape_with_size(past, axis, copied)))
            graph.inputs.append(parts[0])
            span[0] -= copied
        past.shape = shape_with_size(past, axis, dim.symbol(capacity))
        return rewriter.op("AppendInPlace", past, span, *parts, axis=axis, buffer_axis=axis)

    rewrite(graph, [append])
    for cache in caches.values():  # Not earlier, or an unread Concat would be dead code.
        del graph.outputs[cache.output]
    return caches, lengths


def _appends_to(concat: Node, past: Value, input_symbols: set[str]) -> bool:
    """Whether the node only appends to `past`, with sizes that follow from the inputs' shapes."""
    if concat.op.name != "Concat" or past in concat.operands[1:]:
        return False
    axis = concat.attributes["axis"] % past.rank
    is_known_from_inputs = dim.symbols_of(concat.output.shape) <= input_symbols
    return (
        is_known_from_inputs
        and concat.operands[0] is past
        and not isinstance(past.shape[axis], int)
    )
