"""Give the decoder of a search what a state's has: KV caches in place, and only the last logits."""

from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import Rewriter, on, rewrite
from emery.ops.movement import axis_slices
from emery.passes.attention.kv_cache import update_kv_caches_in_place
from emery.passes.selection import keep_last_position
from emery.passes.simplification.algebraic import drop_no_op, merge_reshapes
from emery.passes.simplification.constant_folding import fold_known


def prepare_decoders(graph: Graph) -> None:
    """Rewrite the body of each SearchLoop. `ops.search.decoder` has its inputs and outputs."""
    for node in graph.nodes:
        if node.op.name != "SearchLoop":
            continue
        body, count = node.bodies["body"], node.attributes["caches"]
        logits, *presents = body.outputs
        rewrite(body, (fold_known, _unstack, merge_reshapes, drop_no_op))
        if body.outputs[logits].shape[1] != 1:
            keep_last_position(body, logits)
        tokens, past, *caches = body.inputs[: 2 + count]
        pairs = [(present, cache.name) for present, cache in zip(presents, caches, strict=False)]
        if body.outputs[presents[0]].shape[2] == past.shape[0] + tokens.shape[1]:
            in_place, _ = update_kv_caches_in_place(body, pairs, copies_past=False)
            node.attributes["appended"] = [i for i, x in enumerate(caches) if x.name in in_place]


@on("Slice", "Gather", "Split")
def _unstack(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """Take the keys or values out of a stack of both: Concat(a, b)[1:2] -> b."""
    stack = node.operands[0].producer
    if not stack or stack.op.name != "Concat" or stack.attributes["axis"] != 0:
        return None
    if any(part.shape[0] != 1 for part in stack.operands):
        return None
    if (indices := _first_axis_indices(node, len(stack.operands))) is None:
        return None
    pairs = zip(indices, node.outputs, strict=True)
    return [rewriter.reshape(stack.operands[index], value.shape) for index, value in pairs]


def _first_axis_indices(node: Node, count: int) -> list[int] | None:
    """For each result of a node, the one position of the first axis that it is, if all are such."""
    x, first = node.operands[0], node.output
    if node.op.name == "Slice":
        slices = axis_slices(node.inputs)
        if not slices or first.shape != (1, *x.shape[1:]) or any(s.step != 1 for s in slices):
            return None
        return [slices[0].start] if isinstance(slices[0].start, int) else None
    if node.attributes["axis"] != 0:
        return None
    if node.op.name == "Split":
        return [*range(count)] if all(part.shape[0] == 1 for part in node.outputs) else None
    index = node.operands[1].scalar
    return [int(index)] if index is not None and -count <= index < count else None
