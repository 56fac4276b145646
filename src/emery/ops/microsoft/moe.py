"""MoE and QMoE: each token goes through the feed-forward networks of the experts that it chooses.

They decompose into TopK, a GroupedMatMul for each layer, and a weighted sum.
"""

from collections.abc import Callable
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import (
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    reject_unsupported,
)
from emery.ops.microsoft.block_quantized import (
    ACCURACY_LEVEL_INT8,
    ACTIVATION_DTYPES,
    check_block_format,
)
from emery.ops.microsoft.expert_weights import ExpertLayer, Quantization
from emery.ops.microsoft.routing import Routes, route_sparse_mixer, route_top_k
from emery.ops.registry import composite
from emery.ops.terms import Term

_FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "identity": lambda x: x,
    "relu": lambda x: x.op("Relu"),
    "relu2": lambda x: x.op("Relu") * x.op("Relu"),
    "silu": lambda x: x.op("Swish"),
    "gelu": lambda x: x.op("Gelu", approximate="tanh"),
}
_GATED = ("swiglu", "geglu")
# The values of `swiglu_fusion`: where fc1 has the linear part of a gated activation, if it does.
_SEPARATE, _INTERLEAVED, _CONCATENATED = range(3)
_FP4_BLOCK_SIZES = {"fp4": 32, "nvfp4": 16}


