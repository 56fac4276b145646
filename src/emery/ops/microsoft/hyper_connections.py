"""Hyper-connections, in which a transformer's residual has several parallel branches.

The branches are either an axis, [...][branches][hidden], or are flattened into the last axis, in
which case `num_branches` gives their count.
"""

from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_rank, check_shape
from emery.ops.normalization import inverse_root_mean_square, to_stash_type
from emery.ops.registry import composite
from emery.ops.terms import Term


def _split_branches(build: GraphBuilder, x: Value, num_branches: int) -> Term:
    """Return `x` in f32, with an axis for the branches."""
    if num_branches < 0:
        raise ModelError(f"num_branches is {num_branches}, but must not be negative")
    check_rank(x, 1 if num_branches else 2)
    wide = to_stash_type(build, x)
    if not num_branches:
        return wide
    return wide.reshape(*x.shape[:-1], num_branches, x.shape[-1] // num_branches)


def _align_gates(branches: Term, gates: Value, name: str) -> Term:
    """Return gates for each branch or each feature in f32, shaped to broadcast over `branches`."""
    *outer, count, _ = branches.shape
    check_rank(gates, len(outer) + 1, len(outer) + 2)
    wide = to_stash_type(branches.build, gates)
    if gates.rank == len(outer) + 1:
        wide = wide.reshape(*gates.shape[:-1], count, gates.shape[-1] // count)
    with branches.build.requirements_for(name) as context:
        context.broadcast_to(wide.shape, branches.shape, repr(gates.name))
    return wide


@composite("microsoft:BranchwiseRMSNorm")
def branchwise_rms_norm(
    build: GraphBuilder,
    x: Value,
    scale: Value | None = None,
    *,
    epsilon: float = 1e-5,
    num_branches: int = 0,
) -> Value:
    branches = _split_branches(build, x, num_branches)
    if not scale:
        result = branches * inverse_root_mean_square(branches, -1, epsilon)
    else:
        hidden = branches.shape[-1]
        rows = to_stash_type(build, scale).reshape(scale.size // hidden, hidden)
        result = branches.op("RMSNormalization", rows, epsilon=epsilon)
    return result.reshape(*x.shape).cast(x.dtype).value


@composite("microsoft:HyperConnectionPreMix")
def hyper_connection_pre_mix(
    build: GraphBuilder,
    streams: Value,
    pre_mix: Value,
    *,
    num_branches: int = 0,
    reduction_scale: float = 1.0,
) -> Value:
    branches = _split_branches(build, streams, num_branches)
    gated = branches * _align_gates(branches, pre_mix, "microsoft:HyperConnectionPreMix")
    return (gated.op("ReduceSum", [-2], keepdims=0) * reduction_scale).cast(streams.dtype).value


@composite("microsoft:HyperConnectionPostMix")
def hyper_connection_post_mix(
    build: GraphBuilder,
    streams: Value,
    block_output: Value,
    post_mix: Value,
    stream_mix: Value | None = None,
    *,
    num_branches: int = 0,
) -> Value:
    name = "microsoft:HyperConnectionPostMix"
    branches = _split_branches(build, streams, num_branches)
    *outer, count, hidden = branches.shape
    with build.requirements_for(name) as context:
        check_shape(context, block_output, *outer, hidden)
        check_shape(context, stream_mix, *outer, count, count)
    if stream_mix:
        last = stream_mix.rank - 1
        transposed = to_stash_type(build, stream_mix).transpose(*range(last - 1), last, last - 1)
        branches = transposed @ branches
    injected = to_stash_type(build, block_output).op("Unsqueeze", [-2])
    result = branches + _align_gates(branches, post_mix, name) * injected
    return result.reshape(*streams.shape).cast(streams.dtype).value
