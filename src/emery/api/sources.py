"""From whatever names a model to its front end."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from emery.base.errors import BackendError, ModelError, unknown_name
from emery.formats.diagnosis import is_tflite
from emery.formats.files import MappedFiles
from emery.formats.onnx import OnnxSource, read_onnx
from emery.formats.onnx.schema import onnx
from emery.formats.onnx.tensors import Fetch
from emery.formats.source import Source
from emery.formats.tflite import read_tflite

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_HUB_SCHEME = "hf://"


def open_source(source: ModelSource, signature: str | None = None) -> Source:
    """The contents tell the format."""
    stored, fetch = _located(source)
    if not isinstance(stored, onnx.ModelProto):
        files = MappedFiles()
        contents = files.read(stored) if isinstance(stored, Path) else memoryview(stored)
        if is_tflite(contents):
            return read_tflite(contents, files, signature)
    if signature is not None:
        raise unknown_name("signature", signature, ())
    return read_onnx(stored, fetch)


def open_onnx(source: ModelSource) -> OnnxSource:
    return read_onnx(*_located(source))


def _located(source: ModelSource) -> tuple[Path | bytes | onnx.ModelProto, Fetch | None]:
    """The model, and for one on the hub, how to get the files beside it."""
    if isinstance(source, str) and source.startswith(_HUB_SCHEME):
        return _from_hub(source)
    if isinstance(source, str | os.PathLike):
        return Path(os.fsdecode(source)), None
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), None
    if isinstance(source, onnx.ModelProto):
        return source, None
    raise ModelError(
        f"a model is a path, bytes, an onnx.ModelProto or {_HUB_SCHEME}OWNER/REPO/FILE, "
        f"not {type(source).__name__}"
    )


def _from_hub(address: str) -> tuple[Path, Fetch]:
    parts = address.removeprefix(_HUB_SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address!r} is not of the form {_HUB_SCHEME}OWNER/REPO/FILE")
    download, file = _downloader(f"{parts[0]}/{parts[1]}"), PurePosixPath(parts[2])
    return download(file), lambda location: download(file.parent / location)


def _downloader(repository: str) -> Callable[[PurePosixPath], Path]:
    try:
        import huggingface_hub
    except ImportError:
        raise BackendError(
            f"{_HUB_SCHEME} needs the extra `hub`: pip install huggingface_hub"
        ) from None

    def download(file: PurePosixPath) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, str(file)))
        except Exception as error:  # The client raises its transport's errors as well as its own.
            raise ModelError(f"cannot download {str(file)!r} of {repository!r}: {error}") from error

    return download
