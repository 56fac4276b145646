"""How a mixture of experts routes its tokens: which experts each one gets, and their weights."""

import math
from typing import NamedTuple

from emery.base.dtypes import F32, DtypeSet
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_positive, check_rank, common_dtype, require_static
from emery.ops.microsoft.block_quantized import ACTIVATION_DTYPES
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

# The sparse mixer ignores a logit that is further than this below the chosen one, relatively.
_SPARSE_MIXER_MARGIN = 0.02
_MIN_SCORE = 1e-20  # Its logarithm is finite.


class Routes(NamedTuple):
    """The experts of each token and their weights, both as [token][k]."""

    experts: Term
    weights: Term


def route_top_k(
    logits: Term, k: int, normalizes: bool, scores: Term | None, prefers_last: bool
) -> Routes:
    """Choose the k largest logits. The weights are their `scores`, or by default their softmax.

    Of equal logits the first is chosen, unless it `prefers_last`.
    """
    count = logits.shape[1]
    if prefers_last:
        backwards = logits.op("Slice", [-1], [-count - 1], [1], [-1])
        largest, positions = backwards.op_outputs("TopK", [k])
        experts = positions.op_on("Sub", logits.build.size(count - 1), positions)
    else:
        largest, experts = logits.op_outputs("TopK", [k])
    if not scores and normalizes:
        return Routes(experts, largest.op("Softmax"))
    weights = (scores or logits.op("Softmax")).op("GatherElements", experts, axis=1)
    if normalizes:
        total = weights.op("ReduceSum", [1])
        weights = total.equals(0.0).where(0.0, weights / total)
    return Routes(experts, weights)


def route_sparse_mixer(logits: Term, k: int) -> Routes:
    """Choose two experts in turn, as Phi-MoE does.

    Each one's weight is its softmax among the remaining experts whose logits are near its own.
    """
    if k != 2:
        raise ModelError(f"k is {k}, but use_sparse_mixer needs 2")
    build = logits.build
    largest, experts = logits.op_outputs("TopK", [k])
    chosen, others = largest.op("Unsqueeze", [2]), logits.op("Unsqueeze", [1])
    is_far = chosen - others > _SPARSE_MIXER_MARGIN * others.op("Abs").op("Max", chosen)
    is_first = arange(build, logits.shape[1]).equals(experts.slice(1, 0, 1).op("Unsqueeze", [2]))
    is_taken = is_first & build.constant([[False], [True]])
    terms = (is_far | is_taken).where(0.0, (others - chosen).op("Exp"))
    return Routes(experts, 1.0 / terms.op("ReduceSum", [2], keepdims=0))


@composite("microsoft:MoEGroupRouter")
def moe_group_router(
    build: GraphBuilder,
    logits: Value,
    expert_bias: Value,
    projection_weight: Value | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    topk_group: int = 1,
) -> list[Value]:
    """DeepSeek-V3's router, which chooses the best groups of experts and then the best in those.

    A model uses either the first result, which has the logarithms of the chosen experts' scores, or
    the other two: all the scores, with and without the bias.
    """
    check_positive(top_k=top_k, group_topk=group_topk, n_group=n_group, topk_group=topk_group)
    check_rank(logits, 2)
    common_dtype([logits, projection_weight], ACTIVATION_DTYPES)
    common_dtype([expert_bias], DtypeSet("f32"))
    x = Term(build, logits).cast(F32)
    if projection_weight:
        check_rank(projection_weight, 2, 2)
        x @= Term(build, projection_weight).cast(F32).transpose(1, 0)
    tokens = math.prod(x.shape[:-1])
    count = require_static(expert_bias.size, "the number of experts")
    if count % n_group or topk_group > n_group or top_k > count:
        raise ModelError(
            f"it cannot choose top_k={top_k} of {count} experts "
            f"from topk_group={topk_group} of n_group={n_group} equal groups"
        )
    with build.requirements_for("microsoft:MoEGroupRouter") as context:
        context.require_equal(x.shape[-1], count, "the counts of logits and of biases")
    scores = x.reshape(tokens, count).op("Sigmoid")
    candidates = biased = scores + Term(build, expert_bias).reshape(count)
    group_size = count // n_group
    if topk_group < n_group:
        groups = biased.reshape(tokens, n_group, group_size)
        sums = groups.op("TopK", [min(group_topk, group_size)]).op("ReduceSum", [2], keepdims=0)
        zeros = Term(build, build.full(0, F32, sums.shape))
        penalties = _keep_largest(sums, topk_group, zeros, -math.inf)
        candidates = (groups + penalties.op("Unsqueeze", [2])).reshape(tokens, count)
    logarithms = scores.op("Max", _MIN_SCORE).op("Log")
    k = min(top_k, topk_group * group_size)
    routed = _keep_largest(candidates, k, logarithms, router_sentinel)
    return [routed.cast(logits.dtype).value, biased.value, scores.value]


def _keep_largest(keys: Term, k: int, values: Term, fill: float) -> Term:
    """Keep `values` where each row has its k largest keys, and replace the others with `fill`."""
    _, positions = keys.op_outputs("TopK", [k])
    kept = values.op("GatherElements", positions, axis=1)
    filled = Term(keys.build, keys.build.full(fill, F32, keys.shape))
    return filled.op("ScatterElements", positions, kept, axis=1)
