"""Read and write NNEF's tensor files (`.dat`)."""

import struct
from collections.abc import Mapping
from typing import Any

import nnef
import numpy as np

from emery.base.dtypes import F32, F64
from emery.base.errors import ModelError, UnsupportedOperatorError

_TYPE_FIELDS = slice(44, 52)  # The header's fields for bits per item and item type.
_BOOLEAN_BYTES, _UNSIGNED_BYTES = struct.pack("<II", 8, 5), struct.pack("<II", 8, 1)


class _Stream:
    """An unseekable in-memory stream, for which Khronos's functions do not copy the data."""

    def __init__(self, contents: memoryview) -> None:
        self.unread, self.written = contents, list[bytes]()
        self.write = self.written.append

    def seekable(self) -> bool:
        return False

    def read(self, count: int) -> memoryview:
        chunk, self.unread = self.unread[:count], self.unread[count:]
        return chunk


def read_tensor(contents: memoryview, name: str) -> np.ndarray:
    if contents[_TYPE_FIELDS] == _BOOLEAN_BYTES:  # tract's 8-bit booleans, unknown to Khronos.
        as_numbers = bytearray(contents)
        as_numbers[_TYPE_FIELDS] = _UNSIGNED_BYTES
        return read_tensor(memoryview(as_numbers), name) != 0
    stream = _Stream(contents)
    try:
        array = nnef.read_tensor(stream)
    except (ValueError, OverflowError) as error:
        raise ModelError(f"{name!r} is cut short, damaged or of an unknown type: {error}") from None
    if stream.unread:
        raise ModelError(f"{name!r} is longer than its header says")
    return np.require(array, requirements="A")


def serialize_tensor(array: np.ndarray) -> bytes:
    stream = _Stream(memoryview(b""))
    nnef.write_tensor(stream, array)
    return b"".join(stream.written)


def dequantize(quantized: np.ndarray, qparams: Mapping[str, Any]) -> np.ndarray:
    """Dequantize a variable according to its entry in graph.quant.

    A parameter may be per channel. It broadcasts from the first axis.
    """

    def parameter(name: str) -> np.ndarray:
        values = np.array(qparams[name], F64)
        return values.reshape(values.shape + (1,) * (quantized.ndim - values.ndim))

    if not qparams:
        raise ModelError(
            "its file holds integers, but graph.quant does not say how they are quantized"
        )
    if qparams["op-name"] == "zero_point_linear_quantize":
        return ((quantized - parameter("zero_point")) * parameter("scale")).astype(F32)
    if qparams["op-name"] not in ("linear_quantize", "min_max_linear_quantize"):
        raise UnsupportedOperatorError(f"it is quantized by {qparams['op-name']!r}")
    is_signed, bits = qparams.get("signed", False), min(qparams["bits"], 64)
    # A symmetric signed range leaves its most negative value unused.
    unused = int(is_signed and qparams.get("symmetric", False))
    fractions = (quantized + (2.0 ** (bits - 1) - unused) * is_signed) / (2.0**bits - 1 - unused)
    return (fractions * (parameter("max") - parameter("min")) + parameter("min")).astype(F32)
