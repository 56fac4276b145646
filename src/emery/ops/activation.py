"""Elementwise activation functions."""

import math

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F64, FLOATS, INTEGERS, NUMBERS, SIGNED
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ops.cast import cast
from emery.ops.checks import check_choice, check_shape, common_dtype
from emery.ops.registry import composite, elementwise, operator
from emery.ops.special import erf, widen_half


@elementwise("Relu", FLOATS | SIGNED)
def relu(x: ndarray) -> ndarray:
    return np.maximum(x, 0)


@elementwise("LeakyRelu", FLOATS)
def leaky_relu(x: ndarray, *, alpha: float = 0.01) -> ndarray:
    return np.where(x < 0, x * alpha, x)


@elementwise("PRelu", NUMBERS)
def parametric_relu(x: ndarray, slope: ndarray) -> ndarray:
    return np.where(x < 0, x * slope, x)


@elementwise("Clip", NUMBERS)
def clip(x: ndarray, low: ndarray | None = None, high: ndarray | None = None) -> ndarray:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@elementwise("Elu", FLOATS)
def elu(x: ndarray, *, alpha: float = 1.0) -> ndarray:
    return np.where(x < 0, alpha * np.expm1(x), x)


@elementwise("Selu", FLOATS)
def selu(x: ndarray, *, alpha: float = 1.6732631921, gamma: float = 1.0507010221) -> ndarray:
    return gamma * elu(x, alpha=alpha)


@elementwise("Celu", FLOATS)
def celu(x: ndarray, *, alpha: float = 1.0) -> ndarray:
    return np.where(x < 0, alpha * np.expm1(widen_half(x) / alpha), x)


@elementwise("ThresholdedRelu", FLOATS)
def thresholded_relu(x: ndarray, *, alpha: float = 1.0) -> ndarray:
    return np.where(x > alpha, x, 0)


@elementwise("Shrink", NUMBERS)
def shrink(x: ndarray, *, bias: float = 0.0, lambd: float = 0.5) -> ndarray:
    if x.dtype in INTEGERS:
        return cast(shrink(x.astype(F64), bias=bias, lambd=lambd), to=x.dtype)
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@elementwise("Softsign", FLOATS)
def softsign(x: ndarray) -> ndarray:
    return x / (1 + np.abs(widen_half(x)))


@elementwise("Affine", FLOATS)
def affine(x: ndarray, *, alpha: float = 1.0, beta: float = 0.0) -> ndarray:
    """Compute `alpha * x + beta`."""
    return widen_half(x) * alpha + beta


@elementwise("ScaledTanh", FLOATS)
def scaled_tanh(x: ndarray, *, alpha: float = 1.0, beta: float = 1.0) -> ndarray:
    """Compute `alpha * tanh(beta * x)`."""
    return alpha * np.tanh(widen_half(x) * beta)


@elementwise("Tanh", FLOATS)
def tanh(x: ndarray) -> ndarray:
    return np.tanh(x)


@elementwise("Sigmoid", FLOATS)
def sigmoid(x: ndarray) -> ndarray:
    return 1 / (1 + np.exp(-widen_half(x)))


@elementwise("HardSigmoid", FLOATS)
def hard_sigmoid(x: ndarray, *, alpha: float = 0.2, beta: float = 0.5) -> ndarray:
    return np.clip(widen_half(x) * alpha + beta, 0, 1)


@elementwise("Swish", FLOATS)
def swish(x: ndarray, *, alpha: float = 1.0) -> ndarray:
    return x * sigmoid(widen_half(x) * alpha)


@elementwise("HardSwish", FLOATS)
def hard_swish(x: ndarray) -> ndarray:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise("Softplus", FLOATS)
def softplus(x: ndarray) -> ndarray:
    return np.logaddexp(widen_half(x), 0)


@composite("ParametricSoftplus")
def parametric_softplus(
    build: GraphBuilder, x: Value, *, alpha: float = 1.0, beta: float = 1.0
) -> Value:
    return build.op("Mul", build.op("Softplus", build.op("Mul", x, beta)), alpha)


@elementwise("Mish", FLOATS)
def mish(x: ndarray) -> ndarray:
    return x * np.tanh(softplus(x))


def _gelu_type(_: InferenceContext, x: Value, *, approximate: str) -> TensorType:
    check_choice("approximate", approximate, ("none", "tanh"))
    return TensorType(common_dtype([x], FLOATS), x.shape)


@operator("Gelu", _gelu_type, Trait.ELEMENTWISE)
def gelu(x: ndarray, *, approximate: str = "none") -> ndarray:
    x = x.astype(F64)
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def _apply_gate(build: GraphBuilder, name: str, gate: Value, x: Value) -> Value:
    """Multiply the two inputs of a gated linear unit (GLU), which must have the same shape."""
    with build.requirements_for(name) as context:
        check_shape(context, x, *gate.shape)
    return build.op("Mul", gate, x)


@composite("SwiGLU")
def swiglu(build: GraphBuilder, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return _apply_gate(build, "SwiGLU", build.op("Swish", gate, alpha=alpha), x)


@composite("GeGLU")
def geglu(build: GraphBuilder, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return _apply_gate(build, "GeGLU", build.op("Gelu", gate, approximate=approximate), x)
