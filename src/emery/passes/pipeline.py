"""From the IR to a better IR, for any target. The graph stays runnable after every pass.

A rewrite is one function under `@RULES.on(...)`, in the module whose subject it shares. `PASSES`
says which modules' rules run together, and in what order.
"""

from collections.abc import Callable, Container
from functools import partial

from emery.base.dtypes import HALF_FLOATS
from emery.ir.graph import Graph, Node
from emery.ir.rewrite import rewrite
from emery.passes.attention import gqa, masks, rotary
from emery.passes.layout import hoisting, nhwc
from emery.passes.quantization import integer_ops, mixed_precision, qdq, requantization, weight_only
from emery.passes.simplification import (
    algebraic,
    captures,
    constant_folding,
    conv_folding,
    decomposition,
    half_floats,
    lookups,
    recognition,
)
from emery.passes.simplification.cse import eliminate_common_subexpressions

_TIDY = (*constant_folding.RULES, *algebraic.RULES)
_KEEPING = (
    *(weight_only.fold_all_but_weights, *algebraic.RULES, decomposition.decompose_gemm),
    *(*qdq.RULES, *integer_ops.RULES, *weight_only.RULES),
)
_OF_LEVELS = ("QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger")


def _keep_low_precision(graph: Graph) -> None:
    """Before weights are folded, and so widened."""
    if any(
        n.op.name in _OF_LEVELS or (n.op.name == "Cast" and n.operands[0].dtype in HALF_FLOATS)
        for n in graph.nodes
    ):
        rewrite(graph, _KEEPING)
        eliminate_common_subexpressions(graph)
        requantization.requantize(graph, (*_TIDY, *integer_ops.RULES))


def _apply_masks_in_place(graph: Graph) -> None:
    if any(node.op.name == "MatMul" and node.operands[1].array is None for node in graph.nodes):
        rewrite(graph, masks.RULES)


PASSES: dict[str, Callable[[Graph], None]] = {
    "widen 16-bit floats": half_floats.widen,
    "keep low precision": _keep_low_precision,
    "simplify": partial(rewrite, rules=(*_TIDY, *decomposition.RULES)),
    "merge duplicates": eliminate_common_subexpressions,
    "recognize": partial(rewrite, rules=(*_TIDY, *recognition.RULES, *lookups.RULES)),
    "fold into weights": partial(rewrite, rules=(*_TIDY, *conv_folding.RULES, *lookups.LATE_RULES)),
    "channels last": partial(rewrite, rules=(*_TIDY, *nhwc.RULES, *hoisting.RULES)),
    "decoders": partial(rewrite, rules=(*_TIDY, *rotary.RULES, *gqa.RULES, *hoisting.RULES)),
    "merge duplicates again": eliminate_common_subexpressions,
    "apply masks in place": _apply_masks_in_place,
    "hand constants to bodies": captures.inline_constants,
}


def optimize(graph: Graph) -> None:
    for run_pass in PASSES.values():
        run_pass(graph)


def lower_precision(graph: Graph, name: str, kept_in_f32: Container[Node] = ()) -> None:
    """For a graph that has been optimized."""
    if name == "bf16":
        mixed_precision.in_bf16(graph, kept_in_f32)
    else:
        mixed_precision.in_int8(graph)
    rewrite(graph, (*_TIDY, *hoisting.RULES, integer_ops.merge_offsets))


def simplify_portably(graph: Graph) -> None:
    """Without what only suits Emery's own kernels."""
    rewrite(graph, [weight_only.widen_blocks])
    for name in ("widen 16-bit floats", "simplify", "merge duplicates", "fold into weights"):
        PASSES[name](graph)
