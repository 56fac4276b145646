"""Equivalents of the functions in Dynamo's graphs that PyTorch cannot export, or not exactly."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # The type of a mask of [batch, keys]. The others broadcast to the scores.


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fused operator that `nn.MultiheadAttention` uses in inference."""
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for operands in zip(
            (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True
        )
    )
    scores = q @ k.transpose(2, 3) / math.sqrt(width // heads)
    if mask is not None:  # Even a mask of floats is not added.
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(mask != 0, -math.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ v).transpose(1, 2).flatten(2), output_weight, output_bias)
    return output, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    scale1: Tensor,
    shift1: Tensor,
    scale2: Tensor,
    shift2: Tensor,
    weight1: Tensor,
    bias1: Tensor,
    weight2: Tensor,
    bias2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fused operator that `nn.TransformerEncoderLayer` uses in inference."""

    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, output_weight, output_bias
        return _multi_head_attention(
            x, x, x, width, heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, weight1, bias1)), weight2, bias2)

    for block, scale, shift in (attend, scale1, shift1), (feed_forward, scale2, shift2):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


def _embedding(input: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """A negative index is an error, and must not count from the end as it does in ONNX."""
    indices = input.masked_fill(input < 0, weight.shape[0])
    return functional.embedding(indices, weight, *arguments, **keywords)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """A query whose keys are all masked gives zeros. The exporter's gives NaN, or their mean."""
    operands = query, key, value, attn_mask
    output = functional.scaled_dot_product_attention(*operands, *arguments, **keywords)
    if attn_mask is None:
        return output
    is_visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    return torch.where(is_visible.any(-1, keepdim=True), output, 0)


def _log_sigmoid(input: Tensor) -> Tensor:
    """The exporter's takes the logarithm of a sigmoid, which underflows."""
    return -functional.softplus(-input)


def _ignore(*_: Any) -> None:
    """No result needs gradients, so turning them on or off makes no difference."""


SUBSTITUTES: dict[Callable, Callable] = {
    torch._native_multi_head_attention: _multi_head_attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
    functional.embedding: _embedding,
    functional.logsigmoid: _log_sigmoid,
    functional.scaled_dot_product_attention: _attention,
    torch._C._autograd._get_data_attr: Tensor.detach,
    torch._C._set_grad_enabled: _ignore,
    torch.autograd.grad_mode._enter_inference_mode: _ignore,
    torch.autograd.grad_mode._exit_inference_mode: _ignore,
}
