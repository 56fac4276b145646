"""The engines that can be compared. Each computes whichever tensors it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emery.api.model import Model
from emery.base.errors import BackendError
from emery.formats.locating import ModelSource
from emery.formats.onnx_weights import load_onnx_with_weights

Engine = Callable[[Sequence[str]], dict[str, Any]]


def emery_engine(model: Model, feeds: Mapping[str, Any]) -> Engine:
    """Wrap an Emery model and its feeds as an engine."""
    return lambda names: model.run(feeds, names)


def onnxruntime_engine(source: ModelSource, feeds: Mapping[str, Any], threads: int) -> Engine:
    """Wrap onnxruntime as an engine. Each call creates a session with the requested outputs."""
    try:
        import onnxruntime
    except ImportError:
        raise BackendError("this comparison needs onnxruntime: pip install onnxruntime") from None
    if onnxruntime.__name__ != "onnxruntime":
        raise BackendError(
            "Emery stands in for onnxruntime here, and would be compared with itself"
        )
    message = load_onnx_with_weights(source, "comparing with onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Fatal errors only: the others are raised anyway.
    onnxruntime.disable_telemetry_events()

    def run(names: Sequence[str]) -> dict[str, Any]:
        message.graph.ClearField("output")
        for name in names:
            message.graph.output.add(name=name)
        try:
            session = onnxruntime.InferenceSession(
                message.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            return dict(zip(names, session.run(names, dict(feeds)), strict=True))
        except Exception as error:  # onnxruntime's errors have no common base class.
            raise BackendError(f"onnxruntime failed: {error}") from None

    return run
