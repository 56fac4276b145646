"""DequantizePacked: the block quantization formats of GGUF files.

Each decoder takes the fields of ggml's block struct, as arrays of [block][byte], and returns
[block][element]. As in ggml, `d` is a block's f16 scale and `dmin` the scale of its minimums.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F16, F32, FLOATS, I8, I16, U8, DtypeSet, dtype_named
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.base.types import TensorType
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops.checks import check_shape, common_dtype
from emery.ops.registry import operator

_IQ4_NL_VALUES = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], F32
)
# The FP4 (e2m1) values, doubled. The scales are halved to compensate.
_DOUBLED_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], F32)


class _BlockFormat(NamedTuple):
    """One block format: its elements per block, its fields, and its decoder."""

    block_size: int
    field_bytes: tuple[int, ...]  # The size in bytes of each field of a block.
    decode: Callable[..., ndarray]


def _read_f16(field: ndarray) -> ndarray:
    """Read a field as f16, and convert it to f32."""
    return field.copy().view(F16).astype(F32)


def _unpack(field: ndarray, bits: int, run: int) -> ndarray:
    """Unpack values of `bits` bits, in ggml's order.

    Each group of `run` bytes gives the lowest bits of all its bytes, then the next bits, and so on.
    """
    runs = field.reshape(len(field), field.shape[1] // run, 1, run)
    planes = runs >> np.arange(0, 8, bits, dtype=U8)[:, None] & (2**bits - 1)
    return planes.reshape(len(field), field.shape[1] * 8 // bits).astype(I16)


def _scale_sub_blocks(scales: ndarray, quants: ndarray) -> ndarray:
    """Multiply each equal-sized sub-block of `quants` by its scale."""
    return np.repeat(scales, quants.shape[1] // scales.shape[1], 1) * quants.astype(F32)


def _unpack_q5(high: ndarray, low: ndarray) -> ndarray:
    """Assemble 5-bit values from their high bits and their low nibbles."""
    return _unpack(low, 4, 16) + 16 * _unpack(high, 1, 1)


def _scale_with_mins(
    d: ndarray, dmin: ndarray, scales_and_mins: ndarray, quants: ndarray
) -> ndarray:
    """Dequantize a K-quant block whose sub-blocks each have a scale and a minimum.

    The first half of `scales_and_mins` is multiplied by `d`, and the second half by `dmin`.
    """
    scales, mins = np.split(scales_and_mins.astype(F32), 2, 1)
    offsets = np.repeat(_read_f16(dmin) * mins, quants.shape[1] // mins.shape[1], 1)
    return _scale_sub_blocks(_read_f16(d) * scales, quants) - offsets


def _unpack_k_scales(field: ndarray) -> ndarray:
    """Unpack the eight 6-bit scales and eight 6-bit minimums of Q4_K and Q5_K from 12 bytes."""
    scales, mins, rest = np.split(field, 3, 1)
    return np.hstack(
        [scales & 63, rest & 15 | scales >> 6 << 4, mins & 63, rest >> 4 | mins >> 6 << 4]
    )


def _q3_k(
    high: ndarray, low: ndarray, scales: ndarray, scales_high: ndarray, d: ndarray
) -> ndarray:
    scales = _unpack(scales, 4, 8) + 16 * _unpack(scales_high, 2, 4) - 32
    return _scale_sub_blocks(
        _read_f16(d) * scales, _unpack(low, 2, 32) + 4 * _unpack(high, 1, 32) - 4
    )


def _q5_k(d: ndarray, dmin: ndarray, scales: ndarray, high: ndarray, low: ndarray) -> ndarray:
    quants = _unpack(low, 4, 32) + 16 * _unpack(high, 1, 32)
    return _scale_with_mins(d, dmin, _unpack_k_scales(scales), quants)


def _q6_k(low: ndarray, high: ndarray, scales: ndarray, d: ndarray) -> ndarray:
    quants = _unpack(low, 4, 64) + 16 * _unpack(high, 2, 32) - 32
    return _scale_sub_blocks(_read_f16(d) * scales.view(I8), quants)


def _iq4_xs(d: ndarray, scales_high: ndarray, scales: ndarray, quants: ndarray) -> ndarray:
    scales = _unpack(scales, 4, 1) + 16 * _unpack(scales_high, 2, 1) - 32
    return _scale_sub_blocks(_read_f16(d) * scales, _IQ4_NL_VALUES[_unpack(quants, 4, 16)])


def _tq1_0(first: ndarray, second: ndarray, third: ndarray, d: ndarray) -> ndarray:
    """Decode ternary values. Each byte is a base-3 fraction; multiplying shifts its digits out."""
    fields = ((first, 5), (second, 5), (third, 4))
    shifted = np.hstack([field * 3**digit for field, digits in fields for digit in range(digits)])
    return _read_f16(d) * ((shifted.astype(I16) * 3 >> 8) - 1)


def _mxfp4(exponent: ndarray, quants: ndarray) -> ndarray:
    return np.ldexp(F32.type(1), exponent.astype(int) - 128) * _DOUBLED_FP4[_unpack(quants, 4, 16)]


def _nvfp4(scales: ndarray, quants: ndarray) -> ndarray:
    # The scales are unsigned: the bit pattern of a negative NaN is their maximum value.
    decoded = np.nan_to_num((scales & 127).view(dtype_named("f8e4m3fn")).astype(F32))
    return _scale_sub_blocks(
        np.where(scales == 255, 480, decoded) / 2, _DOUBLED_FP4[_unpack(quants, 4, 8)]
    )


_FORMATS: dict[str, _BlockFormat] = {
    "q4_0": _BlockFormat(32, (2, 16), lambda d, q: _read_f16(d) * (_unpack(q, 4, 16) - 8)),
    "q4_1": _BlockFormat(
        32, (2, 2, 16), lambda d, m, q: _read_f16(d) * _unpack(q, 4, 16) + _read_f16(m)
    ),
    "q5_0": _BlockFormat(32, (2, 4, 16), lambda d, *q: _read_f16(d) * (_unpack_q5(*q) - 16)),
    "q5_1": _BlockFormat(
        32, (2, 2, 4, 16), lambda d, m, *q: _read_f16(d) * _unpack_q5(*q) + _read_f16(m)
    ),
    "q8_0": _BlockFormat(32, (2, 32), lambda d, q: _read_f16(d) * q.view(I8)),
    "q8_1": _BlockFormat(32, (2, 2, 32), lambda d, _, q: _read_f16(d) * q.view(I8)),
    "q2_k": _BlockFormat(
        256,
        (16, 64, 2, 2),
        lambda scales, q, d, dmin: _scale_with_mins(
            d, dmin, _unpack(scales, 4, 16), _unpack(q, 2, 32)
        ),
    ),
    "q3_k": _BlockFormat(256, (32, 64, 8, 4, 2), _q3_k),
    "q4_k": _BlockFormat(
        256,
        (2, 2, 12, 128),
        lambda d, dmin, scales, q: _scale_with_mins(
            d, dmin, _unpack_k_scales(scales), _unpack(q, 4, 32)
        ),
    ),
    "q5_k": _BlockFormat(256, (2, 2, 12, 32, 128), _q5_k),
    "q6_k": _BlockFormat(256, (128, 64, 16, 2), _q6_k),
    "q8_k": _BlockFormat(256, (4, 256, 32), lambda d, q, _: d.copy().view(F32) * q.view(I8)),
    "iq4_nl": _BlockFormat(
        32, (2, 16), lambda d, q: _read_f16(d) * _IQ4_NL_VALUES[_unpack(q, 4, 16)]
    ),
    "iq4_xs": _BlockFormat(256, (2, 2, 4, 128), _iq4_xs),
    "tq1_0": _BlockFormat(256, (32, 16, 4, 2), _tq1_0),
    "tq2_0": _BlockFormat(256, (64, 2), lambda q, d: _read_f16(d) * (_unpack(q, 2, 32) - 1)),
    "mxfp4": _BlockFormat(32, (1, 16), _mxfp4),
    "nvfp4": _BlockFormat(64, (4, 32), _nvfp4),
    "q1_0": _BlockFormat(128, (2, 16), lambda d, q: _read_f16(d) * (2 * _unpack(q, 1, 1) - 1)),
    "q2_0": _BlockFormat(64, (2, 16), lambda d, q: _read_f16(d) * (_unpack(q, 2, 1) - 1)),
}
FORMATS = {f"gguf:{name}": layout for name, layout in _FORMATS.items()}
Q4_0_BLOCK_SIZE, Q4_0_BLOCK_BYTES = _FORMATS["q4_0"].block_size, sum(_FORMATS["q4_0"].field_bytes)


def _packed_type(
    context: InferenceContext,
    x: Value,
    *,
    format: str,
    shape: Sequence[int],
    output_dtype: np.dtype,
) -> TensorType:
    if format not in FORMATS:
        raise UnsupportedOperatorError(f"the format {format!r} is not one of {', '.join(FORMATS)}")
    layout = FORMATS[format]
    if not shape or shape[-1] % layout.block_size or output_dtype not in FLOATS:
        raise ModelError(f"it must give floats in rows of whole blocks of {layout.block_size}")
    common_dtype([x], DtypeSet("u8"))
    check_shape(context, x, math.prod(shape) // layout.block_size * sum(layout.field_bytes))
    return TensorType(output_dtype, tuple(shape))


@operator("DequantizePacked", _packed_type)
def dequantize_packed(
    x: ndarray, *, format: str, shape: Sequence[int], output_dtype: np.dtype = F32
) -> ndarray:
    layout = FORMATS[format]
    ends: Any = np.cumsum(layout.field_bytes)
    return layout.decode(*np.split(x.reshape(-1, ends[-1]), ends[:-1], 1)).reshape(shape)
