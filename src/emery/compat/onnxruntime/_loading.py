"""Read and compile a model as a session's options ask."""

import os
from collections.abc import Mapping
from typing import Any

from emery.api.model import Model, driver_of
from emery.base.errors import Error
from emery.base.host import MAX_THREADS
from emery.base.locks import import_lock
from emery.compat.onnxruntime import _environment, _errors
from emery.compat.onnxruntime._options import SessionOptions
from emery.formats.folders import DiskFolder
from emery.formats.locating import check_unedited, locate_model
from emery.formats.model_files import ModelFiles
from emery.loading.origin import LoadArguments, Origin
from emery.loading.supplier import Supplier
from emery.runtime.options import choose_options

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class _ExternalData(DiskFolder):
    """A folder of external data. The files that the options hold in memory come first."""

    def __init__(self, main_path: str | None, files: ModelFiles, options: SessionOptions) -> None:
        super().__init__(main_path, files.mapped)
        self._in_memory = {os.path.normpath(n): data for n, data in options._data_files.items()}

    def read_external_data(self, location: str) -> memoryview:
        data = self._in_memory.get(os.path.normpath(location))
        return super().read_external_data(location) if data is None else memoryview(data)


def read_model(path_or_bytes: str | bytes, options: SessionOptions) -> Origin:
    """Locate a model, whose edits are the options' initializers and free dimension overrides."""
    path = path_or_bytes if isinstance(path_or_bytes, str) else None
    if path is not None and not os.path.exists(path):
        raise _errors.make_error(_errors.NoSuchFile, f"there is no file {path!r}")
    try:
        files = check_unedited(locate_model(path_or_bytes))
    except Error as error:
        raise _errors.make_error(_errors.InvalidProtobuf, error) from None
    folder = options._entries.get(_DATA_FOLDER)
    if (folder or options._data_files) and not files.saved:
        data = _ExternalData(os.path.join(folder, "") if folder else path, files, options)
        files = ModelFiles(files.label, files.contents, data, files.mapped, files.pickled_source)
    initializers = {name: array.copy() for name, array in options._initializers.items()}
    edits: list[Any] = [initializers, {**options._sizes_by_name}, {**options._sizes_by_denotation}]
    # With no edits, the session shares its executables in the cache with `emery.load`.
    return Origin(files, edits if any(edits) else [], lambda: _parse(files, *edits))


def _parse(
    files: ModelFiles,
    initializers: Mapping[str, Any],
    sizes_by_name: Mapping[str, int],
    sizes_by_denotation: Mapping[str, int],
) -> Any:
    with import_lock:
        from emery.formats.onnx import read_onnx
    try:
        source = read_onnx(files)
    except Error as error:
        raise _errors.make_error(_errors.InvalidProtobuf, error) from None
    for name, array in initializers.items():
        if name in source.initializers:
            source.initializers[name] = array.copy  # Each entry is a function that reads it.
    for item in source.message.graph.input:
        if (declared := source.inputs.get(item.name)) and declared.axes:
            axes = tuple(
                sizes_by_name.get(
                    dimension.dim_param, sizes_by_denotation.get(dimension.denotation.lower(), axis)
                )
                for axis, dimension in zip(
                    declared.axes, item.type.tensor_type.shape.dim, strict=True
                )
            )
            source.inputs[item.name] = declared._replace(axes=axes)
    return source


def compile_model(origin: Origin, options: SessionOptions, facts: dict[str, str]) -> Model:
    """Compile a model with the options' thread count, raising onnxruntime's errors."""
    shares_threads = not options.use_per_session_threads and _environment.global_threads
    threads = min(max(shares_threads or options.intra_op_num_threads, 0), MAX_THREADS) or None
    try:
        native = choose_options("native", {"threads": threads})._replace(seed=_environment.seed)
        model = Model(Supplier(origin, LoadArguments(facts), native))
        driver_of(model).default.compile()
    except _errors.InvalidProtobuf:
        raise
    except Error as error:
        raise _errors.from_load_error(error) from None
    return model
