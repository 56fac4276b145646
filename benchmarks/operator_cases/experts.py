"""One layer of a mixture of experts, for one token and for a prompt."""

from functools import partial

import numpy as np
import onnx

from benchmarks.cases import Feeds
from tests.support.net import Net, floats

_BLOCK_SIZE = 32


def mixture(
    experts: int, k: int, hidden: int, inner: int, tokens: int, bits: int | None
) -> tuple[onnx.ModelProto, Feeds]:
    """SwiGLU experts, of which some are far more popular than others, as in a trained model."""
    net, random = Net(), np.random.default_rng(0)
    inputs = [net.input("x", ["tokens", hidden]), net.input("logits", ["tokens", experts])]
    for n, length in (2 * inner, hidden), (hidden, inner):
        if bits:
            inputs.append(random.integers(0, 256, (experts, n, length * bits // 8), np.uint8))
            inputs.append(floats(experts, n, length // _BLOCK_SIZE) / (2**bits * length**0.5))
        else:
            inputs.append((random.random((experts, n, length), np.float32) - 0.5) / length**0.5)
        inputs.append(floats(experts, n))
    add = (
        partial(net.ms_QMoE, expert_weight_bits=bits, block_size=_BLOCK_SIZE)
        if bits
        else net.ms_MoE
    )
    y = add(*inputs, k=k, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1)
    logits = floats(tokens, experts) + floats(experts) / 2
    return net.model(y), {"x": floats(tokens, hidden), "logits": logits}


# Experts of the sizes of Granite 3, Qwen3-30B and gpt-oss-20b. The last two have more of them.
_LAYERS = [(32, 8, 1024, 512, None), (32, 8, 2048, 768, 4), (8, 4, 2880, 2880, 4)]

CASES = {
    f"{f'QMoE, {bits} bits' if bits else 'MoE'}, {k} of {experts} experts of {hidden}×{inner}, "
    f"{phase}": partial(mixture, experts, k, hidden, inner, tokens, bits)
    for experts, k, hidden, inner, bits in _LAYERS
    for phase, tokens in [("decode", 1), ("prefill of 32", 32), ("prefill of 256", 256)]
}
