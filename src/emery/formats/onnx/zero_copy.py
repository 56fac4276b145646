"""Parse a model without copying its large initializers out of the file.

Protobuf would copy every weight twice. Its wire format lets a message be parsed in pieces, so this
scans only the path to each initializer's `raw_data`, and passes the rest to protobuf.
"""

from emery.formats.onnx.schema import onnx
from emery.formats.protobuf_wire import split_field

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9  # Field numbers in onnx.proto.
_MIN_ZERO_COPY_BYTES = 4096


def parse_model(contents: memoryview) -> tuple[onnx.ModelProto, list[memoryview | None]]:
    """Return the model, and for each initializer the `raw_data` that was left out of it, if any."""
    model = onnx.ModelProto()
    payloads: list[memoryview | None] = []
    rest, graphs = split_field(contents, _MODEL_GRAPH)
    model.MergeFromString(rest)
    for graph in graphs:
        rest, tensors = split_field(graph, _GRAPH_INITIALIZER)
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            is_large = len(tensor) >= _MIN_ZERO_COPY_BYTES
            rest, raw_data = (
                split_field(tensor, _TENSOR_RAW_DATA) if is_large else (bytes(tensor), [])
            )
            model.graph.initializer.add().MergeFromString(rest)
            payloads.append(raw_data[-1] if raw_data else None)
    return model, payloads
