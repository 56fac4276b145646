"""Products, activations and normalizations that onnxruntime fuses."""

import numpy as np
import pytest

import emery
from tests.ops.microsoft.forms import FormTable, call, optional
from tests.ops.microsoft.support import assert_refused, node_model, quantized
from tests.support.net import Net, assert_close, floats, onnxruntime_session

f16, f32, f64, i32 = np.float16, np.float32, np.float64, np.int32
EITHER = [True, False]
SHAPES = [(2, 3, 8), (8,), (0, 8), (2, 1, 3, 8)]
forms = FormTable()


@forms("Gelu", shape=[*SHAPES, ()], dtype=[f32, f16])
def _gelu(shape, dtype):
    return call(dtype(floats(*shape)))


@forms("BiasGelu", shape=SHAPES, dtype=[f32, f16], bias=[True])
@forms("FastGelu", shape=SHAPES, dtype=[f32, f16], bias=EITHER)
def _bias_gelu(shape, dtype, bias):
    return call(dtype(floats(*shape)), optional(bias, dtype(floats(8, seed=1))))


@forms("QuickGelu", shape=[*SHAPES, ()], alpha=[1.3, None, -0.5])
def _quick_gelu(shape, alpha):
    return call(floats(*shape), alpha=alpha)


@forms("ScaledSiLU", shape=SHAPES, dtype=[f32, f16], scale=[f32, f16, None], alpha=[0.3, None])
def _scaled_silu(shape, dtype, scale, alpha):
    return call(dtype(floats(*shape)), scale and scale(-1.5), alpha=alpha)


@forms("GatedAdd", shape=SHAPES, dtype=[f32, f16], untested=("gate_weight",))
def _gated_add(shape, dtype):
    return call(*map(dtype, (floats(*shape), floats(*shape, seed=1), floats(*shape[:-1], 1))))


MATMUL_CHOICES = {
    "batches": [((2, 3), (2, 3)), ((2,), (2,)), ((), ()), ((2, 1), (3,)), (None, (2,)), ((), None)],
    "transA": [1, 0],
    "transB": [1, 0],
    "alpha": [0.3, None],
}


@forms("TransposeMatMul", **MATMUL_CHOICES)
@forms("FusedMatMul", **MATMUL_CHOICES, transBatchA=[1, 0], transBatchB=[1, 0], dtype=[f32, f64])
def _fused_matmul(batches, dtype=f32, **attributes):
    """A batch of None makes a vector. Before one, onnxruntime misreads a transposed matrix."""
    attributes["transA"] &= batches[1] is not None
    operands, ranks = [], {len(batch or ()) for batch in batches}
    for side, batch, matrix in zip("AB", batches, [(4, 6), (6, 5)], strict=True):
        rows, columns = matrix[::-1] if attributes[f"trans{side}"] else matrix
        if len(ranks) > 1 or 0 in ranks:
            attributes.pop(f"transBatch{side}", None)
        if attributes.get(f"transBatch{side}"):
            shape = (rows, *batch, columns)
        else:
            shape = (6,) if batch is None else (*batch, rows, columns)
        operands.append(dtype(floats(*shape)))
    return call(*operands, **attributes)


@forms(
    "FusedGemm",
    activation=[
        *("LeakyRelu", "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Elu", "Celu", "Selu"),
        *("HardSigmoid", "ScaledTanh", "ParametricSoftplus", "ThresholdedRelu"),
    ],
    bias=[(5,), (4, 1), None],
    is_transposed=EITHER,
)
def _fused_gemm(activation, bias, is_transposed):
    a, b = floats(4, 6), floats(6, 5)
    return call(
        *((a.T, b.T) if is_transposed else (a, b)),
        bias and floats(*bias),
        **({"transA": 1, "transB": 1, "alpha": 0.5, "beta": -2.0} if is_transposed else {}),
        activation=activation,
        activation_alpha=0.3,
        activation_beta=0.6,
        activation_gamma=1.2,
    )


