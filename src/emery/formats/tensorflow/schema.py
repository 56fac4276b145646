"""TensorFlow's protobuf messages. TensorBoard provides all but the few that are declared here."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import graph_pb2, meta_graph_pb2, types_pb2

from emery.base.errors import LimitError, ModelError
from emery.formats.files import decode_text
from emery.formats.protobuf_wire import MAX_MESSAGE_DEPTH, is_too_deep
from emery.formats.zero_copy import Payloads, parse_in_place

_DECLARATIONS = """
name: "emery/tensorflow.proto" package: "emery" syntax: "proto3"
dependency: "tensorboard/compat/proto/meta_graph.proto"
dependency: "tensorboard/compat/proto/tensor_shape.proto"
message_type {
  name: "SavedModel"
  field { number: 1 name: "saved_model_schema_version" type: TYPE_INT64 }
  field {
    number: 2 name: "meta_graphs" label: LABEL_REPEATED type_name: "tensorboard.MetaGraphDef"
  }
}
message_type {
  name: "BundleHeader"
  field { number: 1 name: "num_shards" type: TYPE_INT32 }
  field { number: 2 name: "is_big_endian" type: TYPE_BOOL }
}
message_type {
  name: "BundleEntry"
  field { number: 1 name: "dtype" type: TYPE_INT32 }
  field { number: 2 name: "shape" type_name: "tensorboard.TensorShapeProto" }
  field { number: 3 name: "shard_id" type: TYPE_INT32 }
  field { number: 4 name: "offset" type: TYPE_UINT64 }
  field { number: 5 name: "size" type: TYPE_UINT64 }
  field { number: 6 name: "crc32c" type: TYPE_FIXED32 }
  field { number: 7 name: "slices" label: LABEL_REPEATED type: TYPE_BYTES }
}
"""
_PATHS_TO_CONSTANTS = {
    "SavedModel": ("meta_graphs",),
    "MetaGraphDef": ("graph_def",),
    "GraphDef": ("node",),
    "NodeDef": ("attr",),
    "AttrValue": ("tensor",),
    "TensorProto": ("tensor_content",),
}
_BINARY_MARKS = (b"\0", b"\x08", b"\x12")  # These occur in every binary model, and in no text.

_file = descriptor_pool.Default().AddSerializedFile(
    text_format.Parse(_DECLARATIONS, descriptor_pb2.FileDescriptorProto()).SerializeToString()
)
SavedModel, BundleHeader, BundleEntry = (
    message_factory.GetMessageClass(_file.message_types_by_name[name])
    for name in ("SavedModel", "BundleHeader", "BundleEntry")
)
GraphDef = graph_pb2.GraphDef
MetaGraphDef = meta_graph_pb2.MetaGraphDef
DataType = types_pb2.DataType


def parse(message_class: Any, contents: memoryview, what: str) -> tuple[Any, Payloads]:
    """Parse a message in protobuf's binary or text format. `what` names it in errors.

    Large constants stay in a binary file, and are returned apart.
    """
    message, head = message_class(), bytes(contents[:4096])
    try:
        if any(mark in head for mark in _BINARY_MARKS):
            return message, parse_in_place(message, contents, _PATHS_TO_CONSTANTS)
        return text_format.Parse(
            decode_text(contents), message, allow_unknown_field=True
        ), Payloads()
    except (DecodeError, text_format.ParseError, UnicodeError, RecursionError) as error:
        if is_too_deep(error) or isinstance(error, RecursionError):
            raise LimitError(f"the {what} is nested over {MAX_MESSAGE_DEPTH} deep") from None
        raise ModelError(f"the {what} is cut short or damaged: {str(error)!r:.200}") from None
