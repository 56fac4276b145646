"""Parse a model while leaving its large weights where they lie.

Protobuf would copy every weight twice. Its encoding lets a message be parsed in pieces, so this
walks just the path to each initializer's bytes and hands protobuf the rest.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from emery.formats.onnx.schema import onnx

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_SMALLEST_LEFT_IN_PLACE = 4096


def parse_model(contents: memoryview) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    """The model, and for each initializer the raw data that was left out of it, if any."""
    model = onnx.ModelProto()
    payloads: list[memoryview | None] = []
    rest, graphs = _split(contents, _MODEL_GRAPH)
    model.MergeFromString(rest)
    for graph in graphs:
        rest, tensors = _split(graph, _GRAPH_INITIALIZER)
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            is_large = len(tensor) >= _SMALLEST_LEFT_IN_PLACE
            rest, raw_data = _split(tensor, _TENSOR_RAW_DATA) if is_large else (bytes(tensor), [])
            model.graph.initializer.add().MergeFromString(rest)
            payloads.append(raw_data[-1] if raw_data else None)
    return model, payloads


def _split(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without its field `number`, and the contents of that field."""
    others, found, kept_from = [], [], 0
    for key, start, contents, end in _fields(message):
        if key == number << 3 | _LENGTH_DELIMITED:
            others.append(message[kept_from:start])
            found.append(message[contents:end])
            kept_from = end
    return b"".join([*others, message[kept_from:]]), found


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's key, and the offsets of its start, its contents and its end."""
    start = 0
    while start < len(message):
        key, contents = _varint(message, start)
        wire_type = key & 7
        if wire_type == _VARINT:
            _, end = _varint(message, contents)
        elif wire_type == _LENGTH_DELIMITED:
            length, contents = _varint(message, contents)
            end = contents + length
        else:
            end = contents + _FIXED_WIDTHS.get(wire_type, len(message))
        if key < 8 or end > len(message):
            raise DecodeError("a field is malformed or runs past the end")
        yield key, start, contents, end
        start = end


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("an integer is unfinished")
