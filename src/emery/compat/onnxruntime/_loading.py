"""Read and compile a model as a session's options ask."""

import os
from collections.abc import Mapping
from dataclasses import replace

from emery.api.model import Model, driver_of
from emery.base.errors import Error
from emery.base.host import MAX_THREADS
from emery.compat.onnxruntime import _environment, _errors
from emery.compat.onnxruntime._options import SessionOptions
from emery.compiler import Assumptions, InputTypes, choose_options
from emery.formats.onnx import OnnxSource
from emery.formats.opening import open_onnx


def read_model(path_or_bytes: str | bytes, options: SessionOptions) -> OnnxSource:
    """Open a model, and apply the options' initializers and free dimension overrides."""
    if isinstance(path_or_bytes, str) and not os.path.exists(path_or_bytes):
        raise _errors.make_error(_errors.NoSuchFile, f"there is no file {path_or_bytes!r}")
    try:
        source = open_onnx(path_or_bytes)
    except Error as error:
        raise _errors.make_error(_errors.InvalidProtobuf, error) from None
    for name, array in options._initializers.items():
        if name in source.initializers:
            source.initializers[name] = array.copy  # Each entry is a function that reads it.
    for item in source.message.graph.input:
        if (declared := source.inputs.get(item.name)) and declared.axes:
            axes = tuple(
                options._sizes_by_name.get(
                    dimension.dim_param,
                    options._sizes_by_denotation.get(dimension.denotation.lower(), axis),
                )
                for axis, dimension in zip(
                    declared.axes, item.type.tensor_type.shape.dim, strict=True
                )
            )
            source.inputs[item.name] = declared._replace(axes=axes)
    return source


def compile_model(source: OnnxSource, options: SessionOptions, facts: Mapping[str, str]) -> Model:
    """Compile a model with the options' thread count, raising onnxruntime's errors."""
    threads = min(max(options.intra_op_num_threads, 0), MAX_THREADS) or None
    try:
        native = choose_options("native", {"threads": threads})
        compile_options = replace(native, seed=_environment.seed)
        model = Model(source, InputTypes(source, facts, Assumptions(())), None, compile_options)
        driver_of(model).compile()
    except Error as error:
        raise _errors.from_load_error(error) from None
    return model
