"""The contents of onnxruntime's extension module, chiefly its exceptions."""

from emery.compat.onnxruntime._descriptions import ModelMetadata, NodeArg
from emery.compat.onnxruntime._environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from emery.compat.onnxruntime._errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from emery.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from emery.compat.onnxruntime._session import InferenceSession
from emery.compat.onnxruntime._values import OrtValue
