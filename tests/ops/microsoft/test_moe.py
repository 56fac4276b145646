"""MoE, QMoE and MoEGroupRouter, compared with onnxruntime and with their schemas' formulas."""

import numpy as np
import pytest

import emery
from tests.ops.microsoft.support import (
    assert_agrees,
    assert_refused,
    form_id,
    node_model,
    pairwise,
)
from tests.support.experts import Mixture
from tests.support.net import Net, assert_close, floats

TOLERANCES = {"float32": 1e-5, "float16": 3e-3}
ACTIVATIONS = ["swiglu", "relu", "gelu", "silu", "identity"]


def feeds_with_ties(mixture, *tokens):
    feeds = mixture.feeds(*tokens)
    feeds["logits"][::2] = feeds["logits"][::2].round()
    if mixture.has_scores:
        feeds["scores"][1], feeds["scores"][2] = 0, feeds["scores"][2] - 0.5
    return feeds


def assert_follows_the_formulas(mixture, feeds, **attributes):
    (result,) = emery.load(mixture.model(**attributes), backend="reference").run(feeds).values()
    assert_close(result, mixture.expected(feeds), TOLERANCES[mixture.dtype])


@pytest.mark.parametrize(
    "form",
    pairwise(
        activation=ACTIVATIONS,
        k=[1, 3],
        dtype=TOLERANCES,
        limit=[None, 0.7],
        has_bias=[False, True],
        normalizes=[0, 1],
    ),
    ids=form_id,
)
def test_moe(form):
    mixture = Mixture(hidden=12, inner=7, **form)
    feeds = feeds_with_ties(mixture, 2, 5)
    assert_agrees(mixture.model(3), feeds, tolerance=TOLERANCES[mixture.dtype])


@pytest.mark.parametrize(
    "form",
    pairwise(
        # For the others, onnxruntime quantizes the activations.
        lambda bits, block_size, **_: bits == 4 or block_size != 32,
        bits=[2, 4, 8],
        block_size=[0, 32, 128],
        has_zero_points=[False, True],
        activation=["swiglu", "gelu"],
        dtype=TOLERANCES,
        has_bias=[False, True],
        has_scores=[False, True],
        normalizes=[0, 1],
    ),
    ids=form_id,
)
def test_quantized_moe(form):
    mixture = Mixture(hidden=96, inner=40, fusion=int(form["activation"] == "swiglu"), **form)
    assert_agrees(mixture.model(), feeds_with_ties(mixture, 6), tolerance=TOLERANCES[mixture.dtype])


@pytest.mark.parametrize(("normalizes", "has_scores"), [(0, False), (1, False), (0, True)])
@pytest.mark.parametrize(
    ("form", "prepacked", "tolerance"),
    [
        ({"bits": 3, "block_size": 32, "dtype": "float16"}, 0, 3e-3),
        ({"bits": 4, "block_size": 32}, 1, 1e-5),
        ({"bits": 2, "block_size": 64}, 1, 1e-5),
        # onnxruntime rounds these more coarsely than f32 does.
        ({"bits": 4, "quant_type": "fp4"}, 1, 1e-2),
        ({"bits": 4, "quant_type": "nvfp4"}, 1, 1e-2),
    ],
    ids=str,
)
def test_other_formats_of_weights(form, prepacked, tolerance, normalizes, has_scores):
    mixture = Mixture(hidden=128, inner=64, normalizes=normalizes, has_scores=has_scores, **form)
    proto = mixture.model(weights_prepacked=prepacked)
    assert_agrees(proto, feeds_with_ties(mixture, 6), tolerance=tolerance)
    if "quant_type" in form:
        assert_follows_the_formulas(mixture, mixture.feeds(6))


@pytest.mark.parametrize("inner", [32, 64])
def test_older_models_declare_their_weights_transposed(inner):
    plain, quantized = Mixture(inner=inner), Mixture(inner=inner, bits=4)
    for layer in (*plain.layers, *quantized.layers):
        count, _, k = layer.matrices.shape
        layer.weights = layer.weights.reshape(count, k, -1)
    assert_agrees(plain.model(), plain.feeds(5))
    assert_refused(quantized.model(), quantized.feeds(5), "legacy shape")


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(
    "form",
    [
        {"activation": "silu", "fusion": 0, "has_fc3": True},  # Mixtral.
        {"fusion": 0, "has_fc3": True, "limit": 0.7},
        {"fusion": 2, "limit": 0.7, "limits_afterward": 1},
        {"activation": "geglu"},
        {"activation": "geglu", "fusion": 2},
        {"activation": "relu2"},
    ],
    ids=form_id,
)
def test_forms_that_onnxruntime_has_only_for_gpus(form, bits):
    mixture = Mixture(has_bias=True, bits=bits, has_zero_points=True, **form)
    assert_follows_the_formulas(mixture, mixture.feeds(5))


