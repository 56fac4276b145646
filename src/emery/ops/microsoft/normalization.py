"""onnxruntime's normalizations, with the additions and activations that it fuses into them."""

from typing import Any

from emery.base.dtypes import I32
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_rank, check_shape
from emery.ops.layout import to_nchw, to_nhwc
from emery.ops.normalization import inverse_root_mean_square, layer_statistics, to_stash_type
from emery.ops.registry import composite
from emery.ops.terms import Term, arange


def _add_skip(build: GraphBuilder, x: Value, skip: Value, bias: Value | None) -> Term:
    """Add a bias and a residual, which the sequences of a batch may share."""
    with build.requirements_for("Add") as context:
        context.broadcast_to(skip.shape, x.shape, repr(skip.name))
    return Term(build, x).add_optional(bias) + skip


@composite("microsoft:SkipLayerNormalization")
def skip_layer_normalization(
    build: GraphBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _add_skip(build, x, skip, bias)
    result = total.op("LayerNormalization", gamma, beta, epsilon=epsilon)
    return [
        result.value,
        *layer_statistics(to_stash_type(build, total.value), -1, epsilon),
        total.value,
    ]


@composite("microsoft:SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    build: GraphBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _add_skip(build, x, skip, bias)
    inverse = inverse_root_mean_square(to_stash_type(build, total.value), -1, epsilon).value
    result = total.op("RMSNormalization", gamma, epsilon=epsilon)
    return [result.value, build.full(0, inverse.dtype, inverse.shape), inverse, total.value]


@composite("microsoft:EmbedLayerNormalization")
def embed_layer_normalization(
    build: GraphBuilder,
    input_ids: Value,
    segment_ids: Value | None = None,
    word_embedding: Value | None = None,
    position_embedding: Value | None = None,
    segment_embedding: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    check_rank(input_ids, 2, 2)
    if bool(segment_ids) != bool(segment_embedding):
        raise ModelError("it needs both segment_ids and segment_embedding, or neither")
    batch, length = input_ids.shape
    total = Term(build, build.op("Gather", word_embedding, input_ids))
    total += build.op("Gather", position_embedding, position_ids or arange(build, length).value)
    total = total.add_optional(segment_ids and build.op("Gather", segment_embedding, segment_ids))
    if mask:
        lengths = Term(build, mask).equals(1).cast(I32).op("ReduceSum", [1], keepdims=0).value
    else:
        lengths = build.full(0, I32, [batch])
    return [
        total.op("LayerNormalization", gamma, beta, epsilon=epsilon).value,
        lengths,
        total.value,
    ]


@composite("microsoft:GatedRMSNorm")
def gated_rms_norm(
    build: GraphBuilder,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Value:
    check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    check_rank(x, 1)
    check_rank(scale, 1, 1)
    with build.requirements_for("microsoft:GatedRMSNorm") as context:
        check_shape(context, gate, *x.shape)
    heads = Term(build, x).reshape(*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    normalized = heads.op("RMSNormalization", scale, epsilon=epsilon).reshape(*x.shape)
    return (normalized * build.op("Sigmoid" if activation == "sigmoid" else "Swish", gate)).value


@composite("microsoft:GroupNorm")
def group_norm(
    build: GraphBuilder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> Value:
    if activation not in (0, 1):
        raise ModelError(f"activation is {activation}, but must be 0 for none or 1 for SiLU")
    result = to_nchw(Term(build, x), channels_last).op(
        "GroupNormalization", gamma, beta, epsilon=epsilon, num_groups=groups
    )
    return to_nhwc(result.op("Swish") if activation else result, channels_last).value


@composite("microsoft:SkipGroupNorm")
def skip_group_norm(
    build: GraphBuilder,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> list[Value]:
    check_rank(x, 4, 4)

    def over_pixels(value: Value) -> Value:
        """Give a tensor whose last axis is the channels the axes of the pixels."""
        axes = [-3, -2] if channels_last else [-2, -1]
        return value if value.rank == x.rank else build.op("Unsqueeze", value, axes)

    total = (Term(build, x) + over_pixels(skip)).add_optional(bias and over_pixels(bias))
    result = total.op("microsoft:GroupNorm", gamma, beta, channels_last=channels_last, **attributes)
    return [result.value, total.value]
