"""The ways in which a user can give a model: a path, bytes, a `ModelProto` or a hub address."""

import os
from pathlib import Path

from emery.base.errors import ModelError
from emery.formats.folders import Fetch
from emery.formats.hub import HUB_SCHEME, download_model
from emery.formats.onnx.schema import onnx

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


def locate_model(source: ModelSource) -> tuple[Path | bytes | onnx.ModelProto, Fetch | None]:
    """Normalize `source` to a path, bytes or a `ModelProto`.

    A model on the hub is downloaded, and comes with a function that downloads its other files.
    """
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
