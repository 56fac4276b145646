"""Write an edited model one tensor at a time, so that it is never in memory whole."""

from pathlib import Path
from typing import BinaryIO

import onnx

from emery.base.atomic_files import replace_atomically
from emery.base.large_arrays import chunks
from emery.formats.onnx_weights import MAX_MESSAGE_BYTES
from emery.formats.protobuf_wire import field_header
from emery.tools.quantization.editing import EditableModel, byte_count, is_detached

# Engines map external data, which must then start on a page on any system.
_ALIGNMENT, _MIN_ALIGNED_BYTES = 2**16, 2**20
_SMALL_ALIGNMENT = 64


def write_model(model: EditableModel, path: Path, final_path: Path) -> None:
    """Write to `path` a model that will be moved to `final_path`.

    If it is too large for protobuf, its weights go in a file beside that one.
    """
    size = model.proto.ByteSize() + sum(map(byte_count, model.detached_tensors()))
    if size <= MAX_MESSAGE_BYTES:
        with path.open("wb") as file:
            _write_embedded(model, file)
        return
    data_path = final_path.with_name(f"{final_path.name}.data")
    with replace_atomically(data_path) as partial, partial.open("wb") as file:
        path.write_bytes(_write_external_data(model, file, data_path.name).SerializeToString())


def _write_embedded(model: EditableModel, file: BinaryIO) -> None:
    """Protobuf's fields may come in any order, so the large initializers are appended last."""
    rest = model.copy()
    initializers = rest.proto.graph.initializer
    streamed = [tensor for tensor in model.proto.graph.initializer if is_detached(tensor)]
    for position, tensor in reversed([*enumerate(initializers)]):
        if is_detached(tensor):
            del initializers[position]
    for tensor in rest.detached_tensors():  # Those of subgraphs and attributes.
        tensor.raw_data = model.raw_data(tensor).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    graph, headers = rest.proto.graph.SerializeToString(), list(map(_initializer_header, streamed))
    length = len(graph) + sum(map(len, headers)) + sum(map(byte_count, streamed))
    rest.proto.ClearField("graph")
    file.write(rest.proto.SerializeToString())
    file.write(field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, length))
    file.write(graph)
    for header, tensor in zip(headers, streamed, strict=True):
        file.write(header)
        _write_tensor(model, tensor, file)


def _initializer_header(tensor: onnx.TensorProto) -> bytes:
    """Return all of an initializer's field that comes before its elements."""
    described = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    size = byte_count(tensor)
    start = described.SerializeToString() + field_header(tensor.RAW_DATA_FIELD_NUMBER, size)
    return field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + size) + start


def _write_external_data(model: EditableModel, file: BinaryIO, location: str) -> onnx.ModelProto:
    """Write the detached tensors, and return a message that refers to them."""
    result = model.copy()
    for tensor in result.detached_tensors():
        size = byte_count(tensor)
        alignment = _ALIGNMENT if size >= _MIN_ALIGNED_BYTES else _SMALL_ALIGNMENT
        file.write(bytes(-file.tell() % alignment))
        entries = {"location": location, "offset": file.tell(), "length": size}
        _write_tensor(model, tensor, file)
        tensor.ClearField("external_data")
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
    return result.proto


def _write_tensor(model: EditableModel, tensor: onnx.TensorProto, file: BinaryIO) -> None:
    raw = model.raw_data(tensor)
    for index in chunks(raw):
        file.write(raw[index].data)
