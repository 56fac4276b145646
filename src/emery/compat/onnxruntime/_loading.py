"""Read and compile a model as a session's options ask."""

import os
from collections.abc import Mapping
from dataclasses import replace

from emery.api.model import Model
from emery.base.errors import Error
from emery.base.host import MAX_THREADS
from emery.compat.onnxruntime import _environment, _errors
from emery.compat.onnxruntime._options import SessionOptions
from emery.compiler import Assumptions, InputTypes, choose_options
from emery.formats.onnx import OnnxSource
from emery.formats.opening import open_onnx


def read(stored: str | bytes, options: SessionOptions) -> OnnxSource:
    if isinstance(stored, str) and not os.path.exists(stored):
        raise _errors.status(_errors.NoSuchFile, f"there is no file {stored!r}")
    try:
        source = open_onnx(stored)
    except Error as error:
        raise _errors.status(_errors.InvalidProtobuf, error) from None
    for name, array in options._initializers.items():
        if name in source.stored:
            source.stored[name] = array.copy
    for item in source.message.graph.input:
        if (declared := source.inputs.get(item.name)) and declared.axes:
            axes = tuple(
                options._sizes_by_name.get(
                    stated.dim_param,
                    options._sizes_by_denotation.get(stated.denotation.lower(), axis),
                )
                for axis, stated in zip(declared.axes, item.type.tensor_type.shape.dim, strict=True)
            )
            source.inputs[item.name] = declared._replace(axes=axes)
    return source


def compiled(source: OnnxSource, options: SessionOptions, facts: Mapping[str, str]) -> Model:
    threads = min(max(options.intra_op_num_threads, 0), MAX_THREADS) or None
    try:
        settings = replace(choose_options("native", {"threads": threads}), seed=_environment.seed)
        model = Model(source, InputTypes(source, facts, Assumptions(())), None, settings)
        _ = model.steps  # Listing them compiles them.
    except Error as error:
        raise _errors.when_loading(error) from None
    return model
