"""The contents of onnxruntime's extension module, chiefly its exceptions."""

from emery.compat.onnxruntime._descriptions import ModelMetadata, NodeArg
from emery.compat.onnxruntime._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
from emery.compat.onnxruntime._environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from emery.compat.onnxruntime._errors import (
    DeviceReset,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    ModelRequiresCompilation,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from emery.compat.onnxruntime._omissions import native_quantizer
from emery.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from emery.compat.onnxruntime._session import InferenceSession
from emery.compat.onnxruntime._values import IOBinding, OrtValue, copy_tensors

SessionIOBinding = IOBinding

quantize_matmul_2bits = native_quantizer("quantize_matmul_2bits")
quantize_matmul_4bits = native_quantizer("quantize_matmul_4bits")
quantize_matmul_8bits = native_quantizer("quantize_matmul_8bits")
quantize_matmul_bnb4 = native_quantizer("quantize_matmul_bnb4")
quantize_qdq_matmul_2bits = native_quantizer("quantize_qdq_matmul_2bits")
quantize_qdq_matmul_4bits = native_quantizer("quantize_qdq_matmul_4bits")
