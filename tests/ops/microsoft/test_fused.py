"""The products and activations that onnxruntime fuses."""

import numpy as np
import pytest

import emery
from tests.ops.microsoft.forms import EITHER, WINDOWS, FormTable, call, optional, window_attributes
from tests.ops.microsoft.support import assert_refused, node_model
from tests.support.net import assert_close, floats

f16, f32, f64 = np.float16, np.float32, np.float64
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


@forms.parametrize
def test_forms_agree_with_onnxruntime(operator):
    operator.check_all()


@pytest.mark.slow
@forms.parametrize
def test_compiled_forms_agree_with_onnxruntime(operator):
    operator.check_compiled()


def test_an_unknown_activation_is_refused():
    proto, feeds = node_model("FusedGemm", floats(2, 3, 3), activation="Cos")
    assert_refused(proto, feeds, "activation is 'Cos'")


def test_a_gate_for_each_element_is_refused():
    assert_refused(*node_model("GatedAdd", floats(3, 2, 4)), "axis 1 of 'x2'")


def test_a_transposed_matrix_times_a_vector():
    a, b = floats(6, 4), floats(6)
    assert_close(emery.functional.microsoft_fused_matmul(a, b, transA=1), a.T @ b)
