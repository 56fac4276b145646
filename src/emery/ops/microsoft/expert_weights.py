"""The weights of one layer of a mixture of experts, in each form that MoE and QMoE store them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.dim import Size
from emery.base.dtypes import F32, DtypeSet
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops.checks import check_rank, check_shape, common_dtype, require_static
from emery.ops.microsoft.block_quantized import ACTIVATION_DTYPES, BYTES, unpack
from emery.ops.terms import Term

_SCALE_DTYPES = ACTIVATION_DTYPES | DtypeSet("f8e8m0", "f8e4m3fn")
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1 = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
# Kernels take blocks, so a row with one scale is cut into blocks of the largest size that fits.
_MAX_ROW_BLOCK, _MIN_ROW_BLOCK = 256, 32
_CUTLASS_TILE = 64  # The weights along K that stay together in that layout.


class Quantization(NamedTuple):
    """How a layer is quantized. Without a `block_size`, each row has one scale."""

    bits: int
    scales: Value
    zero_points: Value | None
    global_scales: Value | None
    block_size: int
    is_fp4: bool
    is_prepacked: bool
    may_quantize: bool


@dataclass(frozen=True)
class ExpertLayer:
    """A matrix for each expert, as [expert][N][K], and perhaps a bias."""

    weights: Value
    bias: Value | None
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        check_rank(self.weights, 3, 3)

    def length(self, stored: Size) -> Size:
        """The number of weights that `stored` elements hold."""
        return stored * 8 // self.quantization.bits if self.quantization else stored

    def apply(
        self, context: InferenceContext, x: Term, experts: Term, count: Size, n: Size
    ) -> Term:
        """Multiply each row of `x` by its `experts`, out of `count`, and add their biases."""
        build, k = x.build, x.shape[1]
        weights = Term(build, self.weights)
        # Older models declare [expert][K][N], but have the same order in memory.
        _, rows, stored = weights.shape
        if rows != n and (rows, self.length(stored)) == (k, n):
            if self.quantization:  # Then they were packed for CUDA, in a way that varied.
                raise UnsupportedOperatorError(
                    f"{self.weights.name!r} has the legacy shape [experts, K, N], "
                    "which is not supported for quantized weights"
                )
            weights = weights.reshape(weights.shape[0], n, k)
        check_shape(context, self.bias, count, n)
        bias = self.bias and build.cast(self.bias, F32)
        if not (quantization := self.quantization):
            check_shape(context, weights.value, count, n, k)
            return x.op("GroupedMatMul", weights.cast(F32), experts, bias, transB=1)
        k = require_static(k, "the length of a quantized row")
        common_dtype([self.weights, quantization.zero_points], BYTES)
        check_shape(context, weights.value, count, n, dim.ceil_divide(k * quantization.bits, 8))
        quantized, scales, *zero_points = _in_blocks(context, weights, k, quantization)
        return x.op(
            "BlockQuantizedGroupedMatMul",
            *(quantized, experts, scales, zero_points[0] if zero_points else None, bias),
            bits=quantization.bits,
            k=k,
            codebook=_E2M1 if quantization.is_fp4 else (),
            may_quantize=quantization.may_quantize,
        )


def _in_blocks(
    context: InferenceContext, weights: Term, k: int, quantization: Quantization
) -> list[Term]:
    """The weights, scales and any zero points, as BlockQuantizedGroupedMatMul takes them."""
    build, (count, n, row_bytes), bits = weights.build, weights.shape, quantization.bits
    block_size = quantization.block_size or max(math.gcd(k, _MAX_ROW_BLOCK), _MIN_ROW_BLOCK)
    blocks, block_bytes = dim.ceil_divide(k, block_size), block_size * bits // 8
    shape = (count, n, blocks) if quantization.block_size else (count, n)

    common_dtype([quantization.scales], _SCALE_DTYPES)
    check_shape(context, quantization.scales, *shape)
    parameters = [Term(build, quantization.scales).cast(F32)]
    if zero_points := quantization.zero_points:
        check_shape(context, zero_points, *shape[:-1], dim.ceil_divide(shape[-1] * bits, 8))
        parameters.append(unpack(Term(build, zero_points), bits, shape[-1]))
    if not quantization.block_size:
        parameters = [p.reshape(count, n, 1).op("Expand", [count, n, blocks]) for p in parameters]
    if global_scales := quantization.global_scales:
        check_shape(context, global_scales, count)
        parameters[0] *= Term(build, global_scales).reshape(count, 1, 1)

    if quantization.is_prepacked:
        weights = Term(build, build.constant(_undo_cutlass_layout(weights.value, bits, k)))
    if (missing := blocks * block_bytes - row_bytes) != 0:
        weights = weights.op("Pad", [0, 0, 0, 0, 0, missing])
    return [weights.reshape(count, n, blocks, block_bytes), *parameters]


def _undo_cutlass_layout(weights: Value, bits: int, k: int) -> np.ndarray:
    """Restore the order of weights that were prepacked for CUTLASS's kernels on SM80.

    That layout interleaves the tiles of several rows, and reorders the pairs within a tile.
    """
    if weights.array is None:
        raise UnsupportedOperatorError("weights_prepacked=1 needs weights that are constant")
    n, group = weights.array.shape[1], 16 // bits
    if n % group or k % _CUTLASS_TILE:
        raise ModelError(f"weights_prepacked=1 needs multiples of {group}×{_CUTLASS_TILE} weights")
    stored = (n // group, k // _CUTLASS_TILE, group, _CUTLASS_TILE // (8 * group), 4, 2, group)
    restored = np.empty_like(weights.array)
    for expert, packed in enumerate(weights.array):
        codes = unpack_fields(packed, bits, k).reshape(stored).transpose(0, 2, 1, 3, 6, 4, 5)
        restored[expert] = pack_fields(codes.reshape(n, k), bits)
    return restored
