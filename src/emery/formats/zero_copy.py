"""Parse a protobuf message without copying its large tensors out of the file.

Protobuf would copy every weight twice. Its wire format lets a message be parsed in pieces, so this
scans only the paths to large tensors' bytes, and passes the rest to protobuf.
"""

from collections.abc import Mapping
from typing import Any

from emery.formats.protobuf_wire import iter_payloads

# By the name of a message's type, its fields that are a tensor's bytes or lead to them.
Paths = Mapping[str, tuple[str, ...]]

_MIN_ZERO_COPY_BYTES = 4096
_MAX_SCANNED_DEPTH = 16  # Enough for four levels of ONNX's subgraphs. Protobuf parses the rest.
# A message with one tensor has few fields. More are an unpacked list, which is slow to scan here.
_MAX_SCANNED_FIELDS = 100
_MAP_VALUE = 2  # The field's number in each entry of a map.


class Payloads:
    """The bytes that were left out of some tensors' messages."""

    def __init__(self) -> None:
        # Protobuf gives the same object for a message as long as that object lives.
        self._by_id: dict[int, tuple[Any, str, memoryview]] = {}

    def add(self, tensor: Any, field: str, contents: memoryview) -> None:
        tensor.ClearField(field)  # If a file repeats a field, the last one counts.
        self._by_id[id(tensor)] = tensor, field, contents

    def of(self, tensor: Any) -> memoryview | None:
        if id(tensor) not in self._by_id:
            return None
        _, field, contents = self._by_id[id(tensor)]
        return None if getattr(tensor, field) else contents


def parse_in_place(message: Any, contents: memoryview, paths: Paths) -> Payloads:
    """Parse `contents` into `message`, and return the large tensors' bytes that it leaves out."""
    payloads = Payloads()

    def merge(message: Any, contents: memoryview, depth: int) -> None:
        descriptor, merged = message.DESCRIPTOR, 0
        names = paths.get(descriptor.name, ()) if depth < _MAX_SCANNED_DEPTH else ()
        fields = {descriptor.fields_by_name[name].number: name for name in names}
        is_repeated = any(_is_repeated(getattr(message, name)) for name in names)
        limit = None if is_repeated else _MAX_SCANNED_FIELDS
        for number, start, payload, end in iter_payloads(contents, _MIN_ZERO_COPY_BYTES, limit):
            if number not in fields:
                continue
            message.MergeFromString(bytes(contents[merged:start]))
            field, inner, merged = getattr(message, fields[number]), contents[payload:end], end
            if isinstance(field, bytes):
                payloads.add(message, fields[number], inner)
            elif not hasattr(field, "GetEntryClass"):
                merge(field.add() if hasattr(field, "add") else field, inner, depth + 1)
            elif entry := _split_entry(field, inner):
                merge(*entry, depth + 1)
            else:
                merged = start
        message.MergeFromString(bytes(contents[merged:]))

    merge(message, contents, 0)
    return payloads


def _is_repeated(field: Any) -> bool:
    return hasattr(field, "add") or hasattr(field, "GetEntryClass")


def _split_entry(field: Any, entry: memoryview) -> tuple[Any, memoryview] | None:
    """Add an entry's key to a map, and return its empty value with that value's large contents."""
    for number, start, payload, end in iter_payloads(entry, _MIN_ZERO_COPY_BYTES):
        if number == _MAP_VALUE and end == len(entry):
            value = field[field.GetEntryClass().FromString(bytes(entry[:start])).key]
            value.Clear()
            return value, entry[payload:end]
    return None
