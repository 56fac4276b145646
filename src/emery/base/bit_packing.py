"""Fields narrower than a byte, or not aligned to one, packed from the lowest bit up."""

import numpy as np


def unpack_fields(packed: np.ndarray, width: int, count: int) -> np.ndarray:
    """The first `count` fields along the last axis of bytes. They are bytes too, if they fit."""
    rows = packed.shape[:-1]
    if 8 % width == 0:
        fields = packed[..., None] >> np.arange(0, 8, width, dtype=np.uint8) & (2**width - 1)
        return fields.reshape(*rows, packed.shape[-1] * 8 // width)[..., :count]
    bits = np.unpackbits(packed, -1, count * width, "little").reshape(*rows, count, width)
    return bits @ (2 ** np.arange(width)).astype(np.uint8 if width < 8 else np.uint64)


def pack_fields(fields: np.ndarray, width: int) -> np.ndarray:
    bits = fields[..., None] >> np.arange(width, dtype=fields.dtype) & 1
    in_line = bits.reshape(*fields.shape[:-1], fields.shape[-1] * width)
    return np.packbits(in_line, -1, "little")
