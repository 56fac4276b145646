"""Read and write NNEF's tensor files (`.dat`)."""

import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import nnef
import numpy as np

from emery.base.bit_packing import unpack_fields
from emery.base.dtypes import F32, F64, U8
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ops.gguf import Q4_0_BLOCK_BYTES, Q4_0_BLOCK_SIZE

_TYPE_FIELDS = slice(44, 52)  # The header's fields for bits per item and item type.
_BOOLEAN_BYTES, _UNSIGNED_BYTES = struct.pack("<II", 8, 5), struct.pack("<II", 8, 1)

# The magic number, the bytes of data, the rank, eight sizes, the item type and its vendor.
_HEADER = struct.Struct("<2s2xII8I4xH2s76x")
_MAGIC, _TRACT_VENDOR = b"\x4e\xef", b"RT"
_Q4_0, _OLD_Q4_0 = 0x3040, 0x2040  # The second has each block's weights in their natural order.


class PackedTensor(NamedTuple):
    """A tensor in GGUF's format Q4_0: blocks of an f16 scale and 32 weights of four bits."""

    blocks: np.ndarray
    shape: tuple[int, ...]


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


def _read_packed(contents: memoryview, name: str) -> PackedTensor:
    """Read a tensor whose item type is one of tract's own."""
    magic, byte_count, rank, *sizes, item_type, _ = _HEADER.unpack_from(contents)
    if item_type not in (_Q4_0, _OLD_Q4_0):
        raise UnsupportedOperatorError(f"{name!r} has tract's item type {item_type:#x}, not Q4_0")
    shape, data = tuple(sizes[:rank]), np.frombuffer(contents, U8, offset=_HEADER.size)
    if (
        magic != _MAGIC
        or not 2 <= rank <= len(sizes)
        or math.prod(shape[1:]) % Q4_0_BLOCK_SIZE
        or not 0 < byte_count == data.size == math.prod(shape) // Q4_0_BLOCK_SIZE * Q4_0_BLOCK_BYTES
    ):
        raise ModelError(f"{name!r} is cut short, or its size does not fit its blocks of Q4_0")
    blocks = data.reshape(-1, Q4_0_BLOCK_BYTES)
    if item_type == _OLD_Q4_0:
        first, second = np.split(unpack_fields(blocks[:, 2:], 4, Q4_0_BLOCK_SIZE), 2, 1)
        blocks = np.hstack([blocks[:, :2], first | second << 4])
    return PackedTensor(blocks.ravel(), shape)


def read_tensor(contents: memoryview, name: str) -> np.ndarray | PackedTensor:
    if len(contents) >= _HEADER.size and _HEADER.unpack_from(contents)[-1] == _TRACT_VENDOR:
        return _read_packed(contents, name)
    return _read_array(contents, name)


def _read_array(contents: memoryview, name: str) -> np.ndarray:
    if contents[_TYPE_FIELDS] == _BOOLEAN_BYTES:  # tract's 8-bit booleans, unknown to Khronos.
        as_numbers = bytearray(contents)
        as_numbers[_TYPE_FIELDS] = _UNSIGNED_BYTES
        return _read_array(memoryview(as_numbers), name) != 0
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
