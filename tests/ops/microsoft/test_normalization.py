"""onnxruntime's normalizations, and its hyper-connections."""

import numpy as np
import pytest

from tests.ops.microsoft.forms import EITHER, FormTable, call, optional
from tests.ops.microsoft.support import assert_refused, node_model, quantized
from tests.support.net import floats

f16, f32, f64, i32 = np.float16, np.float32, np.float64, np.int32
SHAPES = [(2, 3, 8), (8,), (0, 8), (2, 1, 3, 8)]
forms = FormTable()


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


X, ROW, IDS = floats(1, 3, 8), floats(8), i32([[0, 1]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("SkipLayerNormalization", [X, floats(2, 3, 8), ROW], {}, "'x1'"),
        ("EmbedLayerNormalization", [IDS, None, *X[[0, 0, 0]], ROW, ROW], {}, "segment_ids"),
        ("GatedRMSNorm", [X, floats(3), X], {}, "element counts"),
        ("GroupNorm", [X[None], ROW, ROW], {"activation": 2, "groups": 2}, "activation is 2"),
        ("BranchwiseRMSNorm", [X], {"num_branches": -1}, "num_branches is -1"),
        ("HyperConnectionPreMix", [X, floats(1, 3, 2)], {}, "'x1'"),
    ],
)
def test_refusals(op_type, inputs, attributes, cause):
    assert_refused(*node_model(op_type, inputs, **attributes), cause)
