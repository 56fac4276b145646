"""Load a self-contained `ModelProto`, for the tools that edit one or pass it to other engines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emery.base.errors import LimitError
from emery.formats.locating import ModelSource, check_unedited, locate_model
from emery.formats.model_files import ModelFiles
from emery.formats.onnx import read_onnx
from emery.formats.onnx.schema import onnx

MAX_MESSAGE_BYTES = 2**31 - 2**24  # Protobuf's limit of 2 GB, less a margin.


def load_onnx_with_weights(source: ModelSource, purpose: str) -> Any:
    """Return a copy of the model's `ModelProto`, with its external initializers embedded.

    `purpose` names the caller's task in the error for a model of over 2 GB.
    """
    return embed_weights(check_unedited(locate_model(source)), purpose, {})


def embed_weights(files: ModelFiles, purpose: str, overrides: Mapping[str, np.ndarray]) -> Any:
    """As `load_onnx_with_weights`, but the arrays in `overrides` replace those initializers."""
    from onnx import numpy_helper

    readers = read_onnx(files).initializers
    message = onnx.ModelProto()
    if files.contents is None:
        message.CopyFrom(files.message)
    else:
        message.ParseFromString(files.contents)
    tensors = message.graph.initializer
    replaced = [t for t in tensors if t.data_location == t.EXTERNAL or t.name in overrides]
    arrays = [overrides[t.name] if t.name in overrides else readers[t.name]() for t in replaced]
    if sum(array.nbytes for array in arrays) + message.ByteSize() > MAX_MESSAGE_BYTES:
        raise LimitError(f"the model's weights take over 2 GB, which is the limit for {purpose}")
    for tensor, array in zip(replaced, arrays, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return message
