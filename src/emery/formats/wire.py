"""Walk protobuf's encoding without copying it."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

MAX_MESSAGE_DEPTH = 100  # The library's own limit.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def is_too_deep(error: Exception) -> bool:
    """The library has one class for all its errors."""
    return isinstance(error, DecodeError) and "MaxDepth" in str(error)


def split_off(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without its field `number`, and the contents of that field."""
    others, found, kept_from = [], [], 0
    for key, start, contents, end in fields(message):
        if key == number << 3 | _LENGTH_DELIMITED:
            others.append(message[kept_from:start])
            found.append(message[contents:end])
            kept_from = end
    return b"".join([*others, message[kept_from:]]), found


def fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's key, and the offsets of its start, its contents and its end."""
    start = 0
    while start < len(message):
        key, contents = varint(message, start)
        wire_type = key & 7
        if wire_type == _VARINT:
            _, end = varint(message, contents)
        elif wire_type == _LENGTH_DELIMITED:
            length, contents = varint(message, contents)
            end = contents + length
        else:
            end = contents + _FIXED_WIDTHS.get(wire_type, len(message))
        if key < 8 or end > len(message):
            raise DecodeError("a field is malformed or runs past the end")
        yield key, start, contents, end
        start = end


def varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("an integer is unfinished")
