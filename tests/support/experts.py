"""Models of one MoE or QMoE node, and their results by the formulas of the schemas."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from emery.base.bit_packing import pack_fields
from tests.ops.microsoft.support import quantized, scales
from tests.support.net import Net, floats

_FP4_FORMATS = {"fp4": (32, ml_dtypes.float8_e8m0fnu), "nvfp4": (16, ml_dtypes.float8_e4m3fn)}
_FUNCTIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


@dataclass
class Layer:
    """The inputs for one layer, and the f64 matrices that they stand for."""

    matrices: np.ndarray
    weights: np.ndarray
    bias: np.ndarray | None
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    global_scales: np.ndarray | None = None


@dataclass
class Mixture:
    """A MoE, or with `bits` a QMoE. Its inputs are `x`, `logits` and any `scores`."""

    experts: int = 4
    hidden: int = 64
    inner: int = 32
    k: int = 2
    dtype: str = "float32"
    activation: str = "swiglu"
    fusion: int = 1
    limit: float | None = None
    limits_afterward: int = 0
    has_fc3: bool = False
    has_bias: bool = False
    has_scores: bool = False
    normalizes: int = 1
    sparse_mixer: int = 0
    bits: int | None = None
    block_size: int = 0
    has_zero_points: bool = False
    quant_type: str = "int"

    def __post_init__(self):
        is_fused = self.activation.endswith("glu") and self.fusion
        shapes = [(self.inner * (2 if is_fused else 1), self.hidden), (self.hidden, self.inner)]
        shapes += [(self.inner, self.hidden)] * self.has_fc3
        self.layers = [self._layer(seed, self.experts, *shape) for seed, shape in enumerate(shapes)]

    def _layer(self, seed, *shape):
        count, n, k = shape
        bias = floats(count, n, seed=seed).astype(self.dtype) if self.has_bias else None
        if not self.bits:
            weights = (floats(*shape, seed=seed) / k**0.5).astype(self.dtype)
            return Layer(weights.astype(float), weights, bias)
        block, scale_dtype = _FP4_FORMATS.get(self.quant_type, (self.block_size or k, self.dtype))
        codes = quantized(*shape, span=2**self.bits - 1, seed=seed)
        steps = (scales(count, n, -(-k // block)) * (128 / 2**self.bits / k**0.5)).astype(
            scale_dtype
        )
        layer = Layer(None, pack_fields(codes, self.bits), bias, steps)
        points = np.full(steps.shape, 2 ** (self.bits - 1))
        if self.has_zero_points:
            points = quantized(*steps.shape, span=2**self.bits - 1, seed=seed + 3)
            layer.zero_points = pack_fields(
                points if self.block_size else points[..., 0], self.bits
            )
        values = codes - points.astype(float).repeat(block, 2)[..., :k]
        if self.quant_type != "int":
            layer.global_scales = 50 * scales(count)
            values = codes.view(ml_dtypes.float4_e2m1fn).astype(float)
            values *= layer.global_scales[:, None, None]
        elif not self.block_size:
            layer.scales = steps[..., 0]
        layer.matrices = values * steps.astype(float).repeat(block, 2)[..., :k]
        return layer

    def feeds(self, *tokens):
        count = int(np.prod(tokens))
        feeds = {"x": floats(*tokens, self.hidden), "logits": floats(count, self.experts, seed=1)}
        if self.has_scores:
            feeds["scores"] = np.abs(floats(count, self.experts, seed=2))
        return {name: array.astype(self.dtype) for name, array in feeds.items()}

    def model(self, rank=2, **attributes):
        """The model, for any number of tokens. `attributes` are added to the node's."""
        net = Net(24)
        inputs = [net.input("x", [*["batch", "length"][3 - rank :], self.hidden], self.dtype)]
        inputs.append(net.input("logits", ["tokens", self.experts], self.dtype))
        scores = (
            net.input("scores", ["tokens", self.experts], self.dtype) if self.has_scores else None
        )
        layers = [*self.layers, Layer(None, None, None)][:3]
        for layer in layers:
            inputs += [layer.weights, *[layer.scales] * bool(self.bits), layer.bias]
        own = {
            "k": self.k,
            "activation_type": self.activation,
            "activation_alpha": 1.702,
            "activation_beta": 0.5,
            "swiglu_fusion": self.fusion,
            "swiglu_limit": self.limit,
            "swiglu_limit_after_activation": self.limits_afterward,
            "normalize_routing_weights": self.normalizes,
            "use_sparse_mixer": self.sparse_mixer,
        }
        if not self.bits:
            return net.model(net.ms_MoE(*inputs, **own | attributes))
        inputs += [*(layer.zero_points for layer in layers), scores]
        inputs += [layer.global_scales for layer in layers[:2]]
        own |= {
            "expert_weight_bits": self.bits,
            "block_size": _FP4_FORMATS.get(self.quant_type, [self.block_size or None])[0],
            "quant_type": self.quant_type,
            "weights_prepacked": int(self.quant_type != "int"),
        }
        return net.model(net.ms_QMoE(*inputs, **own | attributes))

    def expected(self, feeds):
        """The result, computed token by token in f64."""
        x = feeds["x"].reshape(-1, self.hidden).astype(float)
        result = np.zeros_like(x)
        for token, logits in enumerate(feeds["logits"].astype(float)):
            scores = (
                feeds["scores"][token] if self.has_scores else np.exp(logits) / np.exp(logits).sum()
            )
            for expert, weight in self._routes(logits, scores.astype(float)):
                result[token] += weight * self._expert(expert, x[token])
        return result.reshape(feeds["x"].shape).astype(self.dtype)

    def _routes(self, logits, scores):
        prefers_first = self.sparse_mixer or self.bits == 3 or self.quant_type != "int"
        order = np.arange(self.experts) * (1 if prefers_first else -1)
        chosen = np.lexsort([order, -logits])[: self.k]
        for rank, expert in enumerate(chosen):
            if self.sparse_mixer:
                rest, own = np.delete(logits, chosen[:rank]), logits[expert]
                near = rest[own - rest <= 0.02 * np.maximum(np.abs(rest), own)]
                yield expert, np.exp(own) / np.exp(near).sum()
            else:
                yield expert, scores[expert] / (scores[chosen].sum() if self.normalizes else 1)

    def _expert(self, expert, x):
        def apply(layer, x):
            return layer.matrices[expert] @ x + (layer.bias[expert] if self.has_bias else 0)

        gate = apply(self.layers[0], x)
        linear = apply(self.layers[2], x) if self.has_fc3 else 1
        if self.activation.endswith("glu") and self.fusion:
            gate, linear = gate.reshape(-1, 2).T if self.fusion == 1 else gate.reshape(2, -1)
        if self.activation == "swiglu":
            limit = self.limit or np.inf
            gate = gate if self.limits_afterward else np.minimum(gate, limit)
            gate = np.minimum(gate / (1 + np.exp(-1.702 * gate)), limit)
            linear = np.clip(linear, -limit, limit) + 0.5
        else:
            gate = _FUNCTIONS[self.activation.replace("geglu", "gelu")](gate)
        return apply(self.layers[1], gate * linear)
