"""From the IR to a better IR, for any target. The graph stays runnable after every pass.

A rewrite is one function under `@RULES.on(...)`, in the module whose subject it shares. `PASSES`
says which modules' rules run together, and in what order.
"""

from collections.abc import Callable, Container
from functools import partial

from emery.base.dtypes import HALVES
from emery.ir.graph import Graph, Node
from emery.ir.rewrite import rewrite
from emery.passes import (
    bodies,
    decompose,
    fold,
    halves,
    heads,
    integers,
    layout,
    lifting,
    lookups,
    masks,
    precision,
    quantised,
    recognise,
    requantise,
    rotary,
    simplify,
    small_weights,
    weights,
)
from emery.passes.duplicates import merge_duplicates

_TIDY = (*fold.RULES, *simplify.RULES)
_KEEPING = (
    *(small_weights.fold_all_but_weights, *simplify.RULES, decompose.decompose_gemm),
    *(*quantised.RULES, *integers.RULES, *small_weights.RULES),
)
_OF_LEVELS = ("QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger")


def _keep_low_precision(graph: Graph) -> None:
    """Before weights are folded, and so widened."""
    if any(
        n.op.name in _OF_LEVELS or (n.op.name == "Cast" and n.operands[0].dtype in HALVES)
        for n in graph.nodes
    ):
        rewrite(graph, _KEEPING)
        merge_duplicates(graph)
        requantise.requantise(graph, (*_TIDY, *integers.RULES))


def _apply_masks_in_place(graph: Graph) -> None:
    if any(node.op.name == "MatMul" and node.operands[1].array is None for node in graph.nodes):
        rewrite(graph, masks.RULES)


PASSES: dict[str, Callable[[Graph], None]] = {
    "widen 16-bit floats": halves.widen,
    "keep low precision": _keep_low_precision,
    "simplify": partial(rewrite, rules=(*_TIDY, *decompose.RULES)),
    "merge duplicates": merge_duplicates,
    "recognise": partial(rewrite, rules=(*_TIDY, *recognise.RULES, *lookups.RULES)),
    "fold into weights": partial(rewrite, rules=(*_TIDY, *weights.RULES, *lookups.LATE_RULES)),
    "channels last": partial(rewrite, rules=(*_TIDY, *layout.RULES, *lifting.RULES)),
    "decoders": partial(rewrite, rules=(*_TIDY, *rotary.RULES, *heads.RULES, *lifting.RULES)),
    "merge duplicates again": merge_duplicates,
    "apply masks in place": _apply_masks_in_place,
    "hand constants to bodies": bodies.inline_constants,
}


def optimise(graph: Graph) -> None:
    for run_pass in PASSES.values():
        run_pass(graph)


def lower_precision(graph: Graph, name: str, kept_in_f32: Container[Node] = ()) -> None:
    """For a graph that has been optimised."""
    if name == "bf16":
        precision.in_bf16(graph, kept_in_f32)
    else:
        precision.in_int8(graph)
    rewrite(graph, (*_TIDY, *lifting.RULES, integers.merge_offsets))


def simplify_portably(graph: Graph) -> None:
    """Without what only suits Emery's own kernels."""
    rewrite(graph, [small_weights.widen_blocks])
    for name in ("widen 16-bit floats", "simplify", "merge duplicates", "fold into weights"):
        PASSES[name](graph)
