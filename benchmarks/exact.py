"""Reference outputs in f64, for models whose rounding errors make onnxruntime a poor reference."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from benchmarks.cases import Feeds


def _to_f64(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def outputs_in_f64(source: Path | bytes, feeds: Feeds) -> list[np.ndarray]:
    """Run the model in f64 on ONNX's reference implementation. Subgraphs are not converted."""
    model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
        array = _to_f64(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    return list(ReferenceEvaluator(model).run(None, {n: _to_f64(x) for n, x in feeds.items()}))