class _Activation(NamedTuple):
    """What lies between an expert's two layers. Only SwiGLU has parameters."""

    name: str
    fusion: int
    alpha: float
    beta: float
    limit: float | None
    limits_afterward: int

    @property
    def is_fused(self) -> bool:
        return self.name in _GATED and self.fusion != _SEPARATE

    def check(self, has_fc3: bool) -> None:
        check_choice("activation_type", self.name, (*_FUNCTIONS, *_GATED))
        if self.fusion not in (_SEPARATE, _INTERLEAVED, _CONCATENATED):
            raise ModelError(f"swiglu_fusion is {self.fusion}, but must be 0, 1 or 2")
        if self.name in _GATED and self.is_fused == has_fc3:
            raise ModelError(f"{self.name} needs either fc3 or a swiglu_fusion of 1 or 2")

    def apply(self, gate: Term, linear: Term | None) -> Term:
        """Activate the result of fc1, and multiply it by any of fc3."""
        if self.is_fused:
            gate, linear = self._split(gate)
        if self.name != "swiglu":
            activated = _FUNCTIONS["gelu" if self.name == "geglu" else self.name](gate)
            return activated * linear if linear else activated
        assert linear
        if self.limit is None:
            activated = gate.op("Swish", alpha=self.alpha)
        else:
            linear = linear.op("Clip", -self.limit, self.limit)
            if self.limits_afterward:
                activated = gate.op("Swish", alpha=self.alpha).op("Min", self.limit)
            else:
                activated = gate.op("Min", self.limit).op("Swish", alpha=self.alpha)
        return activated * (linear + self.beta)

    def _split(self, both: Term) -> tuple[Term, Term]:
        width = both.shape[2]
        if self.fusion == _CONCATENATED:
            return both.slice(2, 0, width // 2), both.slice(2, width // 2, width)
        gate, linear = (both.op("Slice", [first], [width], [2], [2]) for first in (0, 1))
        return gate, linear


class _Router(NamedTuple):
    """The inputs and attributes that choose the experts and weight them.

    onnxruntime has a kernel for floats and plain integers, and another for 3 bits, FP4 and
    prepacked weights. With `is_plain`, as in the first, the last of equal logits is chosen and an
    expert with a negative score is left out.
    """

    logits: Value
    scores: Value | None
    k: int
    normalizes: bool
    is_sparse_mixer: bool
    is_plain: bool = True

    def route(self, build: GraphBuilder, tokens: Size, count: Size) -> Routes:
        logits = Term(build, self.logits).cast(F32).reshape(tokens, count)
        if self.is_sparse_mixer:
            if self.scores:
                raise ModelError("use_sparse_mixer cannot be combined with router_weights")
            return route_sparse_mixer(logits, self.k)
        scores = Term(build, self.scores).cast(F32).reshape(tokens, count) if self.scores else None
        experts, weights = route_top_k(logits, self.k, self.normalizes, scores, self.is_plain)
        return Routes(experts, weights.op("Relu") if scores and self.is_plain else weights)


def _mix_experts(
    build: GraphBuilder,
    name: str,
    x: Value,
    router: _Router,
    activation: _Activation,
    fc1: ExpertLayer,
    fc2: ExpertLayer,
    fc3: ExpertLayer | None,
) -> Value:
    check_rank(x, 2, 3)
    check_positive(k=router.k)
    activation.check(fc3 is not None)
    count, k, tokens = fc1.weights.shape[0], router.k, dim.product(x.shape[:-1])
    if isinstance(count, int) and k > count:
        raise ModelError(f"k is {k}, but there are only {count} experts")
    hidden, inner = _layer_sizes(x, fc2)
    with build.requirements_for(name) as context:
        context.require_equal(x.shape[-1], hidden, "the hidden sizes of the input and the weights")
        check_shape(context, router.logits, tokens, count)
        check_shape(context, router.scores, tokens, count)
    experts, weights = router.route(build, tokens, count)
    rows = Term(build, x).cast(F32).reshape(tokens, hidden)
    with build.requirements_for(name) as context:
        activated = activation.apply(
            fc1.apply(context, rows, experts, count, 2 * inner if activation.is_fused else inner),
            fc3.apply(context, rows, experts, count, inner) if fc3 else None,
        )
        # From here on, each row is one token in one of its experts.
        rows, experts = activated.reshape(tokens * k, inner), experts.reshape(tokens * k, 1)
        weights = weights.reshape(tokens * k, 1, 1)
        weighted = fc2.apply(context, rows, experts, count, hidden) * weights
    total = weighted.reshape(tokens, k, hidden).op("ReduceSum", [1], keepdims=0)
    return total.reshape(*x.shape[:-1], hidden).cast(x.dtype).value


def _layer_sizes(x: Value, fc2: ExpertLayer) -> tuple[Size, Size]:
    """The hidden and the intermediate size. Older models declare fc2 with those two swapped."""
    rows, length = fc2.weights.shape[1], fc2.length(fc2.weights.shape[2])
    return (length, rows) if x.shape[-1] == length else (rows, length)


def _check_fc3(weights: Value | None, *others: Value | None) -> None:
    if not weights and (given := next(filter(None, others), None)):
        raise ModelError(f"{given.name!r} is given for fc3, which has no weights")


@composite("microsoft:MoE")
def moe(
    build: GraphBuilder,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None = None,
    fc2_weights: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    if not fc2_weights:
        raise ModelError("fc2_experts_weights is required")
    _check_fc3(fc3_weights, fc3_bias)
    parameters = (fc1_weights, fc1_bias, fc2_weights, fc2_bias, fc3_weights, fc3_bias)
    common_dtype([x, router_probs, *parameters], ACTIVATION_DTYPES)
    return _mix_experts(
        build,
        "microsoft:MoE",
        x,
        _Router(router_probs, None, k, normalize_routing_weights == 1, use_sparse_mixer == 1),
        _Activation(
            *(activation_type, swiglu_fusion, activation_alpha, activation_beta),
            *(swiglu_limit, swiglu_limit_after_activation),
        ),
        ExpertLayer(fc1_weights, fc1_bias),
        ExpertLayer(fc2_weights, fc2_bias),
        fc3_weights and ExpertLayer(fc3_weights, fc3_bias),
    )


@composite("microsoft:QMoE")
def quantized_moe(
    build: GraphBuilder,
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value | None = None,
    fc1_bias: Value | None = None,
    fc2_weights: Value | None = None,
    fc2_scales: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    fc1_global_scale: Value | None = None,
    fc2_global_scale: Value | None = None,
    fc1_act_scale: Value | None = None,
    fc2_act_scale: Value | None = None,
    fc1_act_block_scale: Value | None = None,
    fc2_act_block_scale: Value | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    """MoE with weights in integers of 2 to 8 bits, or in FP4.

    Activations may be int8 for weights in blocks: at an `accuracy_level` of 4, and by default too
    if the weights have 8 bits.
    """
    is_fp4 = quant_type in _FP4_BLOCK_SIZES
    if quant_type != "int" and not is_fp4:
        raise UnsupportedOperatorError(f"quant_type {quant_type!r} is not supported")
    reject_unsupported(fc1_act_scale=fc1_act_scale, fc1_act_block_scale=fc1_act_block_scale)
    reject_unsupported(fc2_act_scale=fc2_act_scale, fc2_act_block_scale=fc2_act_block_scale)
    _check_fc3(fc3_weights, fc3_scales, fc3_bias, fc3_zero_points)
    common_dtype([x, router_probs, router_weights, fc1_bias, fc2_bias, fc3_bias], ACTIVATION_DTYPES)

    def layer(
        name: str,
        given_bits: int | None,
        weights: Value | None,
        bias: Value | None,
        scales: Value | None,
        zero_points: Value | None,
        global_scales: Value | None = None,
    ) -> ExpertLayer:
        bits = expert_weight_bits if given_bits is None else given_bits
        if not weights or not scales:
            raise ModelError(f"{name} needs weights and scales")
        check_block_format(bits, block_size or None)
        if is_fp4 != bool(global_scales):
            raise ModelError(f"{name} must have a global scale if, and only if, it is in FP4")
        if is_fp4:
            weights = _fp4_rows(build, weights, scales, bits, weights_prepacked, zero_points)
        elif weights_prepacked == 1 and bits not in (2, 4):
            raise UnsupportedOperatorError(f"weights_prepacked=1 is not supported for {bits} bits")
        is_int8 = accuracy_level == ACCURACY_LEVEL_INT8 or (accuracy_level == 0 and bits == 8)
        quantization = Quantization(
            *(bits, scales, zero_points, global_scales),
            block_size=_FP4_BLOCK_SIZES.get(quant_type, block_size),
            is_fp4=is_fp4,
            is_prepacked=weights_prepacked == 1 and not is_fp4,
            may_quantize=is_int8 and block_size > 0,
        )
        return ExpertLayer(weights, bias, quantization)

    fc1 = layer(
        *("fc1", fc1_expert_weight_bits, fc1_weights, fc1_bias),
        *(fc1_scales, fc1_zero_points, fc1_global_scale),
    )
    fc2 = layer(
        *("fc2", fc2_expert_weight_bits, fc2_weights, fc2_bias),
        *(fc2_scales, fc2_zero_points, fc2_global_scale),
    )
    fc3 = fc3_weights and layer(
        "fc3", fc3_expert_weight_bits, fc3_weights, fc3_bias, fc3_scales, fc3_zero_points
    )
    is_plain = weights_prepacked != 1 and expert_weight_bits != 3
    # For plain weights, onnxruntime takes the softmax of the chosen logits alone in any case.
    normalizes = normalize_routing_weights == 1 or (is_plain and not router_weights)
    return _mix_experts(
        build,
        "microsoft:QMoE",
        x,
        _Router(router_probs, router_weights, k, normalizes, use_sparse_mixer == 1, is_plain),
        _Activation(
            *(activation_type, swiglu_fusion, activation_alpha, activation_beta),
            *(swiglu_limit, swiglu_limit_after_activation),
        ),
        *(fc1, fc2, fc3),
    )


def _fp4_rows(
    build: GraphBuilder,
    weights: Value,
    scales: Value,
    bits: int,
    weights_prepacked: int,
    zero_points: Value | None,
) -> Value:
    """Shape FP4 weights as [expert][N][K / 2]. They may be declared as [expert][K][N / 2]."""
    if weights_prepacked != 1:
        raise UnsupportedOperatorError("FP4 weights need weights_prepacked=1, the row-major layout")
    if bits != 4 or zero_points:
        raise ModelError("FP4 weights have 4 bits and no zero points")
    check_rank(weights, 3, 3)
    check_rank(scales, 3, 3)
    return build.reshape(weights, (*scales.shape[:2], -1))
