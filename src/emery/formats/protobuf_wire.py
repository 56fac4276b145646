"""Scan protobuf's wire format without copying it, and write the start of a field."""

from collections.abc import Iterator
from itertools import islice

from google.protobuf.message import DecodeError

MAX_MESSAGE_DEPTH = 100  # The protobuf library's own limit.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # In bytes, by wire type.
_MAX_VARINT_BYTES = 10


def is_too_deep(error: Exception) -> bool:
    """Whether protobuf hit its nesting limit. It has one exception class for all its errors."""
    return isinstance(error, DecodeError) and "MaxDepth" in str(error)


def iter_payloads(
    message: memoryview, min_bytes: int, max_fields: int | None = None
) -> Iterator[tuple[int, int, int, int]]:
    """Like `iter_fields`, with field numbers, for the length-delimited fields of some size."""
    for key, start, payload, end in islice(iter_fields(message), max_fields):
        if end - payload >= min_bytes and key & 7 == _LENGTH_DELIMITED:
            yield key >> 3, start, payload, end


def iter_fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's key and the offsets of its start, its payload and its end."""
    start = 0
    while start < len(message):
        key, payload = read_varint(message, start)
        number, wire_type = key >> 3, key & 7
        if wire_type == _VARINT:
            _, end = read_varint(message, payload)
        elif wire_type == _LENGTH_DELIMITED:
            length, payload = read_varint(message, payload)
            end = payload + length
        else:
            end = payload + _FIXED_WIDTHS.get(wire_type, len(message))
        if number == 0 or end > len(message):
            raise DecodeError("a field is malformed or runs past the end")
        yield key, start, payload, end
        start = end


def read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return the varint at `start`, and the offset after it."""
    if start < len(message) and message[start] < 0x80:
        return message[start], start + 1
    value = 0
    for count, byte in enumerate(message[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("a varint is unfinished")


def field_header(number: int, length: int) -> bytes:
    """Return the key and the length that start a length-delimited field."""
    header = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, length):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)
