"""Describe a loaded model's source in a form that can be pickled."""

import os
from collections.abc import Callable
from functools import partial

from emery.formats.hub import HUB_SCHEME
from emery.formats.locating import ModelSource
from emery.formats.onnx import OnnxSource
from emery.formats.onnx.schema import onnx
from emery.formats.source import Source


def pickle_source(source: ModelSource, opened: Source) -> Callable[[], ModelSource]:
    """Return a function that returns a picklable source of the same model, for another process.

    Changes that the caller makes to `source` later do not affect it.
    """
    if isinstance(source, onnx.ModelProto):
        assert isinstance(opened, OnnxSource)
        return lambda: opened.message
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        return lambda: source
    if isinstance(source, str | os.PathLike):
        return partial(opened.files.path_or_contents, os.path.abspath(source))
    return partial(bytes, bytes(source))
