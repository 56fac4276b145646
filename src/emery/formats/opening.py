"""Open a model: detect its format and pass it to that format's front end."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from emery.base.errors import BackendError, ModelError, list_names, unknown_name_error
from emery.formats.detection import Format, detect_format
from emery.formats.files import MappedFiles
from emery.formats.folders import DiskFolder, Fetch, Folder, TarFolder
from emery.formats.locating import ModelSource, locate_model
from emery.formats.onnx import OnnxSource, read_onnx
from emery.formats.onnx.schema import onnx
from emery.formats.source import Source

_MAIN_FILES: dict[str, Format] = {
    "saved_model.pb": "SavedModel",
    "saved_model.pbtxt": "SavedModel",
    "graph.nnef": "NNEF",
}
# The packages that each extra installs.
_EXTRAS = {"tflite": "tflite", "tensorflow": "tensorboard google-crc32c", "nnef": "nnef lark"}


def open_source(
    source: ModelSource, signature: str | None = None, fed: Collection[str] = ()
) -> Source:
    """Parse a model of any format, which is detected from its contents.

    `fed` names the tensors that the caller will feed. A GraphDef makes them its inputs.
    """
    located, fetch = locate_model(source)
    files = MappedFiles()
    if isinstance(located, onnx.ModelProto):
        _check_no_signature(signature)
        return read_onnx(located, files, fetch)
    file_format, contents, folder = _find_main_file(located, files, fetch)
    # A front end is imported only for a model of its format.
    if file_format == "TFLite":
        with requiring_extra("tflite"):
            from emery.formats.tflite import TfliteSource
        return TfliteSource(contents, files, signature)
    if file_format == "SavedModel":
        with requiring_extra("tensorflow"):
            from emery.formats.tensorflow import read_saved_model
        return read_saved_model(contents, folder, files, signature)
    _check_no_signature(signature)
    if file_format == "TensorFlow":
        with requiring_extra("tensorflow"):
            from emery.formats.tensorflow import read_frozen_graph
        return read_frozen_graph(contents, files, fed)
    if file_format == "NNEF":
        with requiring_extra("nnef"):
            from emery.formats.nnef import NnefSource
        return NnefSource(contents, folder, files)
    return read_onnx(located, files, fetch)


def open_onnx(source: ModelSource) -> OnnxSource:
    """Parse a model that must be ONNX."""
    located, fetch = locate_model(source)
    return read_onnx(located, MappedFiles(), fetch)


def _find_main_file(
    located: Path | bytes, files: MappedFiles, fetch: Fetch | None
) -> tuple[Format, memoryview, Folder]:
    """Return the model's format, its main file's contents, and the folder of its other files."""
    folder: Folder
    if isinstance(located, Path) and os.path.isdir(located):
        folder = DiskFolder(located, files)
    else:
        contents = files.read(located) if isinstance(located, Path) else memoryview(located)
        if (file_format := detect_format(contents)) != "tar":
            parent = located.parent if isinstance(located, Path) else None
            return file_format, contents, DiskFolder(parent, files, fetch)
        folder = TarFolder(contents, _MAIN_FILES)
    for name, file_format in _MAIN_FILES.items():
        if folder.has(name):
            return file_format, folder.read(name), folder
    label = repr(str(located)) if isinstance(located, Path) else "the archive"
    raise ModelError(f"{label} holds none of {list_names(_MAIN_FILES)}; name the model's own file")


def _check_no_signature(signature: str | None) -> None:
    if signature is not None:
        raise unknown_name_error("signature", signature, ())


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    """Turn an ImportError into an error that says which optional dependencies to install."""
    try:
        yield
    except ImportError as error:
        raise BackendError(
            f"this format needs the extra `{extra}`: pip install {_EXTRAS[extra]}"
        ) from error