def test_each_layer_may_have_its_own_bits():
    mixture = Mixture(bits=2)
    mixture.layers[1] = Mixture(bits=8).layers[1]
    assert_follows_the_formulas(mixture, mixture.feeds(5), fc2_expert_weight_bits=8)


def test_the_sparse_mixer_weights_an_expert_among_those_near_it():
    mixture = Mixture(experts=8, sparse_mixer=1, activation="silu", fusion=0, has_fc3=True)
    feeds = mixture.feeds(12)
    feeds["logits"] = feeds["logits"] / 10 + np.arange(-6, 6, dtype=np.float32)[:, None]
    assert_follows_the_formulas(mixture, feeds)


@pytest.mark.parametrize(
    ("form", "attributes", "cause"),
    [
        ({}, {"k": 5}, "only 4 experts"),
        ({}, {"k": 0}, "k is 0"),
        ({}, {"activation_type": "tanh"}, "activation_type is 'tanh'"),
        ({}, {"activation_type": "relu"}, "axis 1 of"),
        ({}, {"swiglu_fusion": 0}, "either fc3 or a swiglu_fusion"),
        ({}, {"swiglu_fusion": 3}, "swiglu_fusion is 3"),
        ({"k": 3, "sparse_mixer": 1}, {}, "use_sparse_mixer needs 2"),
        ({"bits": 4}, {"expert_weight_bits": 0}, "0 bits"),
        ({"bits": 4, "inner": 48}, {"expert_weight_bits": 8}, "hidden sizes|axis"),
        ({"bits": 4}, {"block_size": 32}, "must have 3 axes"),
        ({"bits": 4}, {"block_size": -16}, "block_size is -16"),
        ({"bits": 4}, {"quant_type": "fp8"}, "quant_type 'fp8'"),
        ({"bits": 4}, {"weights_prepacked": 1}, "multiples of 4×64"),
        ({"bits": 8}, {"weights_prepacked": 1}, "weights_prepacked=1"),
        ({"bits": 4, "quant_type": "fp4"}, {"weights_prepacked": 0}, "row-major"),
    ],
)
def test_bad_mixtures(form, attributes, cause):
    mixture = Mixture(**form)
    assert_refused(mixture.model(**attributes), mixture.feeds(3), cause)


def test_each_token_needs_a_row_of_logits():
    feeds = Mixture().feeds(3) | {"logits": floats(2, 4)}
    assert_refused(Mixture().model(), feeds, "axis 0 of 'logits'")


@pytest.mark.parametrize(
    "form",
    pairwise(
        lambda n_group, topk_group, **_: topk_group <= n_group,
        top_k=[1, 7],
        n_group=[1, 4],
        topk_group=[1, 2],
        group_topk=[1, 2, 5],
        dtype=TOLERANCES,
        shape=[(5,), (2, 3), (0,)],
    ),
    ids=form_id,
)
def test_group_router(form):
    attributes = dict(form, router_sentinel=-9.0)
    logits = floats(*attributes.pop("shape"), 16).round(1).astype(attributes.pop("dtype"))
    proto, feeds = node_model("MoEGroupRouter", [logits, floats(16) / 5], **attributes)
    assert_agrees(proto, feeds, tolerance=TOLERANCES[form["dtype"]])


@pytest.mark.parametrize("projects", [False, True])
def test_group_router_with_all_scores(projects):
    net, x = Net(), floats(3, 256 if projects else 8)
    projection = floats(8, 256) / 16 if projects else None
    _, *scores = net.ms_MoEGroupRouter(
        net.input("x", x.shape), floats(8), projection, outputs=3, top_k=2
    )
    net.nodes[0].output[0] = ""
    assert_agrees(net.model(*scores), {"x": x})


def test_groups_must_be_equal():
    proto, feeds = node_model("MoEGroupRouter", [floats(2, 8), floats(8)], top_k=2, n_group=3)
    assert_refused(proto, feeds, "n_group=3")
