"""From whatever names a model to its front end."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from emery.base.errors import BackendError, ModelError
from emery.formats.onnx import OnnxSource, read_onnx
from emery.formats.onnx.schema import onnx

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto

_HUB_SCHEME = "hf://"


def open_source(source: ModelSource) -> OnnxSource:
    if isinstance(source, str) and source.startswith(_HUB_SCHEME):
        return _from_hub(source)
    if isinstance(source, str | os.PathLike):
        return read_onnx(Path(os.fsdecode(source)))
    if isinstance(source, bytes | bytearray | memoryview):
        return read_onnx(bytes(source))
    if isinstance(source, onnx.ModelProto):
        return read_onnx(source)
    raise ModelError(
        f"a model is a path, bytes, an onnx.ModelProto or {_HUB_SCHEME}OWNER/REPO/FILE, "
        f"not {type(source).__name__}"
    )


def _from_hub(address: str) -> OnnxSource:
    parts = address.removeprefix(_HUB_SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address!r} is not of the form {_HUB_SCHEME}OWNER/REPO/FILE")
    download, file = _downloader(f"{parts[0]}/{parts[1]}"), PurePosixPath(parts[2])
    return read_onnx(download(file), fetch=lambda location: download(file.parent / location))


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
