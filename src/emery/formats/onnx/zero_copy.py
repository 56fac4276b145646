"""Parse a model without copying its large initializers and Constants out of the file."""

from emery.formats.onnx.schema import onnx
from emery.formats.zero_copy import Payloads, parse_in_place

_PATHS = {
    "ModelProto": ("graph",),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g"),
    "TensorProto": ("raw_data",),
}


def parse_model(contents: memoryview) -> tuple[onnx.ModelProto, Payloads]:
    """Return the model, and the `raw_data` that was left out of it."""
    model = onnx.ModelProto()
    return model, parse_in_place(model, contents, _PATHS)
