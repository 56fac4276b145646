"""A small SavedModel and its checkpoint, written without TensorFlow."""

import struct

import google_crc32c
import numpy as np

from emery.formats.tensorflow.schema import BundleEntry, BundleHeader, DataType
from tests.formats.test_tensorflow_files import node, placeholder, shape

VARIABLES = {"größe": np.float32([1, 2, 3])}
INDEX = "variables/variables.index"

_KEYS = f'tensor {{ dtype: DT_STRING tensor_shape {{ {shape(1)} }} string_val: "größe" }}'
_GRAPH = (
    placeholder("x", 3)
    + node("w", "VarHandleOp", dtype="type: DT_FLOAT", shared_name='s: "w"')
    + node("read", "ReadVariableOp", "w")
    + node("y", "Mul", "x", "read")
    + node("keys", "Const", value=_KEYS)
    + node("restored", "RestoreV2", "keys", "keys", "keys")
    + node("restore", "AssignVariableOp", "w", "restored")
)
_TYPE = f"dtype: DT_FLOAT tensor_shape {{ {shape(3)} }}"
TEXT = f"""# Höhe mal Größe
saved_model_schema_version: 1
meta_graphs {{
  meta_info_def {{ tags: "serve" }}
  graph_def {{ {_GRAPH} }}
  saver_def {{ restore_op_name: "restore" }}
  signature_def {{ key: "serving_default" value {{
    inputs {{ key: "höhe" value {{ name: "x:0" {_TYPE} }} }}
    outputs {{ key: "y" value {{ name: "y:0" {_TYPE} }} }}
  }} }}
}}
"""


class MemoryFolder:
    def __init__(self, files):
        self.files = files

    def read(self, name):
        return memoryview(self.files.get(name, b""))


def varints(*numbers):
    encoded = bytearray()
    for number in numbers:
        while number > 127:
            encoded.append(number & 127 | 128)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def _checksum(contents):
    crc = google_crc32c.value(contents)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def records(pairs):
    return b"".join(varints(0, len(key), len(value)) + key + value for key, value in pairs)


def table(entries, damage=bytes, repeats=1):
    """Return a LevelDB table with one block of `entries`, which its index lists `repeats` times.

    `damage` is applied to each block before its checksum is computed.
    """

    def with_trailer(contents):
        block = damage(contents + struct.pack("<II", 0, 1)) + b"\0"
        return block + struct.pack("<I", _checksum(block))

    first = with_trailer(entries)
    index = with_trailer(records([(b"~", varints(0, max(len(first) - 5, 0)))] * repeats))
    footer = varints(0, 0, len(first), len(index) - 5).ljust(40, b"\0")
    return first + index + footer + bytes.fromhex("57fb808b247547db")


def checkpoint_files(variables, damage=bytes):
    pairs, data = [(b"", BundleHeader(num_shards=1).SerializeToString())], b""
    for name, array in variables.items():
        contents, dtype = array.tobytes(), "DT_FLOAT" if array.dtype.kind == "f" else "DT_INT64"
        entry = BundleEntry(dtype=DataType.Value(dtype), offset=len(data), size=len(contents))
        entry.crc32c, data = _checksum(contents), data + contents
        for size in array.shape:
            entry.shape.dim.add(size=size)
        pairs.append((name.encode(), entry.SerializeToString()))
    return {INDEX: table(records(pairs), damage), "variables/variables.data-00000-of-00001": data}
