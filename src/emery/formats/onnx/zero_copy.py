"""Parse a model without copying its large tensors out of the file.

Protobuf would copy every weight twice. Its wire format lets a message be parsed in pieces, so this
scans only the paths to large tensors' `raw_data`, and passes the rest to protobuf.
"""

from typing import Any

from emery.formats.onnx.schema import onnx
from emery.formats.protobuf_wire import iter_payloads

# The fields on the way to an initializer's or a Constant's data, by their numbers in onnx.proto.
_FIELDS = {
    "ModelProto": {7: "graph"},
    "GraphProto": {1: "node", 5: "initializer"},
    "NodeProto": {5: "attribute"},
    "AttributeProto": {5: "t", 6: "g"},
    "TensorProto": {9: "raw_data"},
}
_MIN_ZERO_COPY_BYTES = 4096
_MAX_SCANNED_DEPTH = 16  # Enough for four levels of subgraphs. Protobuf parses what is deeper.


class Payloads:
    """The `raw_data` that was left out of some tensors."""

    def __init__(self) -> None:
        # Protobuf gives the same object for a message as long as that object lives.
        self._by_id: dict[int, tuple[onnx.TensorProto, memoryview]] = {}

    def add(self, tensor: onnx.TensorProto, raw_data: memoryview) -> None:
        tensor.ClearField("raw_data")  # If a file repeats a field, the last one counts.
        self._by_id[id(tensor)] = tensor, raw_data

    def of(self, tensor: onnx.TensorProto) -> memoryview | None:
        entry = self._by_id.get(id(tensor))
        return entry[1] if entry and not tensor.HasField("raw_data") else None


def parse_model(contents: memoryview) -> tuple[onnx.ModelProto, Payloads]:
    """Return the model, and the `raw_data` that was left out of it."""
    model, payloads = onnx.ModelProto(), Payloads()
    _merge(model, contents, payloads, 0)
    return model, payloads


def _merge(message: Any, contents: memoryview, payloads: Payloads, depth: int) -> None:
    """Parse `contents` into `message`, but add any large `raw_data` to `payloads` instead."""
    merged = 0
    fields = _FIELDS[message.DESCRIPTOR.name] if depth < _MAX_SCANNED_DEPTH else {}
    for number, start, payload, end in iter_payloads(contents, _MIN_ZERO_COPY_BYTES):
        if number not in fields:
            continue
        message.MergeFromString(bytes(contents[merged:start]))
        merged = end
        if fields[number] == "raw_data":
            payloads.add(message, contents[payload:end])
        else:
            field = getattr(message, fields[number])
            inner = field.add() if hasattr(field, "add") else field
            _merge(inner, contents[payload:end], payloads, depth + 1)
    message.MergeFromString(bytes(contents[merged:]))