def window_attributes(kind, rank):
    """The attributes of a window of size 3, for a convolution or a pooling."""
    return {"kernel_shape": [3] * rank} | {
        "plain": {},
        "padded": {"pads": [1] * rank + [2] * rank, "strides": [2] * rank},
        "dilated": {"dilations": [2] * rank},
        "valid": {"auto_pad": "VALID", "strides": [2] * rank},
        "same": {"auto_pad": "SAME_LOWER", "strides": [2] * rank},
    }[kind]


WINDOWS = ["padded", "plain", "dilated", "same", "valid"]
_PARAMETERS = {"Clip": [-1.0, 2.0], "LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}


@forms(
    "FusedConv",
    activation=[*_PARAMETERS, "Relu", "Tanh", "Sigmoid", None],
    window=WINDOWS,
    rank=[2, 1, 3],
    group=[1, 2],
    bias=EITHER,
    residual=EITHER,
)
def _fused_conv(activation, window, rank, group, bias, residual):
    size = {"padded": 4, "plain": 4, "dilated": 2, "same": 3, "valid": 2}[window]
    return call(
        floats(2, 4, *[6] * rank),
        floats(6, 4 // group, *[3] * rank) / 3**rank,
        optional(bias, floats(6)),
        optional(residual, floats(2, 6, *[size] * rank)),
        activation=activation,
        activation_params=_PARAMETERS.get(activation),
        group=group,
        **window_attributes(window, rank),
    )


SKIP_CHOICES = {
    "shapes": [
        ((2, 3, 8), (2, 3, 8)),
        ((2, 3, 8), (1, 3, 8)),
        ((2, 3, 8), (3, 8)),
        ((3, 8), (3, 8)),
    ],
    "dtype": [f32, f16],
    "bias": EITHER,
    "outputs": [4, 1],
    "epsilon": [0.1, None],
}


@forms("SkipLayerNormalization", **SKIP_CHOICES, beta=EITHER)
@forms("SkipSimplifiedLayerNormalization", **SKIP_CHOICES)
def _skip_normalization(shapes, dtype, bias, beta=None, **rest):
    x, skip = (dtype(floats(*shape, seed=seed)) for seed, shape in enumerate(shapes))
    vectors = dtype(floats(3, 8))
    betas = [] if beta is None else [optional(beta, vectors[1])]
    return call(x, skip, vectors[0], *betas, optional(bias, vectors[2]), **rest)


# onnxruntime has these two in the default domain, and had them before ONNX had its own.
NORMALIZATION_CHOICES = {
    "domain": "",
    "opset": 13,
    "axis": [None, 1, -2],
    "dtypes": [(f32, f32), (f16, f16), (f64, f64), (f16, f32), (f32, f16)],
    "stash_type": [1, None],
    "epsilon": [0.1, None],
}


@forms("LayerNormalization", **NORMALIZATION_CHOICES, bias=EITHER, outputs=[3, 1])
@forms("SimplifiedLayerNormalization", **NORMALIZATION_CHOICES, outputs=[2, 1])
def _layer_normalization(dtypes, bias=False, **rest):
    x = dtypes[0](floats(2, 3, 8))
    parameters = dtypes[1](
        floats(1 + bias, *x.shape[-1 if rest["axis"] is None else rest["axis"] :])
    )
    return call(x, *parameters, **rest)


@forms(
    "EmbedLayerNormalization",
    segments=EITHER,
    mask=EITHER,
    positions=[2, 1, 0],
    outputs=[3, 2],
    mask_index_type=[1, 0, None],
    epsilon=[0.1, None],
)
def _embed_layer_normalization(segments, mask, positions, **rest):
    flags = i32([[1, 1, 1, 0, 0], [0, 1, 1, 0, 1]])
    return call(
        quantized(2, 5, dtype=np.uint8, span=8).astype(i32),
        optional(segments, 1 - flags),
        floats(9, 8),
        floats(7, 8),
        optional(segments, floats(2, 8)),
        *floats(2, 8, seed=1),
        optional(mask, flags),
        optional(positions, quantized(positions, 5, span=6).astype(i32)),
        **rest,
    )


@forms(
    "GatedRMSNorm",
    shape=SHAPES,
    size=[4, 8],
    dtype=[f32, f16],
    activation=[None, "silu", "swish", "sigmoid"],
    epsilon=[0.1, None],
)
def _gated_rms_norm(shape, size, dtype, **rest):
    return call(*map(dtype, (floats(*shape), floats(size), floats(*shape, seed=1))), **rest)


BRANCH_CHOICES = {
    "outer": [(2, 5), (), (0,)],
    "num_branches": [3, None],
    "dtype": [f32, f16],
    "gate_dtype": [f32, f16],
}


def _streams(outer, num_branches, dtype):
    return dtype(floats(*outer, *((12,) if num_branches else (3, 4))))


@forms(
    "BranchwiseRMSNorm", **BRANCH_CHOICES, scale=[(12,), (3, 4), (4,), None], epsilon=[0.1, None]
)
def _branchwise_rms_norm(outer, num_branches, dtype, gate_dtype, scale, epsilon):
    x, scale = _streams(outer, num_branches, dtype), scale and gate_dtype(floats(*scale))
    return call(x, scale, num_branches=num_branches, epsilon=epsilon)


@forms(
    "HyperConnectionPreMix",
    **BRANCH_CHOICES,
    gates=[(3,), (3, 1), (3, 4), (12,)],
    reduction_scale=[0.3, None],
)
def _pre_mix(outer, num_branches, dtype, gate_dtype, gates, **rest):
    gates = gate_dtype(floats(*outer, *gates, seed=1))
    return call(_streams(outer, num_branches, dtype), gates, num_branches=num_branches, **rest)


@forms("HyperConnectionPostMix", **BRANCH_CHOICES, gates=[(3,), (3, 1), (3, 4)], mixes=EITHER)
def _post_mix(outer, num_branches, dtype, gate_dtype, gates, mixes):
    return call(
        _streams(outer, num_branches, dtype),
        dtype(floats(*outer, 4)),
        gate_dtype(floats(*outer, *gates, seed=1)),
        optional(mixes, gate_dtype(floats(*outer, 3, 3))),
        num_branches=num_branches,
    )


@forms.parametrize
def test_forms_agree_with_onnxruntime(operator):
    operator.check_all()


@pytest.mark.slow
@forms.parametrize
def test_compiled_forms_agree_with_onnxruntime(operator):
    operator.check_compiled()


# onnxruntime has kernels for the next operators only on GPUs, so each is compared with the ONNX
# operators that its optimizers replace with it.
def _assert_same(inputs, fused, unfused):
    """Compare two functions, which take a `Net` and the names of the inputs, and return outputs."""
    feeds, protos = {f"x{index}": x for index, x in enumerate(inputs)}, []
    for function in (fused, unfused):
        net = Net()
        protos.append(net.model(*function(net, *(net.input(k, x.shape) for k, x in feeds.items()))))
    results = emery.load(protos[0], backend="reference").run(feeds)
    assert_close(list(results.values()), onnxruntime_session(protos[1]).run(None, feeds))


def _to_nchw(net, x):
    return net.Transpose(x, perm=[0, 3, 1, 2])


def _to_nhwc(net, x):
    return net.Transpose(x, perm=[0, 2, 3, 1])


def test_bias_add():
    _assert_same(
        [floats(2, 3, 8), floats(8), floats(2, 3, 8, seed=1)],
        lambda net, *inputs: [net.ms_BiasAdd(*inputs)],
        lambda net, x, bias, skip: [net.Add(net.Add(x, bias), skip)],
    )


def test_bias_split_gelu():
    def unfused(net, x, bias):
        linear, gate = net.Split(net.Add(x, bias), axis=2, num_outputs=2, outputs=2)
        return [net.Mul(linear, net.Gelu(gate))]

    _assert_same([floats(2, 3, 8), floats(8)], lambda net, *x: [net.ms_BiasSplitGelu(*x)], unfused)


@pytest.mark.parametrize("bias", [[], [floats(5)]], ids=len)
def test_gemm_fast_gelu(bias):
    _assert_same(
        [floats(2, 3, 8), floats(8, 5), *bias],
        lambda net, *inputs: [net.ms_GemmFastGelu(*inputs)],
        lambda net, x, weights, *rest: [net.ms_FastGelu(net.MatMul(x, weights), *rest)],
    )


def test_gated_add_with_a_projected_gate():
    _assert_same(
        [floats(2, 3, 8), floats(2, 3, 8, seed=1), floats(2, 3, 5), floats(5, 1)],
        lambda net, *inputs: [net.ms_GatedAdd(*inputs)],
        lambda net, x, y, *gate: [net.ms_GatedAdd(x, y, net.Sigmoid(net.MatMul(*gate)))],
    )


@pytest.mark.parametrize("window", WINDOWS)
def test_nhwc_conv(window):
    attributes = window_attributes(window, 2) | {"group": 2}

    def unfused(net, x, weights, bias):
        return [
            _to_nhwc(net, net.Conv(_to_nchw(net, x), _to_nchw(net, weights), bias, **attributes))
        ]

    inputs = [floats(2, 6, 7, 4), floats(6, 3, 3, 2), floats(6)]
    _assert_same(inputs, lambda net, *x: [net.ms_NhwcConv(*x, **attributes)], unfused)


@pytest.mark.parametrize(("activation", "channels_last"), [(0, 0), (1, 1)])
def test_group_norm(activation, channels_last):
    attributes = {"activation": activation, "channels_last": channels_last, "epsilon": 0.1}

    def unfused(net, x, *parameters):
        x = _to_nchw(net, x) if channels_last else x
        y = net.GroupNormalization(x, *parameters, num_groups=2, epsilon=0.1)
        y = net.Mul(y, net.Sigmoid(y)) if activation else y
        return [_to_nhwc(net, y) if channels_last else y]

    inputs = [floats(2, 6, 3, 6), *floats(2, 6)]
    _assert_same(inputs, lambda net, *x: [net.ms_GroupNorm(*x, groups=2, **attributes)], unfused)


@pytest.mark.parametrize("skip", [(2, 3, 4, 6), (2, 1, 1, 6), (2, 6)], ids=str)
def test_skip_group_norm(skip):
    def fused(net, *inputs):
        return net.ms_SkipGroupNorm(*inputs, groups=3, activation=0, outputs=2)

    def unfused(net, x, gamma, beta, residual, bias):
        total = net.Sum(x, net.Unsqueeze(residual, [1, 2]) if len(skip) == 2 else residual, bias)
        normalized = net.GroupNormalization(_to_nchw(net, total), gamma, beta, num_groups=3)
        return [_to_nhwc(net, normalized), total]

    inputs = [floats(2, 3, 4, 6), *floats(2, 6, seed=1), floats(*skip, seed=2), floats(6)]
    _assert_same(inputs, fused, unfused)


X, ROW, IDS = floats(1, 3, 8), floats(8), i32([[0, 1]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("FusedGemm", [X[0], X[0].T], {"activation": "Cos"}, "activation is 'Cos'"),
        ("SkipLayerNormalization", [X, floats(2, 3, 8), ROW], {}, "'x1'"),
        ("EmbedLayerNormalization", [IDS, None, *X[[0, 0, 0]], ROW, ROW], {}, "segment_ids"),
        ("GatedRMSNorm", [X, floats(3), X], {}, "element counts"),
        ("GatedAdd", [X, X, X], {}, "axis 2 of 'x2'"),
        ("GroupNorm", [X[None], ROW, ROW], {"activation": 2, "groups": 2}, "activation is 2"),
        ("BranchwiseRMSNorm", [X], {"num_branches": -1}, "num_branches is -1"),
        ("HyperConnectionPreMix", [X, floats(1, 3, 2)], {}, "'x1'"),
    ],
)
def test_refusals(op_type, inputs, attributes, cause):
    assert_refused(*node_model(op_type, inputs, **attributes), cause)
