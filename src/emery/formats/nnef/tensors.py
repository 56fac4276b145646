"""NNEF's tensor files."""

import struct
from collections.abc import Mapping
from typing import Any

import nnef
import numpy as np

from emery.base.dtypes import F32
from emery.base.errors import ModelError, UnsupportedOperatorError

_TYPE_FIELDS = slice(44, 52)  # Of the header: the bits of an item, and its type.
_BOOLEAN_BYTES, _UNSIGNED_BYTES = struct.pack("<II", 8, 5), struct.pack("<II", 8, 1)


class _Stream:
    """Khronos's functions copy nothing from, or to, a stream that cannot seek."""

    def __init__(self, contents: memoryview) -> None:
        self.unread, self.written = contents, list[bytes]()
        self.write = self.written.append

    def seekable(self) -> bool:
        return False

    def read(self, count: int) -> memoryview:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken


def read_tensor(contents: memoryview, name: str) -> np.ndarray:
    if contents[_TYPE_FIELDS] == _BOOLEAN_BYTES:  # tract's way, which Khronos's reader lacks.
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


def tensor_bytes(array: np.ndarray) -> bytes:
    stream = _Stream(memoryview(b""))
    nnef.write_tensor(stream, array)
    return b"".join(stream.written)


def dequantized(levels: np.ndarray, how: Mapping[str, Any]) -> np.ndarray:
    """A parameter may be per channel, and broadcasts from the first axis."""

    def parameter(name: str) -> np.ndarray:
        given = np.array(how[name], np.float64)
        return given.reshape(given.shape + (1,) * (levels.ndim - given.ndim))

    if not how:
        raise ModelError("its file holds integers, but graph.quant does not say what they mean")
    if how["op-name"] == "zero_point_linear_quantize":
        return ((levels - parameter("zero_point")) * parameter("scale")).astype(F32)
    if how["op-name"] not in ("linear_quantize", "min_max_linear_quantize"):
        raise UnsupportedOperatorError(f"it is quantized by {how['op-name']!r}")
    is_signed, bits = how.get("signed", False), min(how["bits"], 64)
    unused = int(is_signed and how.get("symmetric", False))
    shares = (levels + (2.0 ** (bits - 1) - unused) * is_signed) / (2.0**bits - 1 - unused)
    return (shares * (parameter("max") - parameter("min")) + parameter("min")).astype(F32)
