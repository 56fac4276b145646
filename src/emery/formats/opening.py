"""From whatever names a model to its front end."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from emery.base.errors import BackendError, LimitError, ModelError, list_names, unknown_name
from emery.formats.detection import Format, format_of
from emery.formats.files import MappedFiles
from emery.formats.folders import Archive, DiskFolder, Fetch, Folder
from emery.formats.hub import HUB_SCHEME, download_model
from emery.formats.onnx import OnnxSource, read_onnx
from emery.formats.onnx.schema import onnx
from emery.formats.source import Source

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_LARGEST_MESSAGE = 2**31 - 2**24
_MAIN_FILES: dict[str, Format] = {
    "saved_model.pb": "SavedModel",
    "saved_model.pbtxt": "SavedModel",
    "graph.nnef": "NNEF",
}
_EXTRAS = {"tflite": "tflite", "tensorflow": "tensorboard google-crc32c", "nnef": "nnef lark"}


def open_source(
    source: ModelSource, signature: str | None = None, fed: Collection[str] = ()
) -> Source:
    """The contents tell the format. `fed` names what the caller means to be inputs."""
    (stored, fetch), files = _located(source), MappedFiles()
    if isinstance(stored, onnx.ModelProto):
        _refuse_signature(signature)
        return read_onnx(stored, files, fetch)
    found, contents, folder = _recognized(stored, files, fetch)
    # A front end is imported only for a model of its format.
    if found == "TFLite":
        with requiring_extra("tflite"):
            from emery.formats.tflite import TfliteSource
        return TfliteSource(contents, files, signature)
    if found == "SavedModel":
        with requiring_extra("tensorflow"):
            from emery.formats.tensorflow import read_saved_model
        return read_saved_model(contents, folder, files, signature)
    _refuse_signature(signature)
    if found == "TensorFlow":
        with requiring_extra("tensorflow"):
            from emery.formats.tensorflow import read_frozen_graph
        return read_frozen_graph(contents, files, fed)
    if found == "NNEF":
        with requiring_extra("nnef"):
            from emery.formats.nnef import NnefSource
        return NnefSource(contents, folder, files)
    return read_onnx(stored, files, fetch)


def open_onnx(source: ModelSource) -> OnnxSource:
    stored, fetch = _located(source)
    return read_onnx(stored, MappedFiles(), fetch)


def onnx_with_weights(source: ModelSource, purpose: str) -> Any:
    """A copy of its protobuf message, with all its weights inside it."""
    from onnx import numpy_helper

    (stored, fetch), files = _located(source), MappedFiles()
    readers, message = read_onnx(stored, files, fetch).stored, onnx.ModelProto()
    if isinstance(stored, onnx.ModelProto):
        message.CopyFrom(stored)
    else:
        message.ParseFromString(files.read(stored) if isinstance(stored, Path) else stored)
    outside = [t for t in message.graph.initializer if t.data_location == t.EXTERNAL]
    arrays = [readers[tensor.name]() for tensor in outside]
    if sum(array.nbytes for array in arrays) + message.ByteSize() > _LARGEST_MESSAGE:
        raise LimitError(f"the model's weights take over 2 GB, which is the limit for {purpose}")
    for tensor, array in zip(outside, arrays, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return message


def pickle_source(source: ModelSource, opened: Source) -> Callable[[], ModelSource]:
    """What gives the same model to another process, whatever the caller does to `source` later."""
    if isinstance(source, onnx.ModelProto):
        assert isinstance(opened, OnnxSource)
        return lambda: opened.message
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        return lambda: source
    if isinstance(source, str | os.PathLike):
        return partial(opened.files.path_or_contents, os.path.abspath(source))
    return partial(bytes, bytes(source))


def _recognized(
    stored: Path | bytes, files: MappedFiles, fetch: Fetch | None
) -> tuple[Format, memoryview, Folder]:
    """The format, the model's main file, and where its others are."""
    folder: Folder
    if isinstance(stored, Path) and os.path.isdir(stored):
        folder = DiskFolder(stored, files)
    else:
        contents = files.read(stored) if isinstance(stored, Path) else memoryview(stored)
        if (found := format_of(contents)) != "tar":
            beside = stored.parent if isinstance(stored, Path) else None
            return found, contents, DiskFolder(beside, files, fetch)
        folder = Archive(contents, _MAIN_FILES)
    for name, found in _MAIN_FILES.items():
        if folder.has(name):
            return found, folder.read(name), folder
    label = repr(str(stored)) if isinstance(stored, Path) else "the archive"
    raise ModelError(f"{label} holds none of {list_names(_MAIN_FILES)}; name the model's own file")


def _refuse_signature(signature: str | None) -> None:
    if signature is not None:
        raise unknown_name("signature", signature, ())


@contextmanager
def requiring_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BackendError(
            f"this format needs the extra `{extra}`: pip install {_EXTRAS[extra]}"
        ) from error


def _located(source: ModelSource) -> tuple[Path | bytes | onnx.ModelProto, Fetch | None]:
    """The model, and for one on the hub, how to get the files beside it."""
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        return download_model(source)
    if isinstance(source, str | os.PathLike):
        return Path(os.fsdecode(source)), None
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), None
    if isinstance(source, onnx.ModelProto):
        return source, None
    raise ModelError(
        f"a model is a path, bytes, an onnx.ModelProto or {HUB_SCHEME}OWNER/REPO/FILE, "
        f"not {type(source).__name__}"
    )
