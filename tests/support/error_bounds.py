"""A rounding error bound for each element of an f32 graph's outputs, by running error analysis.

The graph is evaluated in f64, and every tensor carries a bound on how far an f32 evaluation can be
from it. An operation's bound is the most that its operands' errors can move its result, plus its
own rounding error in ULPs of that result, plus the smallest normal number, since native code
flushes denormals. So a bound is relative to its element, except where terms cancel, where it is
relative to the terms. Softmax, the normalizations and the compound activations are written here as
their formulas, and get their bounds in the same way.

Any other operator has no bound, and neither has a tensor that depends on one.
"""

import inspect
import itertools
import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from emery.ops import OPERATORS

_ULP = 2.0**-23  # Relative to a number, its ULP is at most this.
_SMALLEST_NORMAL, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_MIN_OPSET = 13  # Before it, Softmax flattens its input, and Clip has attributes.

# Each primitive's own error in ULPs. Arithmetic gets two roundings, since a constant divisor may
# become a reciprocal. A function gets the larger of NumPy's 4 and the limit that
# tests/codegen/test_vector_math.py sets.
_ULPS = {
    name: ulps
    for names, ulps in {
        "Identity Neg Abs Sign Min Max Clip Floor Ceil Round Relu ThresholdedRelu": 0,
        "Add Sub Mul Div Reciprocal Sqrt LeakyRelu PRelu Shrink Mod": 1,
        "Exp Log Pow Sin Cos Tan Asin Acos Atan Sinh Cosh Sigmoid Softplus": 4,
        "Log1p Asinh Acosh Atanh": 4,
        "Erf Tanh Elu": 7,
        "Expm1": 15,  # It is 2t / (1 - t) with t = tanh(x/2), which nearly doubles Tanh's error.
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Bounded:
    """An exact result in f64, and the most that each element may be off when computed in f32.

    An infinite `error` means that nothing is known, as after an overflow.
    """

    value: np.ndarray
    error: np.ndarray

    def __add__(self, other):
        return _primitive("Add", self, other)

    def __sub__(self, other):
        return _primitive("Sub", self, other)

    def __mul__(self, other):
        return _primitive("Mul", self, other)

    def __truediv__(self, other):
        return _primitive("Div", self, other)

    def map(self, function):
        """Apply a function that only moves elements."""
        return Bounded(function(self.value), function(self.error))

    def reshape(self, *shape):
        return self.map(lambda array: array.reshape(shape))


def _bounded(x):
    """An input or a constant. Its error is that of rounding it to f32, or of flushing it."""
    if isinstance(x, Bounded):
        return x
    value = np.asarray(x, np.float64)
    stored = np.where(np.abs(value) < _SMALLEST_NORMAL, 0, value.astype(np.float32))
    return Bounded(value, _distance(stored, value))


def _distance(a, b):
    """|a - b|, which is zero for equal infinities, and infinite where either is NaN."""
    return np.nan_to_num(np.where(a == b, 0, np.abs(a - b)), nan=np.inf, posinf=np.inf)


def _apply(function, ulps, *operands):
    """Apply an elementwise function, at the exact operands and at the ends of their intervals."""
    value = np.asarray(function(*(x.value for x in operands)), np.float64)
    ends = [
        (x.value - x.error, x.value + x.error) if x.error.any() else (x.value,) for x in operands
    ]
    moved = reduce(np.maximum, (_distance(function(*xs), value) for xs in itertools.product(*ends)))
    for x in operands:
        moved = np.where(np.isinf(x.error), np.inf, moved)
    magnitude = np.where(np.isfinite(value), np.abs(value), 0) + moved
    error = moved + ulps * _ULP * magnitude + _SMALLEST_NORMAL
    return Bounded(value, np.where(magnitude <= _LARGEST, error, np.inf))


def _primitive(name, /, *operands, **attributes):
    operands = [_bounded(x) for x in operands]
    result = _apply(partial(OPERATORS[name].evaluate, **attributes), _ULPS[name], *operands)
    if name in ("Div", "Reciprocal"):  # The ends of an interval say nothing of a pole inside it.
        has_pole = np.abs(operands[-1].value) <= operands[-1].error
        return Bounded(result.value, np.where(has_pole, np.inf, result.error))
    return result


def _sum(x, axes):
    """In any order, n terms are summed with fewer than n roundings of at most Σ|x| each."""
    total = partial(np.sum, axis=axes, keepdims=True)
    count = np.prod(np.take(x.value.shape, axes))
    magnitude = total(np.abs(x.value) + x.error)
    error = total(x.error) + count * (_ULP / 2 * magnitude + _SMALLEST_NORMAL)
    return Bounded(total(x.value), np.where(magnitude <= _LARGEST, error, np.inf))


def _mean_from(x, axis):
    """The mean over `axis` and the axes after it."""
    return _sum(x, tuple(range(x.value.ndim))[axis:]) / math.prod(x.value.shape[axis:])


def _shift_by_maximum(x, axis):
    """Return x - max(x), and its exponentials summed without the maximum's own 1."""
    index = np.argmax(x.value, axis, keepdims=True)
    shifted = x - x.map(lambda array: np.take_along_axis(array, index, axis))
    np.put_along_axis(shifted.error, index, 0, axis)
    powers = _primitive("Exp", shifted)
    for array in (powers.value, powers.error):
        np.put_along_axis(array, index, 0, axis)
    return shifted, _sum(powers, axis)


def _softmax(x, *, axis=-1):
    """Nothing cancels, so each probability has a relative error, of about |x - max| + n ULPs."""
    shifted, others = _shift_by_maximum(x, axis)
    return _primitive("Exp", shifted) / (others + 1)


def _log_softmax(x, *, axis=-1):
    """Both terms have one sign, so even a log probability near zero has a relative error."""
    shifted, others = _shift_by_maximum(x, axis)
    return shifted - _apply(np.log1p, _ULPS["Log"], others)


def _rms_norm(x, scale, *, axis=-1, epsilon=1e-5):
    """Nothing cancels, so each element has a relative error."""
    return x / _primitive("Sqrt", _mean_from(x * x, axis) + epsilon) * scale


def _layer_norm(x, scale, bias=0, *, axis=-1, epsilon=1e-5):
    """The error is relative to the terms: the bias, and x and the mean of |x|, both scaled."""
    return _rms_norm(x - _mean_from(x, axis), scale, axis=axis, epsilon=epsilon) + bias


def _skip_layer_norm(x, skip, scale, beta=0, bias=0, *, epsilon=1e-12):
    return _layer_norm(x + bias + skip, scale, beta, epsilon=epsilon)


def _skip_rms_norm(x, skip, scale, bias=0, *, epsilon=1e-12):
    return _rms_norm(x + bias + skip, scale, epsilon=epsilon)


def _per_channel(x, *vectors):
    return [vector.reshape(-1, *[1] * (x.value.ndim - 2)) for vector in vectors]


def _group_norm(x, scale, bias, *, num_groups, epsilon=1e-5):
    batch, channels, *_ = shape = x.value.shape
    normalized = _layer_norm(x.reshape(batch, num_groups, -1), 1, epsilon=epsilon).reshape(*shape)
    # Before opset 21, there is a scale and a bias for each group.
    vectors = (v.map(lambda array: array.repeat(channels // array.size)) for v in (scale, bias))
    scale, bias = _per_channel(x, *vectors)
    return normalized * scale + bias


def _instance_norm(x, scale, bias, *, epsilon=1e-5):
    return _group_norm(x, scale, bias, num_groups=x.value.shape[1], epsilon=epsilon)


def _batch_norm(x, scale, bias, mean, variance, *, epsilon=1e-5):
    """The statistics fold into a·x + b, so the error is relative to a·x, a·mean and the bias."""
    scale, bias, mean, variance = _per_channel(x, scale, bias, mean, variance)
    factor = scale / _primitive("Sqrt", variance + epsilon)
    return x * factor + (bias - mean * factor)


def _lrn(x, *, size, alpha=1e-4, beta=0.75, bias=1.0):
    """Nothing cancels, so each element has a relative error."""

    def windows(array):
        pads = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (array.ndim - 2)]
        return np.lib.stride_tricks.sliding_window_view(np.pad(array, pads), size, axis=1)

    mean_square = _mean_from((x * x).map(windows), -1).reshape(*x.value.shape)
    return x / _primitive("Pow", mean_square * alpha + bias, beta)


def _gelu(x, *, approximate="none"):
    """For negative x the sum 1 + erf cancels, so the error is relative to x."""
    if approximate == "tanh":
        curve = _primitive("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = _primitive("Erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


def _swish(x, *, alpha=1.0):
    return x * _primitive("Sigmoid", x * alpha)


def _hard_sigmoid(x, *, alpha=0.2, beta=0.5):
    return _primitive("Clip", x * alpha + beta, 0, 1)


def _selu(x, *, alpha=1.6732631921, gamma=1.0507010221):
    return _primitive("Elu", x, alpha=alpha) * gamma


def _variadic(name):
    return lambda *operands: reduce(partial(_primitive, name), operands)


_FORMULAS = {name: partial(_primitive, name) for name in _ULPS} | {
    "Sum": _variadic("Add"),
    "Min": _variadic("Min"),
    "Max": _variadic("Max"),
    "Affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "Celu": lambda x, *, alpha=1.0: _primitive("Elu", x / alpha) * alpha,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Mish": lambda x: x * _primitive("Tanh", _primitive("Softplus", x)),
    "ScaledTanh": lambda x, *, alpha=1.0, beta=1.0: _primitive("Tanh", x * beta) * alpha,
    "Selu": _selu,
    "Softsign": lambda x: x / (_primitive("Abs", x) + 1),
    "Swish": _swish,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _lrn,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.BiasGelu": lambda x, bias: _gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=0: _gelu(x + bias, approximate="tanh"),
    "com.microsoft.QuickGelu": lambda x, *, alpha=1.702: _swish(x, alpha=alpha),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_rms_norm,
}


def _bound_node(node, tensors):
    """Bound a node's first output. Returns None if no formula covers the node as it is used."""
    formula = _FORMULAS.get(f"{node.domain}.{node.op_type}".lstrip("."))
    if formula is None or not all(name in tensors for name in node.input):
        return None
    operands = [_bounded(tensors[name]) for name in node.input]
    attributes = {
        item.name: item.s.decode() if item.s else helper.get_attribute_value(item)
        for item in node.attribute
    }
    try:
        inspect.signature(formula).bind(*operands, **attributes)
    except TypeError:  # An attribute such as `training_mode` changes the formula.
        return None
    return formula(*operands, **attributes) if all(x.value.size for x in operands) else None


def error_bounds(proto, feeds):
    """Map each output of the model that has a bound to its `Bounded`."""
    if any(not item.domain and item.version < _MIN_OPSET for item in proto.opset_import):
        return {}
    graph = proto.graph
    initializers = (item for item in graph.initializer if item.data_type == TensorProto.FLOAT)
    tensors = {item.name: numpy_helper.to_array(item) for item in initializers}
    for item in graph.input:
        if item.name in feeds and item.type.tensor_type.elem_type == TensorProto.FLOAT:
            tensors[item.name] = np.asarray(feeds[item.name], np.float32)
    bounds = {}
    with np.errstate(all="ignore"):
        for node in graph.node:
            if bound := _bound_node(node, tensors):
                tensors[node.output[0]] = bounds[node.output[0]] = bound
    return {item.name: bounds[item.name] for item in graph.output if item.name in bounds}


def assert_within_bounds(results, bounds):
    """Assert that every element that has a finite exact value is within its own error bound."""
    for name, bound in bounds.items():
        result = results[name]
        assert result.shape == bound.value.shape
        with np.errstate(invalid="ignore"):
            is_wrong = np.isfinite(bound.value) & (_distance(result, bound.value) > bound.error)
        if is_wrong.any():
            index = tuple(np.argwhere(is_wrong)[0].tolist())
            raise AssertionError(
                f"{is_wrong.sum()} of {result.size} elements of {name!r} exceed their error bound: "
                f"at {index}, {result[index]:.9g} is not {bound.value[index]:.9g} "
                f"± {bound.error[index]:.2g}"
            )
