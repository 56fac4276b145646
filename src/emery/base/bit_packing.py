"""Pack and unpack bit fields of any width, least significant bit first."""

import functools
import operator

import numpy as np

from emery.base.dtypes import U8, U64


def unpack_fields(packed: np.ndarray, width: int, count: int) -> np.ndarray:
    """Unpack the first `count` fields of `width` bits from the bytes along the last axis.

    The result is u8 if the fields fit in it, and otherwise u64.
    """
    outer_shape = packed.shape[:-1]
    if 8 % width == 0:
        fields = packed[..., None] >> np.arange(0, 8, width, dtype=U8) & (2**width - 1)
        return fields.reshape(*outer_shape, packed.shape[-1] * 8 // width)[..., :count]
    bits = np.unpackbits(packed, -1, count * width, "little").reshape(*outer_shape, count, width)
    return bits @ (2 ** np.arange(width)).astype(U8 if width < 8 else U64)


def pack_fields(fields: np.ndarray, width: int) -> np.ndarray:
    """Pack the low `width` bits of each element along the last axis into bytes."""
    if 8 % width == 0 and fields.shape[-1] * width % 8 == 0:  # Many times faster than bit by bit.
        low, step = fields.astype(U8) & (2**width - 1), 8 // width
        return functools.reduce(operator.or_, (low[..., i::step] << i * width for i in range(step)))
    bits = fields[..., None] >> np.arange(width, dtype=fields.dtype) & 1
    bit_stream = bits.reshape(*fields.shape[:-1], fields.shape[-1] * width)
    return np.packbits(bit_stream, -1, "little")
